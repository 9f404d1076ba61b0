"""Comparing, cutting and joining tensors that are still on disk."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from itertools import accumulate

import mlx.core as mx
import numpy as np

from mlxq.arrays import floats, output, view
from mlxq.tensors.checkpoint import ALL, LazyTensor, Packing
from mlxq.tensors.chunks import spans
from mlxq.tensors.extents import Extent


def is_same(first: LazyTensor, second: LazyTensor) -> bool:
    """Return whether two tensors have the same bits."""

    def bits(tensor: LazyTensor, span: slice) -> np.ndarray:
        return view(tensor.read(span)).reshape(-1).view(np.uint8)

    return (first.shape, first.dtype) == (second.shape, second.dtype) and all(
        np.array_equal(bits(first, span), bits(second, span))
        for span in shared_spans(first, second)
    )


def shared_spans(first: LazyTensor, second: LazyTensor) -> list[slice]:
    """Return the spans in which to read two tensors of one shape side by side."""
    return spans(first if second.divisible else second)


def moved(move: Callable[..., LazyTensor], *tensors: LazyTensor) -> LazyTensor:
    """Return `move(*tensors)`, which moves whole groups of weights and so keeps their packing."""
    result, packings = move(*tensors), [tensor.packing for tensor in tensors if tensor.packing]
    if len(packings) < len(tensors) or len({packing.format for packing in packings}) != 1:
        return result
    tables = [packing.table for packing in packings if packing.table]
    table = move(*tables) if len(tables) == len(tensors) else None
    return result.packed_as(Packing(packings[0].format, table))


def concatenated(parts: Sequence[LazyTensor], axis: int) -> LazyTensor:
    """Join `parts`, which are of one type and alike on the other axes."""
    return moved(lambda *some: _concatenated(some, axis), *parts)


def _concatenated(parts: Sequence[LazyTensor], axis: int) -> LazyTensor:
    first, shape = parts[0], list(parts[0].shape)
    shape[axis] = sum(part.shape[axis] for part in parts)
    starts = [0, *accumulate(part.shape[0] for part in parts)]

    def read(rows: slice) -> mx.array:
        if axis or rows == ALL:
            return mx.concatenate([part.read(rows) for part in parts], axis)
        return mx.concatenate(
            [
                part.read(slice(max(rows.start - start, 0), min(rows.stop - start, part.shape[0])))
                for part, start in zip(parts, starts, strict=False)
                if start < rows.stop and rows.start < start + part.shape[0]
            ]
        )

    return replace(
        first,
        shape=tuple(shape),
        read=read,
        extents=extents_of(parts),
        divisible=axis == 0 or all(part.divisible for part in parts),
    )


def stacked(parts: Sequence[LazyTensor]) -> LazyTensor:
    """Join `parts`, which are alike, along a new first axis."""

    def wrapped(part: LazyTensor) -> LazyTensor:
        return part.then(lambda array: array[None], (1, *part.shape))

    return concatenated([moved(wrapped, part) for part in parts], 0)


def rows_of(tensor: LazyTensor, start: int, stop: int) -> LazyTensor:
    """Return `tensor[start:stop]`."""

    def cut(whole: LazyTensor) -> LazyTensor:
        def read(rows: slice) -> mx.array:
            first, last, _ = rows.indices(stop - start)
            return whole.read(slice(start + first, start + last))

        return replace(whole, shape=(stop - start, *whole.shape[1:]), read=read)

    return moved(cut, tensor)


def item_of(tensor: LazyTensor, index: int) -> LazyTensor:
    """Return `tensor[index]`."""

    def unwrapped(one: LazyTensor) -> LazyTensor:
        item = one.then(lambda array: array.squeeze(0), one.shape[1:])
        return replace(item, stored_as=one.stored_as)

    return moved(unwrapped, rows_of(tensor, index, index + 1))


def transposed(tensor: LazyTensor) -> LazyTensor:
    """Swap the last two axes. A tensor with fewer is left for the caller to refuse."""
    if len(tensor.shape) < 2:
        return tensor
    *stack, rows, columns = tensor.shape
    change = tensor.rowwise if stack else tensor.then
    return change(lambda array: array.swapaxes(-1, -2), (*stack, columns, rows))


def cast(tensor: LazyTensor, dtype: mx.Dtype) -> LazyTensor:
    return tensor.rowwise(lambda array: array.astype(dtype), dtype=dtype)


def difference(first: LazyTensor, second: LazyTensor) -> LazyTensor:
    """Return `first - second` as float32."""

    def read(rows: slice) -> mx.array:
        minuend = floats(first.read(rows))
        result, out = output(minuend.shape)
        np.subtract(minuend, floats(second.read(rows)), out=out)
        return result

    divisible = first.divisible and second.divisible
    return LazyTensor(first.shape, mx.float32, read, first.file, divisible=divisible)


def extents_of(parts: Iterable[LazyTensor]) -> tuple[Extent, ...]:
    return tuple(dict.fromkeys(extent for part in parts for extent in part.extents))
