"""Spending a number of bytes on layers, for the least loss in all."""

import heapq
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TypeVar

from mlxq.quantize.formats import WeightFormat

Name = TypeVar("Name", str, tuple[str, ...])

_LOSS_PER_BIT = 4.2  # one bit fewer multiplies a layer's KL by about this
_LOSS_BY_GROUP = {16: 0.65, 32: 0.8, 64: 1.0, 128: 1.17}
_LARGER_TRIED = 3


@dataclass(frozen=True)
class Choice:
    weight_format: WeightFormat | None  # None is float
    size: int
    loss: float


def typical_loss(weight_format: WeightFormat) -> float:
    """Return a usual layer's loss in this format, beside its loss at 4 bits in groups of 64."""
    return _LOSS_BY_GROUP[weight_format.group_size] * _LOSS_PER_BIT ** (4 - weight_format.bits)


def allocate(choices: Mapping[Name, Sequence[Choice]], budget: int) -> dict[Name, Choice]:
    """Return one choice for each layer, within `budget` bytes, which hold the smallest of each.

    A step of the largest layer, often the head, may no longer fit when its turn comes, and yet be
    worth more than the small steps that took its room. So its next sizes are tried too.
    """
    found = [_greedy(choices, budget)]
    for name in sorted(choices, key=lambda name: choices[name][0].size)[-1:]:
        others = sum(min(c.size for c in some) for key, some in choices.items() if key != name)
        larger = [c for c in choices[name] if found[0][name].size < c.size <= budget - others]
        for choice in sorted(larger, key=lambda c: (c.size, c.loss))[:_LARGER_TRIED]:
            found.append(_greedy({**choices, name: [choice]}, budget))
    return min(found, key=lambda chosen: sum(choice.loss for choice in chosen.values()))


def _greedy(choices: Mapping[Name, Sequence[Choice]], budget: int) -> dict[Name, Choice]:
    """Start every layer smallest, and take first the step that saves most loss for each byte."""
    chosen = {name: min(some, key=lambda c: (c.size, c.loss)) for name, some in choices.items()}
    left = budget - sum(choice.size for choice in chosen.values())
    steps: list[tuple[float, Name, int]] = []

    def offer(name: Name) -> None:
        now = chosen[name]
        if possible := [
            ((choice.loss - now.loss) / (choice.size - now.size), name, index)
            for index, choice in enumerate(choices[name])
            if 0 < choice.size - now.size <= left and choice.loss < now.loss
        ]:
            heapq.heappush(steps, min(possible))

    for name in choices:
        offer(name)
    while steps:
        _, name, index = heapq.heappop(steps)
        if (cost := choices[name][index].size - chosen[name].size) <= left:
            chosen[name], left = choices[name][index], left - cost
        offer(name)
    return chosen
