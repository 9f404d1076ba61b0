"""One rank's share of a network: a run of its blocks, with stand-ins for all the others.

Every rank calls the model's own forward. The hidden state goes round the ring of ranks, from rank
0, which also has the embedding and the head, and back to it.
"""

import itertools
from collections.abc import Sequence
from typing import Any

import mlx.core as mx
import mlx.nn as nn
from mlx_lm.models.cache import KVCache, make_prompt_cache

from mlxq.errors import MlxqError
from mlxq.ranks import Ranks


def shares(blocks: int, memories: Sequence[int]) -> list[range]:
    """Each rank's blocks: at least one, and the rest in proportion to its memory."""
    spare, total = blocks - len(memories), sum(memories)
    sums = enumerate(itertools.accumulate(memories, initial=0))
    edges = [rank + round(spare * before / total) for rank, before in sums]
    return [range(*pair) for pair in itertools.pairwise(edges)]


def keep_share(network: nn.Module, name: str, ranks: Ranks, memories: Sequence[int]) -> range:
    """Replace the blocks of other ranks, so that their weights are never read."""
    stack = _stack_of_blocks(network)
    if stack is None or not _is_a_chain(network, stack):
        raise MlxqError(
            f"{name} cannot be split between ranks: its blocks pass each other more than one "
            "hidden state. Run it on one machine."
        )
    if len(stack) < ranks.size:
        raise MlxqError(f"{name} has {len(stack)} blocks, too few for {ranks.size} ranks.")
    own = shares(len(stack), memories)[ranks.rank]
    receiver = own[0] - 1 if ranks.rank else len(stack) - 1
    for index, block in enumerate(stack):
        if index == own[-1]:
            stack[index] = _Sender(block, ranks)
        elif index not in own:
            stack[index] = _StandIn(block, ranks if index == receiver else None)
    return own


class _Disguise(nn.Module):
    """Answers for a block's attributes, which models read to choose masks and caches."""

    def __init__(self, block: nn.Module) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.__dict__["original"] = block  # not a child, so its weights are not this module's

    def __getattr__(self, name: str) -> Any:
        return self[name] if name in self else getattr(self.__dict__["original"], name)


class _Sender(_Disguise):
    def __init__(self, block: nn.Module, ranks: Ranks) -> None:
        super().__init__(block)
        self["block"] = block
        self.__dict__["ranks"] = ranks

    def __call__(self, *arguments: Any, **keywords: Any) -> mx.array:
        hidden: mx.array = self["block"](*arguments, **keywords)
        self.ranks.pass_on(hidden)
        return hidden


class _StandIn(_Disguise):
    def __init__(self, block: nn.Module, receives_from: Ranks | None) -> None:
        super().__init__(block)
        self.__dict__["ranks"] = receives_from

    def __call__(self, hidden: mx.array, *arguments: Any, **keywords: Any) -> mx.array:
        for value in (*arguments, *keywords.values()):
            _advance(value, hidden.shape[1])
        return hidden if self.ranks is None else self.ranks.take_over(hidden.shape)


def _advance(cache: Any, count: int) -> None:
    """Advance a stand-in's cache, as models take masks and positions from one block's cache."""
    for part in getattr(cache, "caches", [cache]):
        if type(part) is KVCache:
            part.offset += count
        elif hasattr(part, "update_and_fetch"):
            nothing = mx.zeros((1, 1, count, 1))
            mx.async_eval(part.update_and_fetch(nothing, nothing))


class _Witness(_Disguise):
    def __init__(self, block: nn.Module, calls: list[tuple[Any, ...]]) -> None:
        super().__init__(block)
        self.__dict__["calls"] = calls

    def __call__(self, *arguments: Any, **keywords: Any) -> Any:
        output = self.original(*arguments, **keywords)
        self.calls.append((self.original, output, *arguments, *keywords.values()))
        return output


def _stack_of_blocks(network: nn.Module) -> list[Any] | None:
    """Return the list that holds the blocks. `network.layers` may be only a copy of it."""
    blocks = [id(block) for block in network.layers]
    lists = (v for module in network.modules() for v in module.values() if isinstance(v, list))
    return next((found for found in lists if [id(item) for item in found] == blocks), None)


def _is_a_chain(network: nn.Module, stack: list[Any]) -> bool:
    """Whether each block gets only the last one's output and a cache of its own.

    The trial pass is never evaluated, so it reads no weights.
    """
    blocks, cache = list(stack), make_prompt_cache(network)
    calls: list[tuple[Any, ...]] = []
    stack[:] = [_Witness(block, calls) for block in blocks]
    try:
        network(mx.zeros((1, 2), mx.uint32), cache=cache)
    finally:
        stack[:] = blocks
    if not len(calls) == len(cache) == len(blocks):
        return False
    previous = None
    for block, own_cache, (called, output, hidden, *rest) in zip(blocks, cache, calls, strict=True):
        follows = called is block and (previous is None or hidden is previous)
        keeps_shape = isinstance(output, mx.array) and output.shape == hidden.shape
        shares_state = any(isinstance(value, dict | list) for value in rest)
        if not (follows and keeps_shape and any(v is own_cache for v in rest)) or shares_state:
            return False
        previous = output
    return True
