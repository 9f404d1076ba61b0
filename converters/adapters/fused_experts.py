"""PEFT's `target_parameters`: one LoRA for each matrix of a stack of experts.

A is [experts x rank, inputs] and B is [outputs, rank x experts], or the other way round. Where both
of a layer's stacks are trained, that of gate_up_proj, which comes first, is inside `base_layer`.
"""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass

import mlx.core as mx

from mlxq.converters.adapters.low_rank import updated
from mlxq.errors import MlxqError
from mlxq.tensors.checkpoint import LazyTensor
from mlxq.tensors.ops import item_of, transposed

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


def is_flipped(model_type: str, peft_version: str) -> bool:
    """Return whether B @ A is [inputs, outputs]. PEFT 0.19 changed its mind on most models."""
    is_new = [*map(int, re.findall(r"\d{1,9}", peft_version)[:2])] >= [0, 19]
    if model_type.startswith(("gpt_oss", "qwen3_vl_moe")):
        return False
    return is_new == model_type.startswith("llama4")


def factors(layer: str, parts: Tensors, rank: int) -> tuple[LazyTensor, LazyTensor]:
    """Return B and A, each with the experts along its first axis."""
    a, b = parts.get("A"), parts.get("B")
    if not (a and b and len(a.shape) == len(b.shape) == 2 and a.size and b.size):
        raise _misfit(layer, next(iter(parts.values())))
    count = a.shape[0] // rank
    if not a.shape[0] == b.shape[1] == count * rank:
        raise _misfit(layer, a)
    left = b.then(
        lambda x: mx.moveaxis(x.reshape(-1, rank, count), 2, 0), (count, b.shape[0], rank)
    )
    return left, a.then(lambda x: x.reshape(count, rank, -1), (count, rank, a.shape[1]))


@dataclass(frozen=True)
class Experts:
    """A checkpoint's experts, whether it has them fused, stacked or one by one."""

    tensors: Mapping[str, LazyTensor]
    find: Callable[[str], str | None]  # the checkpoint's name for one of transformers'
    model_type: str

    def merged(
        self, module: str, stack: str, left: LazyTensor, right: LazyTensor, scale: float
    ) -> Tensors:
        """Return the updated tensors, given that left @ right is [outputs, inputs]."""
        layer, tensors = f"{module}.{stack}", self.tensors
        if name := self.find(layer) or self.find(f"{layer}.weight"):
            if self.model_type.startswith(("llama4", "qwen3_vl_moe")):  # stored inputs first
                left, right = transposed(right), transposed(left)
            return {name: updated(layer, tensors[name], left, right, scale)}
        merged = {}
        for spellings, cut in zip(_HALVES[stack], _split(left, len(_HALVES[stack])), strict=True):
            stacked = f"{module.removesuffix('experts')}switch_mlp.{spellings[0]}.weight"
            if name := self.find(stacked):
                merged[name] = updated(layer, tensors[name], cut, right, scale)
                continue
            *names, further = (self._expert(module, n, spellings) for n in range(cut.shape[0] + 1))
            if further or None in names:
                raise _misfit(layer, left)
            for expert, own in enumerate(filter(None, names)):
                update = item_of(cut, expert), item_of(right, expert)
                merged[own] = updated(layer, tensors[own], *update, scale)
        return merged

    def _expert(self, module: str, number: int, spellings: tuple[str, str]) -> str | None:
        names = (self.find(f"{module}.{number}.{spelling}.weight") for spelling in spellings)
        return next(filter(None, names), None)


def _split(left: LazyTensor, count: int) -> list[LazyTensor]:
    experts, rows, rank = left.shape
    size = rows // count

    def part(start: int) -> LazyTensor:
        return left.then(lambda array: array[:, start : start + size], (experts, size, rank))

    return [part(n * size) for n in range(count)]


def _misfit(layer: str, part: LazyTensor) -> MlxqError:
    return MlxqError(
        f"{part.file}: the update of {layer} does not fit this model's experts. "
        "Was the adapter trained on it?"
    )
