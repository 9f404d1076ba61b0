"""Models scored against their source, with none of them held in memory."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict
from functools import partial

import mlx.core as mx
import numpy as np
from numpy.typing import NDArray

from mlxq.arrays import floats
from mlxq.device import full_precision
from mlxq.evaluation.kl import Predictions, TokenScores, score_tokens
from mlxq.files.scratch import Scratch, Stored
from mlxq.listener import COMPARING, RUNNING_MODEL, RUNNING_SOURCE, Listener
from mlxq.network.layers import Call
from mlxq.network.streaming import StreamedNetwork, Subject
from mlxq.quantize.formats import WeightFormat
from mlxq.report.record import Quality
from mlxq.tensors.checkpoint import LazyTensor
from mlxq.text.scoring import ScoringText
from mlxq.text.windows import Windows


def plainly_rounded(
    source: StreamedNetwork, formats: Mapping[str, WeightFormat], dtype: mx.Dtype
) -> Subject | None:
    """Return the source as mlx-lm would quantize these layers, if there are any."""
    names = formats.keys() & source.layers.keys()
    weights = {name: rounded(source.weight(name), formats[name], dtype) for name in names}
    return Subject(source, weights) if weights else None


def rounded(tensor: LazyTensor, format_: WeightFormat, dtype: mx.Dtype) -> LazyTensor:
    def change(rows: mx.array) -> mx.array:
        return format_.decode(*format_.encode(rows.astype(dtype)))

    return tensor.rowwise(change, dtype=mx.float32)


def score_text(
    source: StreamedNetwork,
    models: Sequence[Subject],
    baselines: Sequence[Subject | None],
    text: ScoringText,
    listener: Listener,
) -> list[tuple[Quality, TokenScores]]:
    """Return each model's quality, with the KL of its baseline where it has one."""
    scores = score_models(source, [*models, *filter(None, baselines)], [text.windows], listener)
    others, results = iter(scores[len(models) :]), []
    for own, baseline in zip(scores, baselines, strict=False):
        plain = next(others).part() if baseline else None
        quality = Quality(
            **asdict(own.part(windows=len(text.windows))),
            file=text.name,
            plain_kl=plain.kl if plain else None,
            plain_top1=plain.top1 if plain else None,
            kinds={kind: own.part(tokens) for kind, tokens in text.kinds.items()},
        )
        results.append((quality, own))
    return results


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

        def logits(model: Subject, states: list[Stored], head: Subject, rows: slice) -> mx.array:
            hidden = mx.array(np.stack(list(map(scratch.get, states[rows]))))
            name = head.streamed.head
            return model.streamed.logits(hidden, head.weight(name) if name else None)

        original, predictions = Subject(source), []
        states = _run(original, pairs, scratch, partial(listener.progress, RUNNING_SOURCE))
        expected = partial(logits, original, states, original)
        for place, model in enumerate(models):

            def advance(done: int, total: int, place: int = place) -> None:
                listener.progress(RUNNING_MODEL, place * total + done, len(models) * total)

            run = partial(logits, model, _run(model, pairs, scratch, advance))
            splits = model.splits_head and source.head is not None
            predictions.append(
                Predictions(partial(run, model), partial(run, original) if splits else None)
            )
        return score_tokens(
            targets,
            expected,
            predictions,
            source.wiring.vocabulary,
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
