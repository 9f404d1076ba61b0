"""PEFT's `target_parameters`: one LoRA for each matrix of a stack of experts.

A is [experts x rank, inputs] and B is [outputs, rank x experts]. Where a layer's two stacks are
both trained, the update of gate_up_proj, which comes first, is named inside `base_layer`.
"""

import re
from collections.abc import Callable, Mapping

import mlx.core as mx

from mlxq.converters.adapters.low_rank import updated
from mlxq.converters.checkpoint import LazyTensor
from mlxq.converters.lazy_ops import item_of, rows_of, transposed
from mlxq.errors import MlxqError

Tensors = dict[str, LazyTensor]

PART = re.compile(r"(.*\.experts)(\.base_layer)?\.lora_([AB])(?:\.default)?\.weight")
_STACKS = ("gate_up_proj", "down_proj")
_HALVES = {
    "gate_up_proj": [("gate_proj", "w1"), ("up_proj", "w3")],
    "down_proj": [("down_proj", "w2")],
}


def expert_updates(adapter: Tensors, targets: list[str]) -> dict[tuple[str, str], Tensors]:
    """Return A and B, by the name of the experts' module and of the stack that they update."""
    found: dict[tuple[str, str], Tensors] = {}
    parts = [match for match in map(PART.fullmatch, adapter) if match]
    nested = {match[1] for match in parts if match[2]}
    for match in parts:
        if match[1] in nested:
            stacks = [_STACKS[not match[2]]]
        else:
            stacks = [
                s for s in _STACKS if any(f".{match[1]}.{s}".endswith(f".{t}") for t in targets)
            ]
        if len(stacks) != 1:
            raise MlxqError(
                f"{adapter[match[0]].file} holds {match[0]}, and the target_parameters of its "
                "config do not say which matrix that updates."
            )
        found.setdefault((match[1], stacks[0]), {})[match[3]] = adapter[match[0]]
    return found


def merge_into_experts(
    module: str,
    stack: str,
    parts: Tensors,
    rank: int,
    scale: float,
    tensors: Mapping[str, LazyTensor],
    find: Callable[[str], str | None],
    inputs_first: bool,
) -> Tensors:
    """Return the updated tensors. `find` gives the checkpoint's name for one of transformers'."""
    layer, file = f"{module}.{stack}", next(iter(parts.values())).file
    misfit = MlxqError(
        f"{file}: the update of {layer} does not fit this model's experts. "
        "Was the adapter trained on it?"
    )
    a, b = parts.get("A"), parts.get("B")
    if not (a and b and len(a.shape) == len(b.shape) == 2 and a.size and b.size):
        raise misfit
    count = a.shape[0] // rank
    if not a.shape[0] == b.shape[1] == count * rank:
        raise misfit
    right = a.then(lambda x: x.reshape(count, rank, -1), (count, rank, a.shape[1]))

    def by_expert(some: LazyTensor) -> LazyTensor:
        shape = (count, some.shape[0], rank)
        return some.then(lambda x: mx.moveaxis(x.reshape(-1, rank, count), 2, 0), shape)

    left = by_expert(b)
    if name := find(layer):  # as transformers holds it
        if inputs_first:
            return {name: transposed(updated(layer, transposed(tensors[name]), left, right, scale))}
        return {name: updated(layer, tensors[name], left, right, scale)}
    if name := find(f"{layer}.weight"):
        return {name: updated(layer, tensors[name], left, right, scale)}
    merged, rows = {}, b.shape[0] // len(_HALVES[stack])
    for half, spellings in enumerate(_HALVES[stack]):
        cut = by_expert(rows_of(b, half * rows, (half + 1) * rows))
        if name := find(f"{module.removesuffix('experts')}switch_mlp.{spellings[0]}.weight"):
            merged[name] = updated(layer, tensors[name], cut, right, scale)
            continue
        for expert in range(count):
            names = (find(f"{module}.{expert}.{spelling}.weight") for spelling in spellings)
            if (name := next(filter(None, names), None)) is None:
                raise misfit
            own = item_of(cut, expert), item_of(right, expert)
            merged[name] = updated(layer, tensors[name], *own, scale)
        if any(find(f"{module}.{count}.{spelling}.weight") for spelling in spellings):
            raise misfit
    return merged
