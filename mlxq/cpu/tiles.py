"""Weight matrices in the kernels' own layout, which `csrc/tiling.c` describes."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import mlx.core as mx
import numpy as np
from numpy.typing import NDArray

from mlxq.arrays import FLOAT_TYPES, Floats, view, widen
from mlxq.cpu import backend

TILE = 16  # rows of a matrix, or positions of a cache, that are interleaved in memory

_BITS = (2, 3, 4, 5, 6, 8)
_GROUP_SIZES = (32, 64, 128)
_FP4_GROUP_SIZES = {"mxfp4": 32, "nvfp4": 16}
_BLOCK = 32  # columns that the kernels take at a time
# In the order of `enum float_type` in C: FLOAT_TYPES, and then the scales of each fp4 mode.
_VIEW_TYPES = (np.float32, np.float16, np.uint16, np.uint8, np.uint8)
_MODES = ("affine", "affine", "affine", "mxfp4", "nvfp4")


class Matrix(NamedTuple):
    """One matrix, or one for each expert. A tuple, because C reads it by position."""

    data: NDArray[np.uint8]
    experts: int  # 1 for a plain layer
    rows: int
    columns: int
    bits: int  # 0 for floats
    group_size: int  # 0 for floats
    float_type: int  # an index into _VIEW_TYPES
    bias: Floats | None = None  # [experts, rows]
    factors: Floats | None = None  # [experts], of all the weights of each

    @property
    def mode(self) -> str:
        return _MODES[self.float_type]


class Arena:
    """Cuts small buffers from large ones, for which NumPy asks Linux for huge pages."""

    _LINE = 64

    def __init__(self, chunk: int = 64 * 2**20) -> None:
        self._chunk, self._free = chunk, np.empty(0, np.uint8)

    def take(self, size: int) -> NDArray[np.uint8]:
        if size + self._LINE > len(self._free):
            self._free = np.empty(max(size + self._LINE, self._chunk), np.uint8)
        start = -self._free.ctypes.data % self._LINE
        taken, self._free = self._free[start : start + size], self._free[start + size :]
        return taken


def is_affine(
    weight: mx.array, scales: mx.array, biases: mx.array | None, bits: int, group_size: int
) -> bool:
    """Whether these arrays are a whole matrix, or a stack of them, in MLX's affine format."""
    return (
        biases is not None
        and bits in _BITS
        and group_size in _GROUP_SIZES
        and scales.dtype in FLOAT_TYPES
        and (scales.dtype, scales.shape) == (biases.dtype, biases.shape)
        and _has_a_scale_for_each_group(weight, scales, bits, group_size)
    )


def is_fp4(weight: mx.array, scales: mx.array, mode: str, bits: int, group_size: int) -> bool:
    """As `is_affine`, for mxfp4 and nvfp4."""
    return (
        (bits, group_size) == (4, _FP4_GROUP_SIZES.get(mode))
        and scales.dtype == mx.uint8
        and _has_a_scale_for_each_group(weight, scales, bits, group_size)
        and scales.shape[-1] * group_size % _BLOCK == 0
    )


def _has_a_scale_for_each_group(
    weight: mx.array, scales: mx.array, bits: int, group_size: int
) -> bool:
    return (
        weight.dtype == mx.uint32
        and weight.ndim >= 2
        and weight.size > 0
        and scales.shape[:-1] == weight.shape[:-1]
        and scales.shape[-1] * group_size * bits == weight.shape[-1] * 32
    )


def tile(
    stored: Sequence[NDArray[Any]], bits: int, group_size: int, mode: str, arena: Arena
) -> Matrix:
    """Lay out a float weight, or a packed one with its scales and any biases, in tiles."""
    *stack, rows, width = stored[0].shape
    size = -(-rows // TILE) * TILE * sum(array.nbytes for array in stored) // rows
    columns = width * 32 // bits if bits else width
    float_type = _VIEW_TYPES.index(stored[-1].dtype.type, _MODES.index(mode))
    matrix = Matrix(arena.take(size), math.prod(stack), rows, columns, bits, group_size, float_type)
    backend.kernels.tile(matrix, tuple(np.ascontiguousarray(array) for array in stored))
    return matrix


def stored_rows(matrix: Matrix, rows: NDArray[Any]) -> tuple[NDArray[Any], ...]:
    """The reverse of `tile`, for the rows with these indices, which count through the experts."""
    count, float_type = len(rows), _VIEW_TYPES[matrix.float_type]
    stored: tuple[NDArray[Any], ...]
    if matrix.bits:
        words = np.empty((count, matrix.columns * matrix.bits // 32), np.uint32)
        grids = 2 if matrix.mode == "affine" else 1
        stored = (words, *np.empty((grids, count, matrix.columns // matrix.group_size), float_type))
    else:
        stored = (np.empty((count, matrix.columns), float_type),)
    backend.kernels.untile(matrix, rows.astype(np.int64), stored)
    return stored


def look_up(matrix: Matrix, indices: NDArray[Any], out: Floats) -> None:
    """Write the rows with these indices to out [indices.size, columns]."""
    weight, *grid = stored_rows(matrix, indices.ravel())
    if matrix.mode != "affine":
        packed = mx.array(weight), mx.array(grid[0])
        out[:] = view(mx.dequantize(*packed, mode=matrix.mode, dtype=mx.float32))
    elif matrix.bits:
        scales, biases = map(widen, grid)
        backend.kernels.dequantize(weight, scales, biases, matrix.bits, matrix.group_size, out)
    else:
        out[:] = widen(weight)
