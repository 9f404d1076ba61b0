"""Models scored against their source, with none of them held in memory."""

from collections.abc import Sequence

import mlx.core as mx

from mlxq.evaluate.divergence import Divergence, Logits, measure_divergence
from mlxq.listener import Listener
from mlxq.network.build import Network
from mlxq.network.layers import Call
from mlxq.network.streaming import StreamedNetwork
from mlxq.text.windows import Windows

_BATCH_TOKENS = 4096  # each batch reads all the weights again


def evaluate(
    source: Network | StreamedNetwork,
    models: Sequence[Network],
    windows: Windows,
    listener: Listener,
) -> list[Divergence]:
    """How far each of `models` is from `source` on `windows`, [windows, length]."""
    reference = source if isinstance(source, StreamedNetwork) else StreamedNetwork(source)
    expected = final_states(reference, windows, "Running the source", listener)
    results = []
    for place, model in enumerate(models, 1):
        which = f"model {place} of {len(models)}" if len(models) > 1 else "the model"
        streamed = StreamedNetwork(model)
        found = final_states(streamed, windows, f"Running {which}", listener)
        results.append(
            measure_divergence(
                windows,
                logits_of(reference, expected),
                logits_of(streamed, found),
                lambda done: listener.progress("Comparing predictions", done, windows.size),
            )
        )
    return results


def final_states(
    streamed: StreamedNetwork, windows: Windows, task: str, listener: Listener
) -> mx.array:
    """What the head is given for every token, [windows × length, width]."""
    each = max(1, _BATCH_TOKENS // windows.shape[1])
    batches = [windows[start : start + each] for start in range(0, len(windows), each)]
    total = len(batches) * len(streamed.layers) + 1
    states: list[mx.array] = []
    reached: set[tuple[int, str]] = set()

    def run(call: Call) -> mx.array:
        reached.add((len(states), call.layer.name))
        listener.progress(task, len(reached), total)
        return call.apply(call.weight())

    for batch in batches:
        states.append(streamed.forward(batch, run).reshape(batch.size, -1))
    listener.progress(task, total, total)
    return mx.concatenate(states)


def logits_of(streamed: StreamedNetwork, states: mx.array) -> Logits:
    """Logits from `final_states`, a few rows at a time."""
    if streamed.head is None:
        return lambda rows: states[rows]
    weight = streamed.weight(streamed.head)
    return lambda rows: streamed.logits(states[rows], weight)
