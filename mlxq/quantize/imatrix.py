"""The `imatrix` method: each group's scale and bias, with the least error where it matters."""

import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import lru_cache

import numpy as np

from mlxq.arrays import Floats
from mlxq.cpu.threads import thread_count
from mlxq.quantize import native
from mlxq.quantize.float_scales import search_scales
from mlxq.quantize.formats import AFFINE, WeightFormat
from mlxq.quantize.packing import Quantized
from mlxq.quantize.storage import STORAGES, Storage

REFITS = 2
_CHUNK = 2**18  # weights to a task
_IMPORTANCE_FLOOR = 1e-4  # of the median: a channel that the text never woke still counts a little

# What to cut off each end of a group's range, in steps of the grid.
_TRIM_STEPS = (-0.3, 0.0, 0.3, 0.6, 1.0, 1.6)


def trims_for(bits: int) -> Floats:
    """[candidates, 2]: the fractions of the range to cut below and above."""
    fractions = [steps / (2**bits + 1) for steps in _TRIM_STEPS]
    return np.array([(below, above) for below in fractions for above in fractions], np.float32)


def _usable(importance: Floats) -> Floats:
    """Return the importance scaled to be positive and at most 1, whatever calibration gave."""
    importance = np.nan_to_num(importance, posinf=1e30)
    if not (importance > 0).any():
        return np.ones(len(importance), np.float32)
    importance = (importance / importance.max()).astype(np.float32)
    floor = max(_IMPORTANCE_FLOOR * float(np.median(importance[importance > 0])), 1e-20)
    usable: Floats = np.maximum(importance, np.float32(floor))
    return usable


def search(
    weight: Floats, importance: Floats | None, weight_format: WeightFormat, storage: Storage
) -> Quantized:
    """Quantize [rows, columns] to the least sum of importance[column] x error^2.

    Each group tries many clipped ranges, refits scale and bias to the codes by least squares, and
    keeps the best. Plain rounding's grid is among them, so the result is never worse than it.
    """
    rows, columns = weight.shape
    bits, group = weight_format.bits, weight_format.group_size
    usable = np.ones(columns, np.float32) if importance is None else _usable(importance)
    codes = np.empty((rows, columns), weight_format.code_type)
    scales, biases = np.empty((2, rows, columns // group), np.float32)
    trims = trims_for(bits)

    def search_chunk(part: slice) -> None:
        chunk = np.ascontiguousarray(weight[part], np.float32)
        if weight_format.mode != AFFINE:
            found = search_scales(chunk, usable, weight_format)
            codes[part], scales[part], biases[part] = found.codes, found.scales, found.biases
            return
        native.loops.search_groups(
            chunk, usable, trims, codes[part], scales[part], biases[part],
            len(chunk), columns, group, bits, STORAGES.index(storage), REFITS,
        )  # fmt: skip

    on_every_core(search_chunk, rows, columns)
    return Quantized(codes, scales, biases)


def on_every_core(work: Callable[[slice], None], rows: int, columns: int) -> None:
    """Call `work` on some rows of a matrix at a time."""
    step = max(1, _CHUNK // columns // native.ROWS) * native.ROWS
    parts = [slice(start, start + step) for start in range(0, rows, step)]
    list(_pool(os.getpid(), thread_count()).map(work, parts))


@lru_cache(maxsize=1)
def _pool(process: int, threads: int) -> ThreadPoolExecutor:
    """`process` only renews the cache, as a forked child has none of the threads."""
    return ThreadPoolExecutor(threads)
