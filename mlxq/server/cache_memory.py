"""How much memory the KV caches may take, and how much a text of some length needs."""

import sys
from bisect import bisect_right
from dataclasses import dataclass

from mlxq.device import working_set
from mlxq.files.mlx_folder import weight_files
from mlxq.runtime.batch import leaves
from mlxq.runtime.model import LoadedModel

_GROWTH = 256  # positions that a cache allocates at a time
_SHARE_OF_FREE = 0.85  # the rest is for a step's activations
_LEAST_SHARE = 1 / 16  # of the working set, for a model that already fills it


@dataclass(frozen=True)
class CacheMemory:
    room: float  # bytes
    fixed: int  # bytes of recurrent state
    growing: tuple[tuple[float, int], ...]  # each layer's bytes a position, and its most positions

    @property
    def position_bytes(self) -> float:
        return sum(size for size, _ in self.growing)

    def needed(self, tokens: int) -> float:
        """Return the bytes of a text's cache, with the checkpoint of what cannot be cut back."""
        held = tokens + _GROWTH
        return 2 * self.fixed + sum(size * min(held, 2 * most) for size, most in self.growing)

    def most_tokens(self, wanted: int) -> int:
        """Return `wanted`, or as many tokens as fit if that is fewer."""
        return bisect_right(range(1, wanted + 1), self.room, key=self.needed)


def measure_cache_memory(model: LoadedModel) -> CacheMemory:
    """Run one token, and see what each layer has allocated."""
    weights, fixed, growing = 0, 0, []
    for each in filter(None, (model, model.draft)):
        weights += sum(file.stat().st_size for file in weight_files(each.path))
        context = each.new_context()
        context.prefill([0])
        for cache in leaves(context.layers):
            most = getattr(cache, "max_size", None) or sys.maxsize
            if cache.is_trimmable():
                growing.append((cache.nbytes / min(_GROWTH, most), most))
            else:
                fixed += cache.nbytes
    room = max((working_set() - weights) * _SHARE_OF_FREE, working_set() * _LEAST_SHARE)
    return CacheMemory(room, fixed, tuple(growing))
