"""Matrix products through NumPy's BLAS, which MLX's Linux wheel lacks."""

from typing import Any

import mlx.core as mx
import numpy as np

from mlxq.arrays import FLOAT_TYPES, floats, output, rows, view
from mlxq.cpu import backend
from mlxq.cpu.tiles import is_affine

# Below this many multiplications, staying inside MLX's lazy graph is quicker.
_SMALL_PRODUCT = 2**15
_UNPACKED_AT_ONCE = 2**20  # weights
_WORTH_UNPACKING_IN_NUMPY = 4  # rows of input


def matmul(a: mx.array, b: mx.array, **unknown: Any) -> mx.array | None:
    """`mx.matmul`, or None where MLX should do it."""
    if unknown or not _are_matrices(a, b) or a.size * b.shape[-1] < _SMALL_PRODUCT:
        return None
    mx.eval(a, b)
    batch = mx.broadcast_shapes(a.shape[:-2], b.shape[:-2])
    result, out = output((*batch, a.shape[-2], b.shape[-1]))
    with np.errstate(all="ignore"):
        if b.ndim == 2:
            np.matmul(rows(a), floats(b), out=out.reshape(-1, b.shape[-1]))
        else:
            np.matmul(floats(a), floats(b), out=out)
    return result.astype(mx.result_type(a, b))


def addmm(
    c: mx.array, a: mx.array, b: mx.array, *factors: float, **unknown: Any
) -> mx.array | None:
    """`mx.addmm`, or None where MLX should do it."""
    product = None if factors else matmul(a, b, **unknown)
    return None if product is None else product + c


def patch_convolution(
    x: mx.array,
    weight: mx.array,
    stride: Any = 1,
    padding: Any = 0,
    dilation: Any = 1,
    groups: int = 1,
    **unknown: Any,
) -> mx.array | None:
    """`mx.conv2d` where the kernel tiles the picture, as at the start of a tower; else None."""
    outputs, height, width, _ = weight.shape
    is_plain = not np.any(padding) and np.all(np.equal(dilation, 1)) and groups == 1
    if unknown or not is_plain or not np.all(np.equal(stride, (height, width))):
        return None
    count, down, across = len(x), x.shape[1] // height, x.shape[2] // width
    patches = x[:, : down * height, : across * width].reshape(count, down, height, across, -1)
    patches = patches.swapaxes(2, 3).reshape(count, down, across, -1)
    return matmul(patches, weight.reshape(outputs, -1).T)


def gather_mm(
    a: mx.array,
    b: mx.array,
    lhs_indices: mx.array | None = None,
    rhs_indices: mx.array | None = None,
    *,
    sorted_indices: bool = False,
    **unknown: Any,
) -> mx.array | None:
    """`mx.gather_mm` as expert layers call it, with one product for each expert in use."""
    if unknown or lhs_indices is not None or rhs_indices is None:
        return None
    if not _are_matrices(a, b) or b.ndim != 3:
        return None
    mx.eval(a, b, rhs_indices)
    shape, sources, experts = route(a, rhs_indices)
    result, out = output((*shape, b.shape[-1]))
    inputs, out = rows(a), out.reshape(-1, b.shape[-1])
    for expert in np.unique(experts).tolist():
        chosen = np.flatnonzero(experts == expert)
        with np.errstate(all="ignore"):
            out[chosen] = inputs[sources[chosen]] @ floats(b[expert])
    return result.astype(mx.result_type(a, b))


def quantized_matmul(
    x: mx.array,
    w: mx.array,
    scales: mx.array,
    biases: mx.array | None = None,
    transpose: bool = True,
    group_size: int | None = None,
    bits: int | None = None,
    mode: str = "affine",
    **unknown: Any,
) -> mx.array | None:
    """`mx.quantized_matmul` for what is not in tiles, such as a quantized cache."""
    bits, group_size = bits or 4, group_size or 64
    if unknown or mode != "affine" or biases is None:
        return None
    if not is_affine(w, scales, biases, bits, group_size):
        return None
    sides = (w.shape[-2], w.shape[-1] * 32 // bits)
    width, depth = sides if transpose else sides[::-1]
    if x.ndim < 2 or x.size == 0 or x.dtype not in FLOAT_TYPES or x.shape[-1] != depth:
        return None
    if not backend.is_native() and x.shape[-2] < _WORTH_UNPACKING_IN_NUMPY:
        return None
    mx.eval(x, w, scales, biases)
    inputs, words, steps, starts = floats(x), view(w), floats(scales), floats(biases)
    result, out = output((*mx.broadcast_shapes(x.shape[:-2], w.shape[:-2]), x.shape[-2], width))
    step = max(1, _UNPACKED_AT_ONCE * sides[0] // (scales.size * group_size))
    out[:] = 0
    with np.errstate(all="ignore"):
        for part in (slice(start, start + step) for start in range(0, sides[0], step)):
            at = np.s_[..., part, :]
            dense = backend.dequantize(words[at], steps[at], starts[at], bits)
            if transpose:
                out[..., part] = inputs @ dense.swapaxes(-1, -2)
            else:
                out += inputs[..., part] @ dense
    return result.astype(mx.result_type(x, scales))


def route(x: mx.array, indices: mx.array) -> tuple[tuple[int, ...], Any, Any]:
    """For a gathered product: the shape of its rows, and each one's row of x and expert."""
    sources = np.arange(x.size // x.shape[-1]).reshape(x.shape[:-1])
    sources, experts = np.broadcast_arrays(sources, view(indices)[..., None])
    return sources.shape, sources.ravel(), experts.ravel()


def _are_matrices(a: object, b: object) -> bool:
    return (
        isinstance(a, mx.array)
        and isinstance(b, mx.array)
        and all(x.ndim >= 2 and x.size > 0 and x.dtype in FLOAT_TYPES for x in (a, b))
        and a.shape[-1] == b.shape[-2]
    )
