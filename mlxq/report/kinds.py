"""Layers sorted into kinds: the same tensor in every block."""

import re
from collections import Counter, defaultdict
from dataclasses import dataclass

from mlxq.report.record import LayerRecord, Report
from mlxq.report.verdict import worst_first

_BLOCK_NUMBER = re.compile(r"(?<=\.)[0-9]{1,6}(?=\.)")


@dataclass(frozen=True)
class Kind:
    pattern: str  # as `--layer` takes it: 'model.layers.*.mlp.up_proj'
    label: str  # shorter, where that is clear: 'mlp.up_proj'
    layers: tuple[LayerRecord, ...]  # worst first


def block_of(layer: LayerRecord) -> int | None:
    """The number of the layer's block, or None for the embeddings and the head."""
    match = _BLOCK_NUMBER.search(layer.name)
    return int(match[0]) if match else None


def kinds_of(report: Report) -> list[Kind]:
    """Every kind, the one with the worst layer first."""
    members = defaultdict(list)
    for layer in worst_first(report):
        members[_BLOCK_NUMBER.sub("*", layer.name, count=1)].append(layer)
    labels = {pattern: pattern.split(".*.")[-1].removeprefix("model.") for pattern in members}
    uses = Counter(labels.values())
    return [
        Kind(pattern, label if uses[label] == 1 else pattern, tuple(members[pattern]))
        for pattern, label in labels.items()
    ]
