"""Gradients whose squares say how much KL an error at each layer's output would cause.

To second order, a change z in a token's logits costs a KL of zᵀFz / 2, with F = diag(p) − ppᵀ. Draw
a random u whose covariance is F, and that is the mean of (u·z)² / 2. One backward pass from u gives
a gradient g at every layer's output, so an error e there costs the mean of (g·e)² / 2.
"""

from collections.abc import Callable

import mlx.core as mx
import numpy as np

from mlxq.arrays import Floats, floats, output
from mlxq.files.scratch import Scratch
from mlxq.network.derivatives import Visit
from mlxq.network.gradients import BackwardPass, NoGradients
from mlxq.network.layers import Call
from mlxq.network.logits import log_probabilities, row_chunks
from mlxq.network.products import linear_vjp
from mlxq.network.streaming import StreamedNetwork
from mlxq.text.windows import Windows

BACKWARD_TOKENS = 512  # at once: a backward pass holds several times what a forward one does
_NUDGE = 0.01


def backward_tokens(streamed: StreamedNetwork, values: int) -> int:
    """Return the tokens to probe at once, for arrays of `values`. A block holds about sixty."""
    return max(1, min(BACKWARD_TOKENS, values // max(1, streamed.wiring.widest)))


def probe(
    streamed: StreamedNetwork,
    windows: Windows,
    visit: Visit,
    visit_head: Callable[[Floats, Floats], None] = lambda states, gradient: None,
) -> None:
    """Show `visit` every layer's gradient.

    `visit_head` gets some of the head's inputs at a time, with the gradient at its output.
    """
    with Scratch() as scratch:
        run = BackwardPass(streamed, windows, scratch)
        hidden = run.forward(Call.apply)
        gradient = _through_head(streamed, hidden.reshape(windows.size, -1), visit_head)
        run.backward(gradient.reshape(hidden.shape), visit)


def by_window(call: Call, array: mx.array) -> Floats:
    """The call's inputs or outputs as [windows, rows, width]."""
    return floats(array).reshape(call.windows if call.by_window else 1, -1, array.shape[-1])


def _through_head(
    streamed: StreamedNetwork, states: mx.array, visit_head: Callable[[Floats, Floats], None]
) -> mx.array:
    random = np.random.default_rng(0)
    gradients = []
    # A model with a cap after its head has twice as many arrays of logits at once.
    width = streamed.wiring.vocabulary * (1 if streamed.wiring.plain_head else 2)
    for rows in row_chunks(len(states), width):
        gradient = _head_gradient(streamed, states[rows], random)
        if streamed.head is not None:
            visit_head(floats(states[rows]), floats(gradient))
            gradient = linear_vjp(gradient, streamed.weight(streamed.head))
        gradients.append(gradient)
    return mx.concatenate(gradients)


def _head_gradient(
    streamed: StreamedNetwork, states: mx.array, random: np.random.Generator
) -> mx.array:
    """Return a u for each row, at the head's output. Signs on √p vary less than a sampled token."""
    before = streamed.head_output(states)
    logits = floats(streamed.after_head(before))
    if not np.isfinite(logits.max(axis=1)).all():
        raise NoGradients("The model's outputs are NaN or infinite.")
    gradient, drawn = output(logits.shape)
    for row, u in zip(logits, drawn, strict=True):
        roots = np.exp(log_probabilities(row) / 2)
        np.multiply(roots, 2 * random.integers(2, size=len(row), dtype=np.int8) - 1, out=u)
        u -= roots * roots * u.sum()
    if streamed.head is not None and not streamed.wiring.plain_head:
        nudged = floats(streamed.after_head(before * (1 + _NUDGE)))
        for u, x, y, moved in zip(drawn, floats(before), logits, nudged, strict=True):
            with np.errstate(all="ignore"):  # times the slope of the scaling or cap
                u *= np.where(abs(x) > 1e-4, np.nan_to_num((moved - y) / (_NUDGE * x)), 0)
    return gradient
