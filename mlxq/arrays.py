"""NumPy views of MLX arrays, and MLX arrays for NumPy and C to write into."""

import math
from collections.abc import Sequence
from typing import Any

import mlx.core as mx
import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float32]

FLOAT_TYPES = (mx.float32, mx.float16, mx.bfloat16)  # in the order of `enum float_type` in C

# Up to this many elements, a copy takes less time than waking MLX's worker thread.
_COPY_LIMIT = 2**16


def view(array: mx.array) -> NDArray[Any]:
    """Return the array's own memory. NumPy lacks bfloat16, so that comes as uint16.

    Every MLX array reaches NumPy through here. Given one that fails to evaluate, as when a GPU
    runs out of memory, `np.asarray` would return garbage and raise nothing.
    """
    if array.dtype == mx.bfloat16:
        array = array.view(mx.uint16)
    mx.eval(array)
    return np.asarray(array)


def floats(array: mx.array) -> Floats:
    """Return the array as float32, with no copy if it is float32 already. Do not write to it."""
    values = view(array)
    return widen(values) if array.dtype == mx.bfloat16 else values.astype(np.float32, copy=False)


def widen(values: NDArray[Any]) -> Floats:
    """Float32 from a `view` of any float type."""
    if values.dtype == np.uint16:
        bits: NDArray[np.uint32] = np.left_shift(values, 16, dtype=np.uint32)
        return bits.view(np.float32)
    return values.astype(np.float32, copy=False)


def ends(values: NDArray[Any]) -> Floats:
    """Return the least and the greatest of a `view` of any float type. NaN counts as either."""
    if values.itemsize == 2:
        # The bits of floats of one sign are in order, and NumPy compares integers far faster.
        negative, positive = values.view(np.uint16).max(), values.view(np.int16).max()
        if negative >= 2**15 and positive >= 0:
            return widen(np.array([negative, positive], np.uint16).view(values.dtype))
    wide = widen(values)
    return np.array([wide.min(), wide.max()])


def rows(array: mx.array) -> Floats:
    """[..., width] as contiguous float32 [rows, width]."""
    values = np.ascontiguousarray(floats(array))
    return values.reshape(math.prod(values.shape[:-1]), values.shape[-1])


def in_mlx(values: NDArray[Any]) -> mx.array:
    """Return a copy in MLX. NumPy makes a large one several times as fast as `mx.array` does."""
    if values.size <= _COPY_LIMIT or values.dtype != np.float32:
        return mx.array(np.asarray(values, order="C"))
    array, place = output(values.shape)
    place[...] = values
    return array


def output(shape: Sequence[int]) -> tuple[mx.array, Floats]:
    """A new float32 MLX array, and a writable view through which to fill it."""
    small = math.prod(shape) <= _COPY_LIMIT
    array = mx.array(np.empty(shape, np.float32)) if small else mx.empty(shape)
    return array, view(array)
