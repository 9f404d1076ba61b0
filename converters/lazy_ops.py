"""Comparing and joining tensors that are still on disk."""

import hashlib
from collections.abc import Sequence
from dataclasses import replace
from functools import partial

import mlx.core as mx
import numpy as np

from mlxq.converters.checkpoint import LazyTensor
from mlxq.cpu.arrays import view


def is_same(first: LazyTensor, second: LazyTensor) -> bool:
    """Whether two tensors are equal, with only one in memory at a time."""

    def digest(tensor: LazyTensor) -> bytes:
        return hashlib.sha256(np.ascontiguousarray(view(tensor.load())).data).digest()

    alike = (first.shape, first.dtype) == (second.shape, second.dtype)
    return alike and (first.size == 0 or digest(first) == digest(second))


def concatenated(parts: Sequence[LazyTensor], axis: int) -> LazyTensor:
    """`parts`, of one type and alike on the other axes, joined when loaded."""
    first, shape = parts[0], list(parts[0].shape)
    shape[axis] = sum(part.shape[axis] for part in parts)
    return replace(
        first,
        shape=tuple(shape),
        load=lambda: mx.concatenate([p.load() for p in parts], axis),
        read_ahead=partial(read_all_ahead, parts),
    )


def read_all_ahead(parts: Sequence[LazyTensor]) -> None:
    for part in parts:
        part.read_ahead()


def transposed(tensor: LazyTensor) -> LazyTensor:
    """With its last two axes swapped; one of fewer axes is left for the caller to refuse."""
    if len(tensor.shape) < 2:
        return tensor
    *stack, rows, columns = tensor.shape
    return tensor.then(lambda array: array.swapaxes(-1, -2), (*stack, columns, rows))
