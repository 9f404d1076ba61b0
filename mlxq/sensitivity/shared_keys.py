"""Keys and values that later blocks read too, as in Gemma 4. No gradient comes back that way."""

from collections.abc import Mapping

from mlxq.network.blocks import Parts
from mlxq.sensitivity.costs import Costs

_KEYS_AND_VALUES = (".k_proj", ".v_proj")


def blocks_sharing_keys(parts: Parts) -> dict[str, int]:
    """Return the layers that make shared keys and values, with the most blocks that read them."""
    blocks = list(dict.fromkeys(parts.block_of.values()))
    reach = {
        block: blocks.index(user) - blocks.index(block) + 1
        for (block, place), user in parts.last_used_by.items()
        if place and block in blocks and user in blocks  # the first result is the stream
    }
    return {
        name: reach[block]
        for name, block in parts.block_of.items()
        if block in reach and name.endswith(_KEYS_AND_VALUES)
    }


def with_shared_keys(costs: Costs, sharing: Mapping[str, int]) -> Costs:
    """Count such a layer's cost once for each of those blocks, which errs toward more bits."""
    return {
        name: {each: cost * sharing.get(name, 1) for each, cost in some.items()}
        for name, some in costs.items()
    }
