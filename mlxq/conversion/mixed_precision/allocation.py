"""Mixed precision: each layer's bits and group, by what it costs the model's output."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np

from mlxq.conversion.mixed_precision.budget import Budget
from mlxq.conversion.plan import Plan
from mlxq.models.layer_names import in_any_block
from mlxq.network.streaming import StreamedNetwork
from mlxq.quantize.allocation import Choice, allocate, typical_loss
from mlxq.quantize.formats import WeightFormat
from mlxq.sensitivity.costs import Costs

MOST_READ = 1.15  # the bytes that a token reads, beside a uniform model's of the same size
_TRIAL_BITS, _TRIAL_GROUP = 4, 64
_OWN_SAY = 0.25  # in how a layer's formats compare
_NEIGHBOURS = 2  # blocks on each side, toward which a low level is drawn
_CAUTION = 1.1  # for each bit fewer: a large error costs more than its square says
# Beside the other layers, a table that is only looked up loses more than its estimate says.
_LOOKUP_CAUTION = 1.5
_GROUP_SPREAD = 1.5  # how far a group size's effect may be from the typical one
_LEAST_GAIN = 0.08  # of the KL: less is within the estimate's noise
_HIGHEST_PRICE, _PRICE_RANGE, _BISECTIONS = 16, 1e-12, 14
# Runtimes fuse these pairs into one product, so each pair needs one format.
_FUSED = {"up_proj": "gate_proj", "w3": "w1", "v_proj": "k_proj", "wv": "wk"}

_Unit = tuple[str, ...]  # layers that share a format


def trial_formats(formats: Sequence[WeightFormat]) -> list[WeightFormat]:
    """Return those that are really tried: each width in one group, and each group at one width."""
    usual = _usual_trial(formats)
    return [f for f in formats if f.bits == usual.bits or f.group_size == usual.group_size]


def read_ratio(mixed: Plan, uniform: Plan, streamed: StreamedNetwork) -> float:
    """Return the bytes that decoding one token reads, beside those of `uniform` at the same size.

    It reads all of a mixture's shared layers, and few of its experts.
    """

    def read(plan: Plan) -> float:
        shares = streamed.read_shares.items()
        stored = 1 if plan.nominal else sum(map(plan.layer_bytes, streamed.layers))
        return sum(share * plan.layer_bytes(name) for name, share in shares) / stored

    return read(mixed) / read(uniform)


def with_mixed_precision(
    plan: Plan, budget: Budget, costs: Costs, tower_costs: Costs, streamed: StreamedNetwork
) -> Plan:
    """Return `plan` with the formats that lose least within the budget, and stay fast."""
    sizes = {name: some for name, some in budget.sizes.items() if name not in tower_costs}
    if plan.nominal:  # a layer that nothing was measured of keeps the bits that were asked for
        sizes = {name: some for name, some in sizes.items() if name in costs}
    losses = _losses(sizes, costs, streamed.order)
    for name in filter(streamed.is_table, sizes):
        losses[name] = {each: _LOOKUP_CAUTION * loss for each, loss in losses[name].items()}
    choices = {unit: _choices(unit, sizes, losses) for unit in _units(sizes)}
    for name, some in tower_costs.items():
        stays_float = Choice(None, plan.weights[f"{name}.weight"].size * plan.dtype.size, 0.0)
        choices[name,] = [*_choices((name,), budget.sizes, {name: some}), stays_float]
    if not choices:
        return plan
    mixed = _fitted(plan, budget, choices, streamed)

    def loss(chosen: Plan) -> float:
        return sum(losses[n][each] for n, each in chosen.formats.items() if each and n in sizes)

    return plan if plan.nominal and loss(mixed) > (1 - _LEAST_GAIN) * loss(plan) else mixed


def cost_at(costs: Mapping[WeightFormat, float], wanted: WeightFormat) -> float:
    """Return a layer's cost in a format. One that was not tried has its width's and its group's."""
    if wanted in costs:
        return costs[wanted]
    usual = _usual_trial(list(costs))
    regrouped = replace(usual, group_size=wanted.group_size)
    by_group, typical = (
        costs[regrouped] / (costs[usual] or 1),
        typical_loss(regrouped) / typical_loss(usual),
    )
    # A quantized source costs nothing on its own grid, which says nothing of other widths.
    by_group = min(max(by_group, typical / _GROUP_SPREAD), typical * _GROUP_SPREAD)
    return costs[replace(usual, bits=wanted.bits)] * by_group


def _usual_trial(formats: Sequence[WeightFormat]) -> WeightFormat:
    groups = (each.group_size for each in formats if each.group_size <= _TRIAL_GROUP)
    return WeightFormat(_TRIAL_BITS, max(groups))


def _losses(
    sizes: Mapping[str, Mapping[WeightFormat, int]], costs: Costs, order: Sequence[str]
) -> dict[str, dict[WeightFormat, float]]:
    """Return the costs to allocate by. A layer without any is taken for a typical one."""
    alike = defaultdict[tuple[str, frozenset[WeightFormat]], list[str]](list)
    for name in (name for name in order if name in costs and name in sizes):
        alike[in_any_block(name), frozenset(costs[name])].append(name)
    steady: dict[str, Mapping[WeightFormat, float]] = {}
    for names in alike.values():
        steady |= zip(names, _steadied([costs[name] for name in names]), strict=True)
    typical = np.median([some[_usual_trial(list(some))] for some in steady.values()] or 1)
    return {
        name: {
            each: cost_at(steady[name], each) if name in steady else typical * typical_loss(each)
            for each in some
        }
        for name, some in sizes.items()
    }


def _steadied(costs: Sequence[Mapping[WeightFormat, float]]) -> list[dict[WeightFormat, float]]:
    """Return the costs of one kind of layer, block by block, with less of their noise.

    Each comes from a few rows, and one that came out low by chance would be the one chosen. So a
    layer's level is taken over all its formats, and a format's mostly over all the blocks.
    """
    formats = list(costs[0])
    logs = np.log(np.maximum([[some[each] for each in formats] for some in costs], 1e-30))
    levels = logs.mean(axis=1)
    shapes = logs - levels[:, None]
    shapes = _OWN_SAY * shapes + (1 - _OWN_SAY) * shapes.mean(axis=0)
    around = [
        np.median(levels[max(0, n - _NEIGHBOURS) : n + _NEIGHBOURS + 1]) for n in range(len(levels))
    ]
    levels = np.maximum(levels, (levels + around) / 2)  # one that stands out is taken at its word
    caution = _CAUTION ** np.array([_TRIAL_BITS - each.bits for each in formats])
    found = np.exp(levels[:, None] + shapes) * caution
    return [dict(zip(formats, row, strict=True)) for row in found.tolist()]


def _units(sizes: Mapping[str, Mapping[WeightFormat, int]]) -> list[_Unit]:
    units: dict[str, _Unit] = {}
    for name in sizes:
        owner, dot, last = name.rpartition(".")
        partner = owner + dot + _FUSED.get(last, last)
        key = partner if partner in sizes and sizes[partner].keys() == sizes[name].keys() else name
        units[key] = (*units.get(key, ()), name)
    return list(units.values())


def _choices(
    unit: _Unit, sizes: Mapping[str, Mapping[WeightFormat, int]], losses: Costs
) -> list[Choice]:
    return [
        Choice(each, sum(sizes[n][each] for n in unit), sum(losses[n][each] for n in unit))
        for each in sizes[unit[0]]
    ]


def _fitted(
    plan: Plan, budget: Budget, choices: Mapping[_Unit, list[Choice]], streamed: StreamedNetwork
) -> Plan:
    """Spend the budget. While a token would read too much, a price is put on what it reads."""
    shares = {unit: streamed.read_shares.get(unit[0], 0.0) for unit in choices}
    smallest = {unit: min(some, key=lambda each: each.size) for unit, some in choices.items()}

    def planned(chosen: Mapping[_Unit, Choice]) -> Plan:
        return plan.with_formats({n: c.weight_format for unit, c in chosen.items() for n in unit})

    def spent(room: int, price: float) -> Plan:
        priced = {
            unit: [replace(c, loss=c.loss + price * shares[unit] * c.size) for c in some]
            for unit, some in choices.items()
        }
        return planned(allocate(priced, room))

    def is_fast(mixed: Plan) -> bool:
        return not streamed.is_mixture or read_ratio(mixed, plan, streamed) <= MOST_READ

    room = budget.limit - budget.counted(planned(smallest)) + sum(c.size for c in smallest.values())
    while True:
        mixed = spent(room, 0)
        # At the high price, no step is worth its bytes in a layer that every token reads.
        high = max(c.loss / c.size for some in choices.values() for c in some) * _HIGHEST_PRICE
        low = high * _PRICE_RANGE
        for _ in range(0 if is_fast(mixed) else _BISECTIONS):
            if is_fast(trial := spent(room, price := (low * high) ** 0.5)):
                mixed, high = trial, price
            else:
                low = price
        if (excess := budget.counted(mixed) - budget.limit) <= 0:
            return mixed
        room -= excess  # the headers grow a little with the tensors
