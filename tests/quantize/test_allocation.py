import itertools

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from mlxq.quantize.allocation import Choice, allocate
from mlxq.quantize.formats import WeightFormat
from mlxq.quantize.packing import BITS


def layers(sizes, costs):
    return {
        str(index): [Choice(WeightFormat(b, 64), size * b, cost * 4.0**-b) for b in BITS]
        for index, (size, cost) in enumerate(zip(sizes, costs, strict=True))
    }


@given(st.integers(0, 2**32 - 1), st.floats(2, 9))
def test_the_budget_holds_and_nothing_more_would_fit(seed, bits):
    random = np.random.default_rng(seed)
    sizes = random.integers(1, 1000, 12).tolist()
    choices, budget = layers(sizes, random.lognormal(0, 2, 12)), int(bits * sum(sizes))
    chosen = allocate(choices, budget)
    left = budget - sum(choice.size for choice in chosen.values())
    assert left >= 0
    assert not any(0 < c.size - chosen[name].size <= left for name in chosen for c in choices[name])


@given(st.integers(0, 2**32 - 1), st.integers(8, 20))
def test_equal_layers_get_the_best_of_all_plans(seed, budget):
    costs = np.random.default_rng(seed).lognormal(0, 2, 4)
    choices = {name: some[:-1] for name, some in layers([1] * 4, costs).items()}
    best = min(
        sum(choice.loss for choice in plan)
        for plan in itertools.product(*choices.values())
        if sum(choice.size for choice in plan) <= budget
    )
    assert sum(choice.loss for choice in allocate(choices, budget).values()) <= best * (1 + 1e-9)
