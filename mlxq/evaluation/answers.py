"""A user's questions put to a source and its models: the answers right, lost and gained."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import islice

from mlxq.evaluation.folders import Model
from mlxq.evaluation.next_tokens import Forecast, forecast
from mlxq.listener import Listener, Quiet
from mlxq.network.streaming import StreamedNetwork
from mlxq.report.record import Accuracy
from mlxq.runtime.generation import Generation
from mlxq.runtime.loading import load
from mlxq.runtime.options import GenerationOptions
from mlxq.runtime.prompts import Prompt
from mlxq.text.multiple_choice import MultipleChoice
from mlxq.text.question_tokens import Continuation, Ids, TokenizedQuestion, stop_ids
from mlxq.text.questions import FreeAnswer
from mlxq.text.tokenizer import Tokenizer
from mlxq.text.windows import shared_start

_GENERATED = 64  # tokens, for a question with no answer
_MORE_TOKENS = 8  # of a wrong answer that is shown, past the one at which it went wrong
_SHOWN_TOKENS = 1024  # in all of the wrong answers that get those, as each one takes a pass
_UNFINISHED = "…"
_ANY_TOKEN = (0,)  # in the place of one that is only to be predicted


@dataclass(frozen=True)
class Reply:
    text: str
    is_right: bool | None  # None if the question has no answer
    unfinished: tuple[Ids, Ids] | None = None  # its prompt and its tokens, if more would follow


@dataclass(frozen=True)
class Change:
    """A question that a model answers otherwise than its source."""

    where: str
    question: str
    answer: str | None  # the file's
    source: str
    model: str
    outcome: str  # "lost", "gained", or "changed" if neither is right or the file does not say


@dataclass(frozen=True)
class Answers:
    accuracy: Accuracy
    changed: tuple[Change, ...]  # the lost ones first


def compare_answers(
    source: Model,
    reference: StreamedNetwork,
    models: Sequence[tuple[Model, StreamedNetwork]],
    questions: Sequence[TokenizedQuestion],
    listener: Listener,
) -> list[Answers]:
    """Ask the source, which `reference` runs, and then each model."""
    tokenizer = source.tokenizer
    closed = [each for each in questions if each.continuations[0].ids]
    open_ = [each for each in questions if not each.continuations[0].ids]
    expected = replies(
        reference, tokenizer, closed, partial(listener.progress, "Asking the source")
    )
    given = [r for q, r in zip(closed, expected, strict=True) if isinstance(q.question, FreeAnswer)]
    if given and not any(reply.is_right for reply in given):
        listener.warn(
            "The source gives none of the written answers word for word, so none can be lost. "
            "Leave the answers out to compare the models' texts, or give choices."
        )
    results = []
    for model, streamed in models:
        found = replies(streamed, tokenizer, closed, partial(listener.progress, "Asking the model"))
        changed = [n for n, each in enumerate(closed) if _differ(each, expected[n], found[n])]
        changed.sort(key=lambda n: (not expected[n].is_right, not found[n].is_right))
        before = _finished(reference, tokenizer, [expected[n] for n in changed])
        after = _finished(streamed, tokenizer, [found[n] for n in changed])
        sides = [*zip((closed[n] for n in changed), before, after, strict=True)]
        sides += _partings(reference, tokenizer, model, open_, listener)
        changes = tuple(_change(tokenizer, *each) for each in sides)
        results.append(Answers(_counts(expected, found, len(questions), changes), changes))
    return results


def _counts(
    source: Sequence[Reply], model: Sequence[Reply], items: int, changes: Sequence[Change]
) -> Accuracy:
    pairs = [(a.is_right, b.is_right) for a, b in zip(source, model, strict=True)]
    both, lost, gained = map(pairs.count, [(True, True), (True, False), (False, True)])
    return Accuracy(
        items=items,
        with_answers=len(pairs) - pairs.count((None, None)),
        correct=both + gained,
        source_correct=both + lost,
        lost=lost,
        gained=gained,
        different=len(changes),
    )


def replies(
    streamed: StreamedNetwork,
    tokenizer: Tokenizer,
    questions: Sequence[TokenizedQuestion],
    progress: Callable[[int, int], None],
) -> list[Reply]:
    """Return a model's reply to each question that has choices or an answer, from one pass."""
    texts = [
        (each.prompt, each.ids + (_ANY_TOKEN if isinstance(asked.question, FreeAnswer) else ()))
        for asked in questions
        for each in asked.continuations
    ]
    forecasts, found = iter(forecast(streamed, texts, progress)), []
    for asked in questions:
        own = list(islice(forecasts, len(asked.continuations)))
        if isinstance(asked.question, MultipleChoice):
            found.append(_choice(asked.question, own))
        else:
            tried = list(map(partial(_greedy, tokenizer), asked.continuations, own))
            found.append(max(tried, key=lambda reply: (reply.is_right, len(reply.text))))
    return found


def _choice(question: MultipleChoice, forecasts: Sequence[Forecast]) -> Reply:
    """Return the likeliest label, or the choice that is likeliest for each of its characters."""
    lengths = [1 if question.by_label else max(1, len(text)) for text in question.choices]
    scores = [each.log_probability / n for each, n in zip(forecasts, lengths, strict=True)]
    best = scores.index(max(scores))
    return Reply(question.shown(best), None if question.right is None else best == question.right)


def _greedy(tokenizer: Tokenizer, given: Continuation, found: Forecast) -> Reply:
    """Return the greedy answer, as far as one pass shows it: to its first token that differs."""
    same = shared_start(given.ids, found.likeliest)
    reply = _begun(tokenizer, given.prompt, found.likeliest[: same + 1], False)
    if same < len(given.ids):
        return reply
    whole = tokenizer.decode(given.ids).strip()
    goes_on = given.ends_turn or reply.text.removeprefix(whole)[:1].isalnum()
    return reply if reply.unfinished and goes_on else Reply(whole, True)


def _begun(tokenizer: Tokenizer, prompt: Ids, ids: Ids, is_right: bool | None) -> Reply:
    if ids[-1] in stop_ids(tokenizer):
        return Reply(tokenizer.decode(ids[:-1]).strip(), is_right)
    return Reply(tokenizer.decode(ids).strip() + _UNFINISHED, is_right, (prompt, ids))


def _differ(asked: TokenizedQuestion, source: Reply, model: Reply) -> bool:
    """Return whether two replies differ. One pass does not show that of two wrong texts."""
    if isinstance(asked.question, MultipleChoice):
        return source != model
    return source.is_right != model.is_right


def _finished(
    streamed: StreamedNetwork, tokenizer: Tokenizer, begun: Sequence[Reply]
) -> list[Reply]:
    """Return the replies, the first few of those that are unfinished a few tokens longer."""
    found, context = list(begun), streamed.network.window_length(_SHOWN_TOKENS)
    chosen, room = [], _SHOWN_TOKENS
    for place, reply in enumerate(begun):
        size = sum(map(len, reply.unfinished or ())) + _MORE_TOKENS
        if reply.unfinished and size <= min(room, context):
            chosen.append(place)
            room -= size
    for _ in range(_MORE_TOKENS):
        going = {place: texts for place in chosen if (texts := found[place].unfinished)}
        steps = forecast(streamed, [(prompt + ids, _ANY_TOKEN) for prompt, ids in going.values()])
        for (place, (prompt, ids)), step in zip(going.items(), steps, strict=True):
            found[place] = _begun(tokenizer, prompt, ids + step.likeliest, found[place].is_right)
    return found


def _partings(
    reference: StreamedNetwork,
    tokenizer: Tokenizer,
    model: Model,
    questions: Sequence[TokenizedQuestion],
    listener: Listener,
) -> list[tuple[TokenizedQuestion, Reply, Reply]]:
    """Return the questions on which the model's greedy text leaves the source's, with both.

    The two are the same up to that token, so the model writes, and the source only reads.
    """
    prompts = [each.continuations[0].prompt for each in questions]
    texts = _generated(model, prompts, stop_ids(tokenizer), reference, listener) if prompts else []
    progress = partial(listener.progress, "Checking the model's text")
    forecasts = forecast(reference, list(zip(prompts, texts, strict=True)), progress)
    parted, sources, models = [], [], []
    for asked, prompt, ids, found in zip(questions, prompts, texts, forecasts, strict=True):
        same = shared_start(ids, found.likeliest)
        if same < len(ids) and not {ids[same], found.likeliest[same]} <= stop_ids(tokenizer):
            parted.append(asked)
            sources.append(_begun(tokenizer, prompt, found.likeliest[: same + 1], None))
            models.append(_begun(tokenizer, prompt, ids, None))
    return list(zip(parted, _finished(reference, tokenizer, sources), models, strict=True))


def _generated(
    model: Model,
    prompts: Sequence[Ids],
    stops: frozenset[int],
    reference: StreamedNetwork,
    listener: Listener,
) -> list[Ids]:
    """Return the greedy text of `mlxq generate` after each prompt, with its stop token."""
    quiet, texts = Quiet(listener), list[Ids]()
    loaded = load(model.name, trust_remote_code=model.trust_remote_code, listener=quiet)
    for prompt in prompts:
        room = reference.network.window_length(len(prompt) + _GENERATED) - len(prompt)
        generation = Generation(loaded, Prompt([*prompt], stops), GenerationOptions(room), quiet)
        "".join(generation.pieces())
        end = sorted(stops)[:1] if generation.finish_reason == "stop" else []
        texts.append((*generation.tokens, *end))
        listener.progress("Generating", len(texts), len(prompts))
    return texts


def _change(tokenizer: Tokenizer, asked: TokenizedQuestion, source: Reply, model: Reply) -> Change:
    question = asked.question
    if isinstance(question, MultipleChoice):
        answer = None if question.right is None else question.shown(question.right)
    else:
        answer = tokenizer.decode(asked.continuations[0].ids).strip() or None
    outcome = "lost" if source.is_right else "gained" if model.is_right else "changed"
    return Change(question.where, question.asked, answer, source.text, model.text, outcome)
