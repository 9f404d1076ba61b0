"""Gradients whose squares say how much KL an error at each layer's output would cause.

To second order, a change z in a token's logits costs a KL of zᵀFz / 2, with F = diag(p) − ppᵀ. Draw
a random u whose covariance is F, and that is the mean of (u·z)² / 2. One backward pass from u gives
a gradient g at every layer's output, so an error e there costs the mean of (g·e)² / 2.
"""

from collections.abc import Callable

import mlx.core as mx
import numpy as np

from mlxq.cpu.arrays import Floats, floats
from mlxq.cpu.matmul import linear
from mlxq.evaluate.divergence import log_probabilities, row_chunks
from mlxq.listener import Listener
from mlxq.network.derivatives import Visit
from mlxq.network.gradients import backward_pass
from mlxq.network.layers import Call
from mlxq.network.streaming import StreamedNetwork
from mlxq.text.windows import Windows

TASK = "Weighing each layer"


def probe(
    streamed: StreamedNetwork,
    windows: Windows,
    visit: Visit,
    listener: Listener,
    visit_head: Callable[[Floats, Floats], None] = lambda states, gradient: None,
) -> mx.array:
    """Show `visit` every layer's gradient, and return the head's inputs, [tokens, width].

    `visit_head` gets some of those inputs at a time, with the gradient at the head's output.
    """
    reached: set[tuple[str, bool]] = set()
    total = 2 * len(streamed.layers) + 1

    def forward(call: Call) -> mx.array:
        reached.add((call.layer.name, False))
        listener.progress(TASK, len(reached), total)
        return call.apply(call.weight())

    def backward(call: Call, weight: mx.array, gradient: mx.array) -> None:
        reached.add((call.layer.name, True))
        listener.progress(TASK, len(reached), total)
        visit(call, weight, gradient)

    try:
        with backward_pass(streamed, windows) as run:
            hidden = run.forward(forward)
            states = hidden.reshape(windows.size, -1)
            run.backward(
                _through_head(streamed, states, visit_head).reshape(hidden.shape), backward
            )
    finally:
        listener.progress(TASK, total, total)
    return states


def by_window(call: Call, array: mx.array) -> Floats:
    """The call's inputs or outputs as [windows, rows, width]."""
    return floats(array).reshape(call.windows if call.by_window else 1, -1, array.shape[-1])


def _through_head(
    streamed: StreamedNetwork, states: mx.array, visit_head: Callable[[Floats, Floats], None]
) -> mx.array:
    random = np.random.default_rng(0)
    if streamed.head is None:
        return mx.array(_draw(floats(states), random))
    weight = streamed.weight(streamed.head)
    gradients = []
    for rows in row_chunks(len(states)):
        logits = floats(streamed.logits(states[rows], weight))
        gradient = _draw(logits, random)
        if not streamed.wiring.plain_head:
            gradient *= _slopes(streamed, states[rows], weight, logits)
        visit_head(floats(states[rows]), gradient)
        gradients.append(linear(mx.array(gradient), weight.T))
        mx.eval(gradients[-1])
    return mx.concatenate(gradients)


def _draw(logits: Floats, random: np.random.Generator) -> Floats:
    """A u for each row. Signs on √p vary far less than a sampled token would."""
    drawn = np.empty_like(logits)
    for row, u in zip(logits, drawn, strict=True):
        roots = np.exp(log_probabilities(row) / 2)
        np.multiply(roots, 2 * random.integers(2, size=len(row), dtype=np.int8) - 1, out=u)
        u -= roots * roots * u.sum()
    return drawn


def _slopes(
    streamed: StreamedNetwork, states: mx.array, weight: mx.array, logits: Floats
) -> Floats:
    """The derivative of the scaling or cap that some models put after their head."""
    nudged = states * 1.01
    cause = floats(linear(nudged, weight)) - floats(linear(states, weight))
    effect = np.nan_to_num(floats(streamed.logits(nudged, weight)) - logits)
    slopes: Floats = np.divide(effect, cause, out=np.zeros_like(cause), where=abs(cause) > 1e-6)
    return slopes
