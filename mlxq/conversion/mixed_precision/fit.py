"""--fit: the bytes that weights may take in a Mac's memory, beside the KV cache of a context."""

from bisect import bisect_right
from collections.abc import Callable
from dataclasses import dataclass, replace

import mlx.core as mx

from mlxq import device
from mlxq.conversion.dtype import wanted_storage
from mlxq.conversion.plan import Plan
from mlxq.conversion.recipe import AUTO, Recipe
from mlxq.errors import MlxqError
from mlxq.formatting.sizes import format_size, parse_memory
from mlxq.network.cache_size import CacheBytes, cache_growth
from mlxq.network.run_memory import context_for, gpu_share, room_in, smallest_mac
from mlxq.network.streaming import StreamedNetwork
from mlxq.tensors.checkpoint import Packing

Kept = dict[str, Packing]

_WIDEST = 8
_BESIDE_KEPT = (8, 6, 5, 4)  # bits for the layers that a quantized source left float
_CONTEXT_STEP = 1024


@dataclass(frozen=True)
class Fit:
    memory: str  # in words
    room: int  # for the weights and the cache
    context: int
    cache: CacheBytes

    @classmethod
    def of(cls, recipe: Recipe, streamed: StreamedNetwork) -> "Fit | None":
        if (memory := recipe.fit) is None:
            return None
        dtype = getattr(mx, wanted_storage(streamed, recipe.dtype))
        if (cache := cache_growth(streamed, dtype)) is None:
            raise MlxqError(
                "--fit cannot tell the size of this model's KV cache. Give the size of its "
                "weights with --max-size."
            )
        is_here, context = memory.lower() == AUTO, context_for(streamed.network, recipe.context)
        share = device.working_set() if is_here else gpu_share(parse_memory(memory))
        return cls("this machine" if is_here else memory, room_in(share), context, cache)

    @property
    def weight_bytes(self) -> int:
        return self.room - self.cache(self.context)

    def settled(
        self, recipe: Recipe, kept: Kept, plan_of: Callable[[Recipe, Kept], Plan]
    ) -> tuple[Recipe, Kept]:
        """Return what is best and fits: the source's own formats, else 8 bits, else a budget."""
        for bits in _BESIDE_KEPT if kept else (_WIDEST,):
            whole = replace(without_fit(recipe), bits=bits)
            if plan_of(whole, kept).size <= self.weight_bytes:
                return whole, kept
        return recipe, {}

    def refusal(self, smallest: Plan) -> MlxqError:
        """Return the error for a model that is too large at 2 bits, with what would fit."""
        size, cache = smallest.size, self.cache(self.context)
        contexts = range(_CONTEXT_STEP, self.context, _CONTEXT_STEP)
        remedies = []
        if count := bisect_right(contexts, self.room - size, key=self.cache):
            remedies.append(f"--context {contexts[count - 1] // _CONTEXT_STEP}k")
        if smallest.vision_model and size - smallest.vision_bytes <= self.weight_bytes:
            remedies.append("--text-only")
        if mac := smallest_mac(size + cache):
            remedies.append(f"--fit {mac}GB")
        advice = f"It fits with {' or '.join(remedies)}." if remedies else "No Mac holds it."
        return MlxqError(
            f"This model does not fit {self.memory}, which has {format_size(self.room)} for "
            f"weights and KV cache. At 2 bits it takes {format_size(size)}, and {self.context:,} "
            f"tokens of context take {format_size(cache)}. {advice}"
        )


def without_fit(recipe: Recipe) -> Recipe:
    """Return the recipe as the flags that go with --fit would make it alone."""
    return replace(recipe, fit=None, bits=None, group_size=None) if recipe.fit else recipe
