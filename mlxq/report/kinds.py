"""Layers sorted into kinds: the same tensor in every block."""

from collections import Counter, defaultdict
from dataclasses import dataclass

from mlxq.models.layer_names import in_any_block
from mlxq.report.record import LayerRecord, Report
from mlxq.report.verdict import worst_first


@dataclass(frozen=True)
class LayerFamily:
    pattern: str  # as `--layer` takes it: 'model.layers.*.mlp.up_proj'
    label: str  # shorter, where that is clear: 'mlp.up_proj'
    layers: tuple[LayerRecord, ...]  # worst first


def kinds_of(report: Report) -> list[LayerFamily]:
    """Every kind, the one with the worst layer first."""
    members = defaultdict(list)
    for layer in worst_first(report):
        members[in_any_block(layer.name)].append(layer)
    labels = {pattern: pattern.split(".*.")[-1].removeprefix("model.") for pattern in members}
    uses = Counter(labels.values())
    return [
        LayerFamily(pattern, label if uses[label] == 1 else pattern, tuple(members[pattern]))
        for pattern, label in labels.items()
    ]
