"""Reading a tensor a piece at a time: some rows of a table, or some experts of a stack."""

import math
from collections.abc import Iterator
from typing import Any

import mlx.core as mx
import numpy as np
from numpy.typing import NDArray

from mlxq.arrays import Floats, floats, view, widen
from mlxq.cpu.backend import on_cpu
from mlxq.tensors.checkpoint import ALL, LazyTensor

CHUNK_WEIGHTS = 2**24
_SKIPPED_WEIGHTS = 2**16  # a shorter gap between wanted rows is quicker read than skipped


def spans(tensor: LazyTensor) -> list[slice]:
    """Return the stretches of the first axis in which to read `tensor`, in order."""
    if tensor.size <= CHUNK_WEIGHTS or not tensor.divisible:
        return [ALL]
    count, step = tensor.shape[0], _items_in_a_chunk(tensor)
    return [slice(start, min(start + step, count)) for start in range(0, count, step)]


def held_if_small(tensor: LazyTensor) -> LazyTensor:
    """Read a tensor of one span now, so that its several uses do not each read it."""
    return tensor.holding(tensor.load()) if tensor.size <= CHUNK_WEIGHTS else tensor


def float_chunks(tensor: LazyTensor) -> Iterator[Floats]:
    """Yield all of `tensor` as float32, a span at a time."""
    for span in spans(tensor):
        chunk = tensor.read(span)
        yield floats(chunk if on_cpu() else chunk.astype(mx.float32))


def value_range(tensor: LazyTensor) -> tuple[np.float32, np.float32]:
    """Return the least and the greatest value."""
    ends = np.array([(chunk.min(), chunk.max()) for chunk in float_chunks(tensor)])
    return ends.min(), ends.max()


def largest_chunk(tensor: LazyTensor) -> int:
    """Return the most weights that one of the tensor's spans has."""
    if (first := spans(tensor)[0]) == ALL:
        return tensor.size
    return int(first.stop) * math.prod(tensor.shape[1:])


def take_rows(tensor: LazyTensor, rows: NDArray[Any]) -> Floats:
    """Return `rows` of the tensor taken as [rows, last axis], reading little else."""
    columns, rows_in_item = tensor.shape[-1], math.prod(tensor.shape[1:-1])
    wanted, places = np.unique(rows, return_inverse=True)
    if spans(tensor) == [ALL] or not len(wanted):
        return widen(view(tensor.load()).reshape(-1, columns)[rows])
    items = wanted // rows_in_item
    is_far = (np.diff(items) - 1) * rows_in_item * columns > _SKIPPED_WEIGHTS
    starts_chunk = np.diff(items // _items_in_a_chunk(tensor)) > 0
    found = []
    for run in np.split(wanted, np.flatnonzero(is_far | starts_chunk) + 1):
        first, last = int(run[0]) // rows_in_item, int(run[-1]) // rows_in_item
        stored = view(tensor.read(slice(first, last + 1))).reshape(-1, columns)
        found.append(stored[run - first * rows_in_item])
    return widen(np.concatenate(found)[places])


def _items_in_a_chunk(tensor: LazyTensor) -> int:
    return max(1, CHUNK_WEIGHTS // math.prod(tensor.shape[1:]))
