"""Models scored against their source, with none of them held in memory."""

from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass
from functools import partial

import mlx.core as mx
import numpy as np
from numpy.typing import NDArray

from mlxq.arrays import Floats, floats
from mlxq.device import full_precision
from mlxq.evaluation.kl import Predictions, TokenScores, score_tokens
from mlxq.files.scratch import Scratch, Stored
from mlxq.listener import COMPARING, RUNNING_MODEL, RUNNING_SOURCE, Listener
from mlxq.network.layers import Call
from mlxq.network.streaming import StreamedNetwork, Subject
from mlxq.report.record import Quality
from mlxq.text.scoring import ScoringText
from mlxq.text.windows import Windows


@dataclass(frozen=True)
class Finished:
    """A model that has run up to its head."""

    model: Subject
    states: Callable[[slice], Floats]  # the head's inputs, for some of the tokens

    def logits(self, rows: slice, head: Subject | None = None) -> mx.array:
        """Return its logits, with its own head or with another model's."""
        head = head or self.model
        weight = head.weight(name) if (name := head.streamed.head) else None
        return self.model.streamed.logits(mx.array(self.states(rows)), weight)


def score_text(
    source: StreamedNetwork,
    models: Sequence[Subject],
    baselines: Sequence[Subject | None],
    text: ScoringText,
    listener: Listener,
) -> list[tuple[Quality, TokenScores]]:
    """Return each model's quality, with the KL of its baseline where it has one."""
    scores = score_models(source, [*models, *filter(None, baselines)], [text.windows], listener)
    others = iter(scores[len(models) :])
    return [
        (quality_of(own, next(others) if baseline else None, text), own)
        for own, baseline in zip(scores, baselines, strict=False)
    ]


def quality_of(own: TokenScores, plain: TokenScores | None, text: ScoringText) -> Quality:
    return Quality(
        **asdict(own.part(text.counted, len(text.windows))),
        file=text.name,
        plain_kl=plain.part(text.counted).kl if plain else None,
        plain_top1=plain.part(text.counted).top1 if plain else None,
        kinds={kind: own.part(tokens) for kind, tokens in text.kinds.items()},
    )


@full_precision()
def score_models(
    source: StreamedNetwork,
    models: Sequence[Subject],
    windows: Sequence[Windows],
    listener: Listener,
    counted: Sequence[NDArray[np.bool_]] | None = None,
) -> list[TokenScores]:
    """Score `models` on the `counted` tokens of `windows`, each [windows, length], or on all.

    Each head's inputs wait on disk until their logits are due.
    """
    marks = counted or [np.ones(some.shape, bool) for some in windows]
    pairs = list(zip(windows, marks, strict=True))
    targets = np.concatenate([np.roll(some, -1, axis=1)[mark] for some, mark in pairs])
    with Scratch() as scratch:

        def finished(model: Subject, progress: Callable[[int, int], None]) -> Finished:
            states = _run(model, pairs, scratch, progress)
            return Finished(model, lambda rows: np.stack(list(map(scratch.get, states[rows]))))

        def advance(place: int, done: int, total: int) -> None:
            listener.progress(RUNNING_MODEL, place * total + done, len(models) * total)

        original = finished(Subject(source), partial(listener.progress, RUNNING_SOURCE))
        runs = [finished(model, partial(advance, place)) for place, model in enumerate(models)]
        return score_finished(original, runs, targets, listener)


def score_finished(
    source: Finished, models: Sequence[Finished], targets: NDArray[np.int32], listener: Listener
) -> list[TokenScores]:
    """Score each model's predictions of `targets` against the source's."""
    streamed, predictions = source.model.streamed, []
    for each in models:
        splits = each.model.splits_head and streamed.head is not None
        with_source_head = partial(each.logits, head=source.model) if splits else None
        predictions.append(Predictions(each.logits, with_source_head))
    return score_tokens(
        targets,
        source.logits,
        predictions,
        streamed.wiring.vocabulary,
        lambda done: listener.progress(COMPARING, done, len(targets)),
    )


def _run(
    model: Subject,
    pairs: Sequence[tuple[Windows, NDArray[np.bool_]]],
    scratch: Scratch,
    progress: Callable[[int, int], None],
) -> list[Stored]:
    """Run the model up to its head, and return that one's input for each counted token."""
    streamed, states, reached = model.streamed, list[Stored](), set[tuple[int, str]]()
    batches = []
    for windows, counted in pairs:
        step = len((parts := streamed.batches(windows))[0])
        batches += [(part, counted[n * step :][:step]) for n, part in enumerate(parts)]
    total = len(batches) * len(streamed.layers) + 1

    def run(call: Call) -> mx.array:
        reached.add((len(states), call.layer.name))
        progress(len(reached), total)
        return call.apply()

    for tokens, counted in batches:
        hidden = floats(streamed.forward(tokens, run, model.weight)).reshape(tokens.size, -1)
        states += (scratch.put(hidden[row]) for row in np.flatnonzero(counted))
    progress(total, total)
    return states
