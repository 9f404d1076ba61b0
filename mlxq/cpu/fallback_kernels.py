"""The C kernels in NumPy: what runs without a compiler, and what tests hold the C to.

Each function has the signature of its namesake in `_kernels` and writes into `out`.
"""

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

from mlxq.arrays import Floats, widen

SILU, GELU, GELU_TANH = range(3)

_CACHED = 2**16  # values at a time


def norm(
    x: Floats, weight: Floats | None, bias: Floats | None, eps: float, center: bool, out: Floats
) -> None:
    """RMS norm of each row of x [rows, width]; with `center`, layer norm."""
    if center:
        x = np.subtract(x, x.mean(axis=1, keepdims=True), out=out)
    mean_square = np.einsum("ij,ij->i", x, x)[:, None] / x.shape[1]
    np.divide(x, np.sqrt(mean_square + eps), out=out)
    if weight is not None:
        out *= weight
    if bias is not None:
        out += bias


def rope(x: Floats, turns: Floats, traditional: bool, out: Floats) -> None:
    """Rotate x [batch, heads, tokens, width] by turns [batch, 1, tokens, cosines then sines]."""
    pairs = turns.shape[-1] // 2
    cos, sin = turns[..., :pairs], turns[..., pairs:]
    if traditional:
        first, second = slice(0, 2 * pairs, 2), slice(1, 2 * pairs, 2)
    else:
        first, second = slice(0, pairs), slice(pairs, 2 * pairs)
    out[..., first] = x[..., first] * cos - x[..., second] * sin
    out[..., second] = x[..., first] * sin + x[..., second] * cos
    out[..., 2 * pairs :] = x[..., 2 * pairs :]


def activate(kind: int, x: Floats, times: Floats | None, out: Floats) -> None:
    """SILU, GELU or GELU_TANH of x [rows, width], multiplied by `times` if given."""
    if kind == GELU:
        from scipy.special import ndtr

        ndtr(x, out=out)
        out *= x
    else:
        logit = x if kind == SILU else math.sqrt(8 / math.pi) * x * (1 + 0.044715 * x * x)
        with np.errstate(over="ignore"):
            np.divide(x, 1 + np.exp(-logit), out=out)
    if times is not None:
        out *= times


def attention(
    queries: Floats,
    keys: Floats,
    values: Floats,
    scale: float,
    causal: bool,
    mask: Floats | None,
    sinks: Floats | None,
    out: Floats,
) -> None:
    """Softmax attention on [batch, heads, tokens, width]; `mask` is added to the scores."""
    batch, heads, count, _ = queries.shape
    shared_by, length = heads // keys.shape[1], keys.shape[2]
    future = np.arange(length) > np.arange(length - count, length)[:, None]
    for index, head in np.ndindex(batch, heads):
        scores = (queries[index, head] * scale) @ keys[index, head // shared_by].T
        if causal:
            np.copyto(scores, -np.inf, where=future)
        if mask is not None:
            scores += mask[index, head]
        sink = np.float32(-np.inf if sinks is None else sinks[head])
        peak = np.maximum(scores.max(axis=1, keepdims=True), sink)
        np.exp(scores - peak, out=scores)
        total = scores.sum(axis=1, keepdims=True) + np.exp(sink - peak)
        out[index, head] = scores @ values[index, head // shared_by] / total


def dequantize(
    words: NDArray[np.uint32], scales: Floats, biases: Floats, bits: int, group: int, out: Floats
) -> None:
    """code x scale + bias, where every `bits` bytes of `words` hold eight codes."""
    stream, codes = words.view(np.uint8).reshape(-1, bits), out.reshape(-1, 8)
    for index in range(8):
        byte, shift = divmod(index * bits, 8)
        code = stream[:, byte] >> shift
        if shift + bits > 8:
            code |= stream[:, byte + 1] << (8 - shift)
        codes[:, index] = code & (2**bits - 1)
    groups = out.reshape(-1, group)
    groups *= scales.reshape(-1, 1)
    groups += biases.reshape(-1, 1)


def weight_losses(
    weights: NDArray[Any],
    stored: Floats | None,
    unit: float,
    least: float,
    step: float,
    low: float,
    high: float,
    squares: NDArray[np.float64],
    outside: NDArray[np.bool_],
) -> None:
    """Add three sums to `squares`, and set `outside`, all false, beyond `low` and `high`.

    The sums are of the flat `weights` and of their errors, both in units of `unit`, and of their
    errors on the grid that starts at `least`, in units of its `step`.
    """
    for part in (slice(start, start + _CACHED) for start in range(0, len(weights), _CACHED)):
        values = widen(weights[part])
        squares[0] += _squares(values / unit)
        if stored is not None:
            squares[1] += _squares((values - stored[part]) / unit)
        if np.float32(step):
            steps = (values - least) / step
            squares[2] += _squares(steps - np.rint(steps))
        outside[part] = (values < low) | (values > high)


def _squares(values: Floats) -> float:
    # Not np.dot: BLAS would wake its threads for each piece.
    return float(np.einsum("i,i->", values, values))
