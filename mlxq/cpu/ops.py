"""Stand-ins for MLX's slow CPU ops. Each takes MLX's arguments and computes in float32.

A stand-in returns None for a call that it does not handle, and MLX then gets that call.
"""

from functools import lru_cache
from typing import Any

import mlx.core as mx
import numpy as np

from mlxq.arrays import FLOAT_TYPES, Floats, floats, output, rows, view
from mlxq.cpu import backend
from mlxq.cpu.fallback_kernels import SILU


def rms_norm(x: mx.array, weight: mx.array | None, eps: float, **unknown: Any) -> mx.array | None:
    return None if unknown else _norm(x, weight, None, eps, center=False)


def layer_norm(
    x: mx.array, weight: mx.array | None, bias: mx.array | None, eps: float, **unknown: Any
) -> mx.array | None:
    return None if unknown else _norm(x, weight, bias, eps, center=True)


def activate(kind: int, x: mx.array, times: mx.array | None = None) -> mx.array | None:
    operands = [x] if times is None else [x, times]
    if not are_floats(*operands) or operands[-1].shape != x.shape:
        return None
    result, out = output(x.shape)
    factors = None if times is None else rows(times)
    backend.kernels.activate(kind, rows(x), factors, out.reshape(-1, x.shape[-1]))
    return typed_like(result, *operands)


def swiglu(gate: mx.array, x: mx.array) -> mx.array | None:
    return activate(SILU, gate, x)


def tanh(x: mx.array, **unknown: Any) -> mx.array | None:
    if unknown or not are_floats(x):
        return None
    result, out = output(x.shape)
    np.tanh(floats(x), out=out)
    return typed_like(result, x)


def rope(
    a: mx.array,
    dims: int,
    *,
    traditional: bool,
    base: float | None,
    scale: float,
    offset: int | mx.array,
    freqs: mx.array | None = None,
    **unknown: Any,
) -> mx.array | None:
    if unknown or not are_floats(a) or a.ndim not in (3, 4) or (base is None) == (freqs is None):
        return None
    offsets = view(offset).ravel() if isinstance(offset, mx.array) else np.array([offset])
    if dims % 2 or not 0 < dims <= a.shape[-1] or len(offsets) not in (1, a.shape[0]):
        return None
    if freqs is not None and freqs.shape != (dims // 2,):
        return None
    positions = offsets[:, None, None] + np.arange(a.shape[-2])
    turns = rope_turns(positions, rope_speeds(dims, base, freqs), scale)
    result, out = output(a.shape)
    x = _unit_stride(a)
    if a.ndim == 3:
        x, out = x[:, None], out[:, None]
    backend.kernels.rope(x, np.broadcast_to(turns, (len(x), *turns.shape[1:])), traditional, out)
    return typed_like(result, a)


def rope_speeds(dims: int, base: float | None, freqs: mx.array | None) -> Floats:
    """Return each pair's radians per position, from `mx.fast.rope`'s arguments."""
    return _base_speeds(base, dims) if freqs is None else np.reciprocal(floats(freqs))


@lru_cache(maxsize=16)
def _base_speeds(base: float, dims: int) -> Floats:
    return np.asarray(base ** (-np.arange(0, dims, 2) / dims), np.float32)


def rope_turns(positions: Any, speeds: Floats, scale: float) -> Floats:
    """Positions [...] and speeds [pairs] as [..., cosines then sines]."""
    angles = (positions.astype(np.float32) * np.float32(scale))[..., None] * speeds
    return np.concatenate([np.cos(angles), np.sin(angles)], axis=-1)


def attention(
    q: mx.array,
    k: mx.array,
    v: mx.array,
    *,
    scale: float,
    mask: mx.array | str | None = None,
    sinks: mx.array | None = None,
    **unknown: Any,
) -> mx.array | None:
    if unknown or not are_floats(q, k, v) or not _attention_fits(q, k, v, mask, sinks):
        return None
    mx.eval(q, k, v)
    batch, heads, count, _ = q.shape
    added = None
    if isinstance(mask, mx.array):
        added = np.broadcast_to(_additive(mask, k.shape[2]), (batch, heads, count, k.shape[2]))
    # Laid out as the caller's next transpose wants it, which makes its reshape free.
    result, out = output((batch, count, heads, v.shape[3]))
    backend.kernels.attention(
        _unit_stride(q),
        _unit_stride(k),
        _unit_stride(v),
        scale,
        isinstance(mask, str),
        added,
        None if sinks is None else rows(sinks)[0],
        out.swapaxes(1, 2),
    )
    return typed_like(result.swapaxes(1, 2), q, k, v)


def _attention_fits(
    q: mx.array, k: mx.array, v: mx.array, mask: mx.array | str | None, sinks: mx.array | None
) -> bool:
    return (
        q.ndim == k.ndim == v.ndim == 4
        and k.shape[:3] == v.shape[:3]
        and (q.shape[0], q.shape[3]) == (k.shape[0], k.shape[3])
        and q.shape[1] % k.shape[1] == 0
        and (not isinstance(mask, str) or (mask == "causal" and q.shape[2] <= k.shape[2]))
        and (sinks is None or sinks.shape == (q.shape[1],))
    )


def _additive(mask: mx.array, length: int) -> Floats:
    # As in MLX, a row that is hidden altogether stays finite.
    hidden = np.finfo(np.float32).min
    added = np.where(view(mask), np.float32(0), hidden) if mask.dtype == mx.bool_ else floats(mask)
    return np.ascontiguousarray(np.broadcast_to(added, (*added.shape[:-1], length)))


def _norm(
    x: mx.array, weight: mx.array | None, bias: mx.array | None, eps: float, center: bool
) -> mx.array | None:
    vectors = [vector for vector in (weight, bias) if vector is not None]
    if not are_floats(x, *vectors) or any(vector.shape != x.shape[-1:] for vector in vectors):
        return None
    gain, shift = (None if vector is None else rows(vector)[0] for vector in (weight, bias))
    result, out = output(x.shape)
    backend.kernels.norm(rows(x), gain, shift, eps, center, out.reshape(-1, x.shape[-1]))
    return typed_like(result, x, *vectors)


def are_floats(*arrays: object) -> bool:
    return all(
        isinstance(x, mx.array) and x.dtype in FLOAT_TYPES and x.ndim and x.size for x in arrays
    )


def _unit_stride(array: mx.array) -> Floats:
    values = floats(array)
    return values if values.strides[-1] == values.itemsize else np.ascontiguousarray(values)


def typed_like(result: mx.array, *operands: mx.array) -> mx.array:
    types = {operand.dtype for operand in operands}
    return result.astype(types.pop()) if len(types) == 1 else result
