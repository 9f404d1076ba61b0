"""What the whole step keeps of one text, with the part of mlx-lm's cache interface that we use."""

import copy
import math
import weakref
from collections.abc import Container, Mapping
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from mlxq.cpu.instructions import HeadShape
from mlxq.cpu.tiles import TILE, Arena

_LEAST_GROWTH = 256  # positions
_PAST_THE_WINDOW = 1024  # positions that a short text keeps, so that it can be cut back anywhere


class Layer(NamedTuple):
    """One layer's tiles. A tuple, because C reads it by position."""

    keys: NDArray[Any]  # [heads, positions / TILE, key width, TILE]
    values: NDArray[Any]  # [heads, value width / TILE, positions, TILE]
    start: int  # the first position held, a multiple of TILE


class WholeStepCache:
    state = ()  # there is nothing for MLX to evaluate
    offset = 0


class AttentionCache(WholeStepCache):
    """The keys and values of the layers that have one `window`, which is 0 for none.

    A copy shares its arrays, until one of the two would write where the other has tokens.
    """

    def __init__(self, shapes: Mapping[int, HeadShape], window: int, wide: Container[int]) -> None:
        """The layers in `wide` are kept in float32, and the others in float16."""
        self._window, self._start, self._capacity = window, 0, 0
        self.max_size = window + _PAST_THE_WINDOW if window else None
        self._sharers = weakref.WeakSet([self])
        self.layers: dict[int, Layer] = {}
        for index, (heads, key_width, value_width) in shapes.items():
            dtype = np.float32 if index in wide else np.float16
            keys = np.empty((heads, 0, key_width, TILE), dtype)
            values = np.empty((heads, -(-value_width // TILE), 0, TILE), dtype)
            self.layers[index] = Layer(keys, values, 0)

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        twin = copy.copy(self)
        twin.layers = dict(self.layers)
        self._sharers.add(twin)
        return twin

    def extend(self, count: int) -> None:
        """Take `count` more positions, which the caller then writes."""
        is_full = self.offset + count > self._start + self._capacity
        if is_full or any(other.offset > self.offset for other in self._sharers):
            self._move(count)
        self.offset += count

    def _move(self, count: int) -> None:
        start = self._start
        if self.max_size and self.offset >= self.max_size:
            start = max(start, (self.offset - self._window + 1) // TILE * TILE)
        held = self.offset - start
        tiles = -(-(held + count + max(_LEAST_GROWTH, held // 4)) // TILE)
        arena = Arena()
        self._capacity = 0  # should this be interrupted, the next step moves the rest
        for index, (keys, values, old_start) in self.layers.items():
            first, end = start - old_start, self.offset - old_start
            self.layers[index] = Layer(
                _padded(keys[:, first // TILE : -(-end // TILE)], 1, tiles, arena),
                _padded(values[:, :, first:end], 2, tiles * TILE, arena),
                start,
            )
        self._sharers.discard(self)
        self._start, self._capacity, self._sharers = start, tiles * TILE, weakref.WeakSet([self])

    def is_trimmable(self) -> bool:
        return self._start == 0

    def trim(self, count: int) -> int:
        count = min(count, self.offset)
        self.offset -= count
        return count

    @property
    def nbytes(self) -> int:
        return sum(layer.keys.nbytes + layer.values.nbytes for layer in self.layers.values())


class RecurrentCache(WholeStepCache):
    """The state of every convolution and delta rule, in float32."""

    def __init__(self, width: int) -> None:
        self.values = np.zeros(width, np.float32)

    def extend(self, count: int) -> None:
        self.offset += count

    def is_trimmable(self) -> bool:
        return False

    @property
    def nbytes(self) -> int:
        return self.values.nbytes


def _padded(old: NDArray[Any], axis: int, length: int, arena: Arena) -> NDArray[Any]:
    shape = (*old.shape[:axis], length, *old.shape[axis + 1 :])
    new = arena.take(math.prod(shape) * old.itemsize).view(old.dtype).reshape(shape)
    new.swapaxes(0, axis)[: old.shape[axis]] = old.swapaxes(0, axis)
    new.swapaxes(0, axis)[old.shape[axis] :] = 0
    return new
