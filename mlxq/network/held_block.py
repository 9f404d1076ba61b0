"""A block's weights kept in memory during its turn, in which several batches pass through it."""

from collections import Counter
from dataclasses import replace
from functools import partial

import mlx.core as mx

from mlxq.network.blocks import Parts
from mlxq.network.layers import Weights
from mlxq.network.streaming import StreamedNetwork
from mlxq.tensors.checkpoint import LazyTensor

HELD_BYTES = 2**29  # a larger block is read again for each batch, mostly from the system's cache


def one_block_held(streamed: StreamedNetwork, parts: Parts) -> Weights:
    """Return the network's weights. What is read of a block stays until another block is read."""
    sizes = Counter[str]()
    for name, block in parts.block_of.items():
        sizes[block] += streamed.weight(name).nbytes
    held: dict[str, dict[tuple[str, int | None, int | None], mx.array]] = {}

    def read(name: str, rows: slice) -> mx.array:
        block, key = parts.block_of.get(name, name), (name, rows.start, rows.stop)
        if block not in held:
            held.clear()
        if name == block or sizes[block] > HELD_BYTES:  # tables and the head are in no block
            return streamed.weight(name).read(rows)
        if key not in (chunks := held.setdefault(block, {})):
            chunks[key] = streamed.weight(name).read(rows)
        return chunks[key]

    def weight(name: str) -> LazyTensor:
        return replace(streamed.weight(name), read=partial(read, name))

    return weight
