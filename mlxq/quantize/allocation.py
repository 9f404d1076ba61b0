"""Spending a number of bytes on layers, for the least loss in all."""

import heapq
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from mlxq.quantize.formats import WeightFormat


@dataclass(frozen=True)
class Choice:
    weight_format: WeightFormat | None  # None is float
    size: int
    loss: float


def allocate(choices: Mapping[str, Sequence[Choice]], budget: int) -> dict[str, Choice]:
    """One choice for each layer, within `budget` bytes, which must hold the smallest of each.

    Every layer starts smallest. The step that saves most loss for each byte is taken first,
    among those that still fit.
    """
    chosen = {name: min(some, key=lambda c: (c.size, c.loss)) for name, some in choices.items()}
    left = budget - sum(choice.size for choice in chosen.values())
    steps: list[tuple[float, str, int]] = []

    def offer(name: str) -> None:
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
