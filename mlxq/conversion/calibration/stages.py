"""The order of calibration: which layers share their inputs, and which are watched together."""

from dataclasses import dataclass
from itertools import groupby

from mlxq.models.mlx_lm_bridge import layer_with_same_inputs
from mlxq.network.blocks import parts_of
from mlxq.network.streaming import StreamedNetwork

Group = tuple[str, ...]  # layers that read the same inputs, which are taken at the first


@dataclass(frozen=True)
class Stage:
    """Groups whose statistics come from one run of each batch, before any of them is quantized."""

    groups: tuple[Group, ...]
    opens_block: bool


def stages_of(streamed: StreamedNetwork, sequential: bool) -> list[Stage]:
    """Return a stage for each block. If `sequential`, a group waits for those before it."""
    parts, stages = parts_of(streamed), []
    for _, members in groupby(groups_of(streamed), lambda group: parts.block_of.get(group[0])):
        block = tuple(members)
        runs = _one_by_one(streamed, block) if sequential else [block]
        stages += [Stage(groups, place == 0) for place, groups in enumerate(runs)]
    return stages


def groups_of(streamed: StreamedNetwork) -> list[Group]:
    """Return the layers that are called, in order, with those together that share inputs."""
    wiring = streamed.wiring

    def can_share(name: str) -> bool:
        return name in wiring.called_once and name not in wiring.streams

    groups: list[Group] = []
    # A tied embedding waits for its inputs as the head.
    for name in (name for name in wiring.order if name != streamed.head):
        if groups and name in wiring.shares_inputs and can_share(name) and can_share(groups[-1][0]):
            groups[-1] += (name,)
        else:
            groups.append((name,))
    for name in streamed.order[len(wiring.order) :]:
        sibling = layer_with_same_inputs(name)
        groups = [(*group, name) if sibling in group else group for group in groups]
    return groups + ([(streamed.head,)] if streamed.head else [])


def _one_by_one(streamed: StreamedNetwork, groups: tuple[Group, ...]) -> list[tuple[Group, ...]]:
    """Return a stage for each group, but one for all that take turns in a loop over tokens."""
    runs: list[tuple[Group, ...]] = []
    for once, some in groupby(groups, lambda group: group[0] in streamed.wiring.called_once):
        alike = tuple(some)
        runs += [(group,) for group in alike] if once else [alike]
    return runs
