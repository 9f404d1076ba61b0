"""A block's weights kept in memory during its turn, in which several batches pass through it."""

from collections import Counter
from dataclasses import replace
from functools import partial

import mlx.core as mx

from mlxq.network.blocks import parts_of
from mlxq.network.layers import Weights
from mlxq.network.streaming import StreamedNetwork
from mlxq.tensors.checkpoint import LazyTensor

HELD_BYTES = 2**29  # a larger block is read again for each batch, mostly from the system's cache


def held_blocks(streamed: StreamedNetwork) -> dict[str, int]:
    """Return the blocks that stay in memory, with their bytes. Tables and the head are in none."""
    sizes = Counter[str]()
    for name, block in parts_of(streamed).block_of.items():
        sizes[block] += streamed.weight(name).nbytes
    return {n: size for n, size in sizes.items() if size <= HELD_BYTES and n not in streamed.layers}


def one_block_held(streamed: StreamedNetwork) -> Weights:
    """Return the network's weights. What is read of a block stays until another block is read."""
    parts, fitting = parts_of(streamed), held_blocks(streamed)
    held: dict[str, dict[tuple[str, int | None, int | None], mx.array]] = {}

    def read(name: str, rows: slice) -> mx.array:
        block, key = parts.block_of.get(name, name), (name, rows.start, rows.stop)
        if block not in held:
            held.clear()
        if block not in fitting:
            return streamed.weight(name).read(rows)
        if key not in (chunks := held.setdefault(block, {})):
            chunks[key] = streamed.weight(name).read(rows)
        return chunks[key]

    def weight(name: str) -> LazyTensor:
        return replace(streamed.weight(name), read=partial(read, name))

    return weight
