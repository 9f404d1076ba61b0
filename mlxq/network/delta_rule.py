"""Linear attention's gated delta rule, a chunk of tokens at a time.

Away from its Metal kernel, mlx-lm takes one step for each token, and the graph keeps a whole state
for each step. Within a chunk the steps can be solved together by a few small products, so only one
state is kept for each chunk. With S the state [value width, key width], a step is

    u = beta (v - (S g) k),    S = S g + u k',    y = S q.
"""

from collections.abc import Callable

import mlx.core as mx

Product = Callable[[mx.array, mx.array], mx.array]

_CHUNK = 32  # a power of two
_LEAST_DECAY = 1e-12  # as good as none, and its logarithm can be summed in float32


def chunked_delta_rule(
    times: Product,
    q: mx.array,
    k: mx.array,
    v: mx.array,
    g: mx.array,
    beta: mx.array,
    state: mx.array,
    mask: mx.array | None = None,
) -> tuple[mx.array, mx.array]:
    """Return the outputs and the last state, as mlx-lm's `gated_delta_ops` does.

    q, k and v are [batch, tokens, heads, width]. The decay g has a value for each head, or for
    each of its keys' channels.
    """
    g, beta = g if g.ndim == 4 else g[..., None], beta[..., None]
    if mask is not None:
        g, beta = mx.where(mask[..., None, None], g, 1), mx.where(mask[..., None, None], beta, 0)
    q, k = (mx.repeat(x, v.shape[2] // x.shape[2], axis=2) for x in (q, k))
    by_head = [x.swapaxes(1, 2) for x in (q, k, v, mx.log(mx.maximum(g, _LEAST_DECAY)), beta)]
    outputs = []
    for start in range(0, q.shape[1], _CHUNK):
        y, state = _chunk(times, state, *(x[:, :, start : start + _CHUNK] for x in by_head))
        outputs.append(y)
    return mx.concatenate(outputs, axis=2).swapaxes(1, 2), state


def _chunk(times: Product, state: mx.array, *inputs: mx.array) -> tuple[mx.array, mx.array]:
    """Return one chunk's outputs and last state. The inputs are [batch, heads, tokens, width]."""
    q, k, v, log_decay, beta = inputs
    place = mx.arange(q.shape[2])
    decay = mx.cumsum(log_decay, axis=2)  # from the chunk's start, as a logarithm
    between = decay[:, :, :, None] - decay[:, :, None]
    between = mx.exp(mx.where((place[:, None] >= place)[..., None], between, -1e4))

    def overlaps(x: mx.array) -> mx.array:
        """[t, s]: x at t, times what is left at t of the key at s."""
        if decay.shape[-1] == 1:
            return times(x, k.swapaxes(2, 3)) * between[..., 0]
        return (x[:, :, :, None] * k[:, :, None] * between).sum(axis=-1)

    kept, before = mx.exp(decay), state.swapaxes(2, 3)
    unexplained = beta * (v - times(k * kept, before))
    updates = times(_inverse_of_unit_lower(times, beta * overlaps(k)), unexplained)
    y = times(q * kept, before) + times(overlaps(q), updates)
    return y, state * kept[:, :, -1:] + times(updates.swapaxes(2, 3), k * between[:, :, -1])


def _inverse_of_unit_lower(times: Product, lower: mx.array) -> mx.array:
    """Return the inverse of I plus what `lower` has below its diagonal, by blocks that double."""
    count = lower.shape[-1]
    inverse, size = mx.broadcast_to(mx.eye(count), lower.shape), 1
    while size < count:
        block = mx.arange(count) // size
        corners = mx.logical_and(block[:, None] == block + 1, block % 2 == 0)
        inverse = inverse - times(times(inverse, mx.where(corners, lower, 0)), inverse)
        size *= 2
    return inverse
