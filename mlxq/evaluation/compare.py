"""What `mlxq eval` finds: several folders scored against one source, on the same text."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import numpy as np

from mlxq.device import full_precision
from mlxq.errors import MlxqError
from mlxq.evaluation.answers import Answers, compare_answers
from mlxq.evaluation.assistant_turns import AssistantScore, score_turns
from mlxq.evaluation.folders import (
    Model,
    check_same_tokens,
    is_source_of,
    open_with_source,
    picture_scores,
    why_unrelated,
)
from mlxq.evaluation.kl import Divergence, TokenScores
from mlxq.evaluation.scoring import score_text
from mlxq.files.paths import user_path
from mlxq.listener import Listener
from mlxq.network.plain_rounding import plainly_rounded, stock_formats
from mlxq.network.streaming import StreamedNetwork, Subject
from mlxq.report.accuracy import paired_interval
from mlxq.report.record import Quality, Score
from mlxq.report.saved_answers import report_to_extend, save_answers
from mlxq.tensors.checkpoint import SourceOptions
from mlxq.text.assistant_turns import turns_to_score
from mlxq.text.question_tokens import tokenize_questions
from mlxq.text.questions import read_questions
from mlxq.text.scoring import scoring_text
from mlxq.text.user_file import UserText, read_user_file

_FIRST_BAND = 256  # of positions; each later one is as long as all before it
_LONGEST_QUESTION = 8192  # tokens, with its answer
_LONGEST_CHAT = 4096  # tokens, unless the windows are longer


@dataclass(frozen=True)
class Result:
    model: str
    bytes: int
    bits_per_weight: float
    divergence: Divergence
    quality: Quality
    positions: dict[tuple[int, int], Score]  # from the first to before the second, in long windows
    assistant: AssistantScore | None  # if the text has chats
    pictures: Score | None  # on answers about pictures, if it sees
    answers: Answers | None


@full_precision()
def compare_models(
    names: Sequence[str],
    source_name: str | None,
    options: SourceOptions,
    path: Path | None,
    shape: tuple[int, int],
    baseline: bool,
    listener: Listener,
    questions_file: Path | None = None,
    save: bool = False,
) -> list[Result]:
    """Score each model on windows of this `shape`, of the text in `path` or the held-out one.

    With `save`, each folder's report and card keep its counts of answers to the questions.
    """
    if save and questions_file is None:
        raise MlxqError("--save keeps the counts of --answers FILE. Give that too.")
    questions = read_questions(questions_file, listener) if questions_file else []
    stored = [report_to_extend(name) for name in names] if save else []
    source, models = open_with_source(names, source_name, options, listener)
    for name, report in zip(names, stored, strict=False):
        if not is_source_of(source, report):
            raise MlxqError(f"{name} was not made from {source.name}, so --save is refused.")
    count, length = shape
    longest = min(model.network.window_length(_LONGEST_QUESTION) for model in (source, *models))
    asked = tokenize_questions(source.tokenizer, questions, longest, listener) if questions else []
    fitting = min(model.network.window_length(length) for model in (source, *models))
    if fitting < length:
        listener.warn(f"The model's context is {fitting:,} tokens, so the windows are cut to that.")
    file = read_user_file(path, count * fitting, listener) if path else None
    text = scoring_text(source.tokenizer, file, count, fitting, listener)
    reference, baselines = StreamedNetwork(source.network), []
    for model in models:
        check_same_tokens(source, model, text.windows)
        if reason := why_unrelated(source, model):
            listener.warn(reason)
        usual = model.stock_format if baseline and not reason else None
        formats = stock_formats(reference, usual) if usual else {}
        baselines.append(plainly_rounded(reference, formats, model.dtype))
    subjects = [Subject(StreamedNetwork(model.network)) for model in models]
    scored = score_text(reference, subjects, baselines, text, listener)
    turns = _assistant_scores(source, reference, subjects, file, (count, fitting), listener)
    pictures = picture_scores(source, models, file, count * length // 2, listener)
    streamed = [(model, each.streamed) for model, each in zip(models, subjects, strict=True)]
    answers = compare_answers(source, reference, streamed, asked, listener) if asked else []
    for name, report, found in zip(names, stored, answers, strict=False):
        save_answers(user_path(name), report, found.accuracy)
    return [
        Result(
            model.name,
            model.size,
            model.bits_per_weight,
            scores.divergence(text.counted, len(text.windows)),
            quality,
            _by_position(scores, *text.windows.shape),
            turns[place],
            pictures[place],
            answers[place] if answers else None,
        )
        for place, (model, (quality, scores)) in enumerate(zip(models, scored, strict=True))
    ]


def as_fields(results: Sequence[Result]) -> dict[str, Any]:
    """Return what `eval --json` prints."""
    rows = []
    for result in results:
        quality = asdict(result.quality)
        positions = [
            {"start": start, "stop": stop, **asdict(score)}
            for (start, stop), score in result.positions.items()
        ]
        extras = {
            "plain_kl": quality["plain_kl"],
            "plain_top1": quality["plain_top1"],
            "kinds": quality["kinds"] or None,
            "positions": positions or None,
            "assistant": result.assistant and asdict(result.assistant),
            "picture_quality": result.pictures and asdict(result.pictures),
            "answers": result.answers and _answer_fields(result.answers),
        }
        rows.append(
            {
                "model": result.model,
                "bytes": result.bytes,
                "bits_per_weight": result.bits_per_weight,
            }
            | asdict(result.divergence)
            | {key: value for key, value in extras.items() if value is not None}
        )
    shared = {key: rows[0][key] for key in ("source_perplexity", "tokens")}
    return shared | {"results": [{k: row[k] for k in row if k not in shared} for row in rows]}


def _answer_fields(answers: Answers) -> dict[str, Any]:
    counts = answers.accuracy
    interval = list(paired_interval(counts)) if counts.with_answers else None
    return asdict(counts) | {"interval": interval, "changed": list(map(asdict, answers.changed))}


def _by_position(scores: TokenScores, count: int, length: int) -> dict[tuple[int, int], Score]:
    if length < 2 * _FIRST_BAND:
        return {}
    starts = [0, *(_FIRST_BAND << n for n in range((length // _FIRST_BAND).bit_length() - 1))]
    places = np.tile(np.arange(length), count)
    return {
        (start, stop): scores.part((start <= places) & (places < stop), count)
        for start, stop in zip(starts, [*starts[1:], length], strict=True)
    }


def _assistant_scores(
    source: Model,
    reference: StreamedNetwork,
    models: Sequence[Subject],
    file: UserText | None,
    shape: tuple[int, int],
    listener: Listener,
) -> Sequence[AssistantScore | None]:
    count, length = shape
    networks = (source.network, *(model.streamed.network for model in models))
    longest = min(network.window_length(max(length, _LONGEST_CHAT)) for network in networks)
    found = turns_to_score(source.tokenizer, file, count * length, longest)
    if found.too_long and file:
        listener.warn(
            f"{found.too_long:,} of the assistant's turns in {file.path} lie past token "
            f"{longest:,} of their chats, and are left out of its own score."
        )
    if found.refused and file:
        listener.warn(
            f"The model's chat template refuses {found.refused:,} of the assistant's turns in "
            f"{file.path}, which are left out of its own score."
        )
    if not found.turns:
        return [None] * len(models)
    return score_turns(reference, models, found.turns, listener)
