"""The whole-step decoder's keys and values, in float16 tiles."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from mlxq.cpu.tiles import TILE, Arena

_LEAST_GROWTH = 256  # positions


class WholeStepCache:
    """The cache of every block, with the part of mlx-lm's cache interface that generation uses."""

    state = ()  # there is nothing for MLX to evaluate

    def __init__(self, blocks: int, heads: int, width: int) -> None:
        self.offset = 0
        # [heads, positions / TILE, width, TILE] and [heads, width / TILE, positions, TILE]
        self.keys = [np.empty((heads, 0, width, TILE), np.float16)] * blocks
        self.values = [np.empty((heads, -(-width // TILE), 0, TILE), np.float16)] * blocks

    def reserve(self, count: int) -> None:
        """Make room for `count` more positions."""
        capacity = self.values[-1].shape[2]  # the last to grow, should growing be interrupted
        if self.offset + count <= capacity:
            return
        tiles = -(-(self.offset + count + max(_LEAST_GROWTH, capacity // 4)) // TILE)
        arena = Arena()
        for block in range(len(self.keys)):
            self.keys[block] = _resized(self.keys[block], 1, tiles, arena)
            self.values[block] = _resized(self.values[block], 2, tiles * TILE, arena)

    def is_trimmable(self) -> bool:
        return True

    def trim(self, count: int) -> int:
        count = min(count, self.offset)
        self.offset -= count
        return count

    @property
    def nbytes(self) -> int:
        return sum(array.nbytes for array in (*self.keys, *self.values))


def _resized(old: NDArray[Any], axis: int, length: int, arena: Arena) -> NDArray[Any]:
    shape = (*old.shape[:axis], length, *old.shape[axis + 1 :])
    new = arena.take(int(np.prod(shape)) * old.itemsize).view(old.dtype).reshape(shape)
    kept = min(length, old.shape[axis])
    new.swapaxes(0, axis)[:kept] = old.swapaxes(0, axis)[:kept]
    new.swapaxes(0, axis)[kept:] = 0
    return new
