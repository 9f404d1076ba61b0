"""Weight matrices in the kernels' own layout, which `csrc/tiling.c` describes."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import mlx.core as mx
import numpy as np
from numpy.typing import NDArray

from mlxq.cpu import backend
from mlxq.cpu.arrays import FLOAT_TYPES, Floats, view, widen

TILE = 16  # rows of a matrix, or positions of a cache, that are interleaved in memory

_BITS = (2, 3, 4, 5, 6, 8)
_GROUP_SIZES = (32, 64, 128)
_VIEW_TYPES = (np.float32, np.float16, np.uint16)  # in the order of FLOAT_TYPES


class Matrix(NamedTuple):
    """A tuple, because C reads it by position."""

    data: NDArray[np.uint8]
    rows: int
    columns: int
    bits: int  # 0 for floats
    group_size: int  # 0 for floats
    float_type: int  # an index into FLOAT_TYPES
    bias: Floats | None  # [rows]


class Arena:
    """Cuts small buffers from large ones, for which NumPy asks Linux for huge pages."""

    _CHUNK = 64 * 2**20
    _LINE = 64

    def __init__(self) -> None:
        self._free = np.empty(0, np.uint8)

    def take(self, size: int) -> NDArray[np.uint8]:
        if size + self._LINE > len(self._free):
            self._free = np.empty(max(size + self._LINE, self._CHUNK), np.uint8)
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
        and weight.dtype == mx.uint32
        and weight.ndim >= 2
        and weight.size > 0
        and scales.dtype in FLOAT_TYPES
        and (scales.dtype, scales.shape) == (biases.dtype, biases.shape)
        and scales.shape[:-1] == weight.shape[:-1]
        and scales.shape[-1] * group_size * bits == weight.shape[-1] * 32
    )


def tile(
    stored: Sequence[NDArray[Any]], bits: int, group_size: int, bias: Floats | None, arena: Arena
) -> Matrix:
    """Lay out a float weight, or a packed one with its scales and biases, in tiles."""
    rows, width = stored[0].shape
    size = -(-rows // TILE) * TILE * sum(array[0].nbytes for array in stored)
    columns = width * 32 // bits if bits else width
    float_type = _VIEW_TYPES.index(stored[-1].dtype.type)
    matrix = Matrix(arena.take(size), rows, columns, bits, group_size, float_type, bias)
    backend.kernels.tile(matrix, tuple(np.ascontiguousarray(array) for array in stored))
    return matrix


def stored_rows(matrix: Matrix, rows: NDArray[Any]) -> tuple[NDArray[Any], ...]:
    """The reverse of `tile`, for the rows with these indices."""
    count, float_type = len(rows), _VIEW_TYPES[matrix.float_type]
    stored: tuple[NDArray[Any], ...]
    if matrix.bits:
        words = np.empty((count, matrix.columns * matrix.bits // 32), np.uint32)
        stored = (words, *np.empty((2, count, matrix.columns // matrix.group_size), float_type))
    else:
        stored = (np.empty((count, matrix.columns), float_type),)
    backend.kernels.untile(matrix, rows.astype(np.int64), stored)
    return stored


def look_up(matrix: Matrix, indices: mx.array, out: Floats) -> None:
    """Write the rows with these indices to out [indices.size, columns]."""
    weight, *grid = stored_rows(matrix, view(indices).ravel())
    if matrix.bits:
        scales, biases = map(widen, grid)
        backend.kernels.dequantize(weight, scales, biases, matrix.bits, matrix.group_size, out)
    else:
        out[:] = widen(weight)
