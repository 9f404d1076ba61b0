"""Layers sorted into kinds: the same tensor in every block."""

from collections import Counter, defaultdict
from collections.abc import Iterable
from dataclasses import dataclass

from mlxq.models.layer_names import in_any_block
from mlxq.report.record import LayerRecord


@dataclass(frozen=True)
class LayerFamily:
    pattern: str  # as `--layer` takes it: 'model.layers.*.mlp.up_proj'
    label: str  # as little of its end as tells it from the others: 'up_proj'
    layers: tuple[LayerRecord, ...]


def kinds_of(layers: Iterable[LayerRecord]) -> list[LayerFamily]:
    """Return every kind, in the order of its first layer."""
    members = defaultdict(list)
    for layer in layers:
        members[in_any_block(layer.name)].append(layer)
    uses = Counter(ending for pattern in members for ending in _endings(pattern))
    return [
        LayerFamily(
            pattern, next((e for e in _endings(pattern) if uses[e] == 1), pattern), tuple(some)
        )
        for pattern, some in members.items()
    ]


def _endings(pattern: str) -> list[str]:
    """Return its last part, unless that says nothing, and its last two."""
    parts = pattern.rsplit(".", 2)
    counts = (2,) if parts[-1] in ("layer", "linear", "proj") else (1, 2)
    return [".".join(parts[-count:]) for count in counts if count <= len(parts)]
