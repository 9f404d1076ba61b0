"""Mixed precision: each layer's bits and group, by what it costs the model's output."""

import statistics
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace

from mlxq.conversion.budget import Budget
from mlxq.conversion.plan import Plan
from mlxq.models.layer_names import in_any_block
from mlxq.network.streaming import StreamedNetwork
from mlxq.quantize.allocation import Choice, allocate, typical_loss
from mlxq.quantize.formats import WeightFormat
from mlxq.sensitivity.costs import Costs

MOST_READ = 1.15  # the bytes that a token reads, beside a uniform model's of the same size
_TRIAL_BITS, _TRIAL_GROUP = 4, 64
_OWN_SAY = 0.6  # in a layer's cost; the rest is of the same layer in the blocks around it
_NEIGHBOURS = 2  # on each side
# An estimate that came out low by chance is the one that loses bits, and a large error costs more
# than its square says.
_CAUTION = 1.1  # for each bit fewer
_LEAST_GAIN = 0.02  # of the KL: less is within the estimate's noise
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
    by_group = costs[replace(usual, group_size=wanted.group_size)] / (costs[usual] or 1)
    return costs[replace(usual, bits=wanted.bits)] * by_group


def _usual_trial(formats: Sequence[WeightFormat]) -> WeightFormat:
    groups = (each.group_size for each in formats if each.group_size <= _TRIAL_GROUP)
    return WeightFormat(_TRIAL_BITS, max(groups))


def _losses(
    sizes: Mapping[str, Mapping[WeightFormat, int]], costs: Costs, order: Sequence[str]
) -> Costs:
    """Return the costs to allocate by. A layer without any is taken for a typical one."""
    levels = {n: costs[n][_usual_trial(list(costs[n]))] for n in order if n in costs and n in sizes}
    typical, alike = statistics.median(levels.values() or [1.0]), defaultdict(list)
    losses = {n: {f: typical * typical_loss(f) for f in some} for n, some in sizes.items()}
    for name in levels:
        alike[in_any_block(name)].append(name)
    for names in alike.values():
        for place, name in enumerate(names):
            around = names[max(0, place - _NEIGHBOURS) : place + _NEIGHBOURS + 1]
            level, usual = levels[name] or 1e-30, statistics.median(map(levels.__getitem__, around))
            # A layer that stands out above the others is taken at its word.
            factor = max(1, usual / level) ** (1 - _OWN_SAY)
            losses[name] = {
                each: factor * cost_at(costs[name], each) * _CAUTION ** (_TRIAL_BITS - each.bits)
                for each in sizes[name]
            }
    return losses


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
