"""Gradients whose squares say how much KL an error at each layer's output would cause.

To second order, a change z in a token's logits costs a KL of zᵀFz / 2, with F = diag(p) − ppᵀ. Draw
a random u whose covariance is F, and that is the mean of (u·z)² / 2. One backward pass from u gives
a gradient g at every layer's output, so an error e there costs the mean of (g·e)² / 2.
"""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from typing import Self

import mlx.core as mx
import numpy as np

from mlxq.arrays import Floats, floats, output
from mlxq.files.scratch import Scratch
from mlxq.network.gradients import Arrays, BackwardPass, NoGradients
from mlxq.network.layers import Call, Weights
from mlxq.network.logits import log_probabilities, row_chunks
from mlxq.network.products import linear_vjp
from mlxq.network.replay import Replay
from mlxq.network.streaming import StreamedNetwork
from mlxq.text.windows import Windows

_MOST_TOKENS, _MOST_VALUES = 1024, 2**22  # in a batch, and in one of its arrays
_NUDGE = 0.01
_MOST_ENERGY = 16  # of a window's gradient, over the median's. Ordinary windows seldom pass it


def backward_batches(streamed: StreamedNetwork, windows: Windows) -> list[Windows]:
    """Split `windows` for a backward pass, which holds dozens of arrays for a block."""
    tokens = min(_MOST_TOKENS, _MOST_VALUES // max(1, streamed.wiring.widest))
    return streamed.batches(windows, max(1, tokens))


class Hook:
    """Is shown the gradients of a backward pass."""

    def at_layer(self, call: Call, gradient: mx.array) -> None:
        """Take in the gradient at the output of a layer's call."""

    def at_head(self, states: Floats, gradient: Floats) -> None:
        """Take in some of the head's inputs, with the gradient at its output."""


class Probe:
    """Use as a context manager. `replay` takes the text forward, and `backward` back again."""

    def __init__(self, streamed: StreamedNetwork, windows: Windows, weights: Weights) -> None:
        self._streamed, self._stack, self.tokens = streamed, ExitStack(), windows.size
        batches, scratch = backward_batches(streamed, windows), self._stack.enter_context(Scratch())
        self._passes = [BackwardPass(streamed, batch, weights, scratch) for batch in batches]
        self.replay = self._stack.enter_context(
            Replay(streamed, batches, weights, watching=lambda n: self._passes[n].recording())
        )

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._stack.close()

    @property
    def steps(self) -> int:
        """How many `backward` takes. It is known once that has begun."""
        return self._passes[0].steps

    def backward(
        self, hooks: Sequence[Hook], done: int = 0, gradients: Sequence[Arrays] = ()
    ) -> Iterator[list[Arrays]]:
        """Take all batches back one block at a time, and yield each one's gradients after each.

        To resume, give the number of steps that are `done`, and the `gradients` that they left.
        """

        def visit(call: Call, gradient: mx.array) -> None:
            for hook in hooks:
                hook.at_layer(call, gradient)

        states = list(self.replay.finish())
        if not done:
            gradients = [[each] for each in _through_head(self._streamed, states, hooks)]
        del states
        for step in range(done, self.steps):
            pairs = zip(self._passes, gradients, strict=True)
            gradients = [each.carry(step, some, visit) for each, some in pairs]
            yield gradients


def by_window(call: Call, array: mx.array) -> Floats:
    """Return the call's inputs or outputs as [windows, rows, width]."""
    return floats(array).reshape(call.windows if call.by_window else 1, -1, array.shape[-1])


@np.errstate(all="ignore")  # gradients that overflow are refused later
def without_spikes(gradient: Floats) -> Floats:
    """Return [windows, rows, width] with each outlying window scaled down to the median one.

    A window's first tokens can sit on the edge of becoming an attention sink. Their gradient is
    then thousands of times the others', far past the loss that a real error there can cause.
    """
    energies = np.einsum("wtc,wtc->w", gradient, gradient)
    median = np.quantile(energies, 0.5, method="lower")
    spikes = energies > _MOST_ENERGY * median
    if not (median and spikes.any()):
        return gradient
    scaled: Floats = gradient * np.where(spikes, np.sqrt(median / energies), 1)[:, None, None]
    return scaled


def _through_head(streamed: StreamedNetwork, batches: Arrays, hooks: Sequence[Hook]) -> Arrays:
    """Return the gradient at the head's input, for each batch of those inputs."""
    random, gradients, hidden = np.random.default_rng(0), [], mx.concatenate(batches)
    states = hidden.reshape(-1, hidden.shape[-1])
    # A model with a cap after its head has twice as many arrays of logits at once.
    width = streamed.wiring.vocabulary * (1 if streamed.wiring.plain_head else 2)
    for rows in row_chunks(len(states), width):
        gradient = _head_gradient(streamed, states[rows], random)
        if streamed.head is not None:
            for hook in hooks:
                hook.at_head(floats(states[rows]), floats(gradient))
            gradient = linear_vjp(gradient, streamed.weight(streamed.head))
        gradients.append(gradient)
    ends = np.cumsum([len(batch) for batch in batches]).tolist()
    return list(mx.split(mx.concatenate(gradients).reshape(hidden.shape), ends[:-1]))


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
