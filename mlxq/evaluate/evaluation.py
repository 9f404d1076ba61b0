"""Models scored against their source, with none of them held in memory."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import mlx.core as mx
import numpy as np

from mlxq.cpu.arrays import floats
from mlxq.device import full_precision
from mlxq.evaluate.divergence import Divergence, Logits, measure_divergence
from mlxq.files.scratch import Scratch, Stored
from mlxq.listener import COMPARING, RUNNING_MODEL, RUNNING_SOURCE, Listener
from mlxq.network.build import Network
from mlxq.network.layers import Call
from mlxq.network.streaming import StreamedNetwork
from mlxq.text.windows import Windows


@full_precision()
def evaluate(
    source: Network | StreamedNetwork,
    models: Sequence[Network],
    windows: Windows,
    listener: Listener,
) -> list[Divergence]:
    """Return how far each of `models` is from `source` on `windows`, [windows, length]."""
    reference = source if isinstance(source, StreamedNetwork) else StreamedNetwork(source)
    vocabulary = reference.wiring.vocabulary
    results = []

    def progress(done: int) -> None:
        listener.progress(COMPARING, done, windows.size)

    with _logits(reference, windows, RUNNING_SOURCE, listener) as expected:
        for place, model in enumerate(models, 1):
            task = f"Running model {place} of {len(models)}" if len(models) > 1 else RUNNING_MODEL
            with _logits(StreamedNetwork(model), windows, task, listener) as found:
                results.append(measure_divergence(windows, expected, found, vocabulary, progress))
    return results


@contextmanager
def _logits(
    streamed: StreamedNetwork, windows: Windows, task: str, listener: Listener
) -> Iterator[Logits]:
    """Run the model up to its head. The head's inputs wait on disk until their logits are due."""
    batches = streamed.batches(windows)
    total = len(batches) * len(streamed.layers) + 1
    reached: set[tuple[int, str]] = set()
    states: list[Stored] = []  # one for each token

    def run(call: Call) -> mx.array:
        reached.add((len(states), call.layer.name))
        listener.progress(task, len(reached), total)
        return call.apply()

    with Scratch() as scratch:
        for batch in batches:
            states += map(scratch.put, floats(streamed.forward(batch, run)).reshape(batch.size, -1))
        listener.progress(task, total, total)
        yield lambda rows: streamed.logits(mx.array(np.stack(list(map(scratch.get, states[rows])))))
