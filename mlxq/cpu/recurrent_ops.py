"""Stand-ins, like those in `ops`, for the ops of linear attention."""

from typing import Any

import mlx.core as mx
import numpy as np

from mlxq.arrays import floats, output, view
from mlxq.cpu import backend
from mlxq.cpu.ops import are_floats, typed_like


def delta_rule(
    q: mx.array,
    k: mx.array,
    v: mx.array,
    g: mx.array,
    beta: mx.array,
    state: mx.array | None = None,
    mask: mx.array | None = None,
) -> tuple[mx.array, mx.array] | None:
    """mlx-lm's `gated_delta_ops`. A masked token keeps the state; its output means nothing."""
    if state is None or not are_floats(q, k, v, g, beta, state):
        return None
    mx.eval(q, k, v, g, beta, state)
    decays, betas = floats(g).reshape(*v.shape[:3], -1), floats(beta)[..., None]
    if mask is not None:
        is_text = view(mask)[..., None, None]
        decays, betas = np.where(is_text, decays, 1), np.where(is_text, betas, 0)
    decays = np.broadcast_to(decays, (*v.shape[:3], k.shape[3]))
    by_token = (np.ascontiguousarray(x) for x in (floats(q), floats(k), floats(v), decays, betas))
    queries, keys, values, decays, betas = (x.swapaxes(1, 2) for x in by_token)
    (result, out), (new_state, after) = output(v.shape), output(state.shape)
    before = np.ascontiguousarray(floats(state))
    backend.kernels.delta_rule(
        queries, keys, values, decays, betas, before, after, out.swapaxes(1, 2)
    )
    return typed_like(result, q), new_state


def depthwise_convolution(
    x: mx.array,
    weight: mx.array,
    stride: int = 1,
    padding: int = 0,
    dilation: int = 1,
    groups: int = 1,
    **unknown: Any,
) -> mx.array | None:
    """`mx.conv1d` of x [batch, tokens, channels], where each channel has a few taps of its own."""
    if unknown or (stride, padding, dilation) != (1, 0, 1) or not are_floats(x, weight):
        return None
    if x.ndim != 3 or weight.shape[::2] != (x.shape[2], 1) or groups != x.shape[2]:
        return None
    if (count := x.shape[1] - weight.shape[1] + 1) < 1:
        return None
    inputs, taps = floats(x), floats(weight)[..., 0].T
    result, out = output((len(x), count, groups))
    np.multiply(inputs[:, :count], taps[0], out=out)
    for tap in range(1, len(taps)):
        out += inputs[:, tap : tap + count] * taps[tap]
    return typed_like(result, x, weight)
