"""Layers sorted by what they do in the model, with the KL, bytes and bits of each role."""

import re
from collections import defaultdict
from dataclasses import dataclass

from mlxq.models.layer_names import block_number, is_router
from mlxq.report.record import LayerRecord, Report


@dataclass(frozen=True)
class Role:
    name: str
    meaning: str


_HEAD = Role("Head", "scores each possible next token")
TIED = Role("Embedding and head", "one table that reads tokens in and scores the next")
_ROUTERS = Role("Routers", "choose each token's experts")
_TOWERS = Role("Vision and audio", "read pictures and sound")
_OTHER = Role("Other layers", "")
_TOWER_NAME = re.compile(r"vision|visual|audio|projector|connector|merger")
# The first that is found in a layer's name. A tied head is an embedding, and an expert an MLP.
_BY_NAME = {
    r"shared_(expert|mlp)": Role("Shared experts", "feed-forward layers that every token uses"),
    r"switch_|experts": Role("Experts", "feed-forward layers, of which a token uses a few"),
    r"linear_att": Role("Linear attention", "keeps a running summary of earlier tokens"),
    r"attn|attention|\.[qkvo]_proj": Role("Attention", "lets each token read earlier ones"),
    r"mlp|ffn|feed_forward|(up|down)_proj": Role("Feed-forward", "works on each token alone"),
    r"mixer|mamba|ssm|conv\.": Role("State space", "keeps a running state of earlier tokens"),
    r"embed|wte|wpe": Role("Embedding", "turns tokens into vectors"),
}


@dataclass(frozen=True)
class RoleTotals:
    role: Role
    layers: tuple[LayerRecord, ...]

    @property
    def bytes(self) -> int:
        return sum(layer.bytes for layer in self.layers)

    @property
    def kl(self) -> float | None:
        shares = [layer.kl for layer in self.layers if layer.kl is not None]
        return sum(shares) if shares else None

    @property
    def bits(self) -> str:
        """Its layers' bits: '4', '4 to 6', 'float' or '8, float'."""
        widths = sorted({layer.bits for layer in self.layers if layer.bits})
        span = " to ".join(map(str, dict.fromkeys(widths[:1] + widths[-1:])))
        has_float = any(layer.bits is None for layer in self.layers)
        return ", ".join(filter(None, (span, "float" if has_float else "")))


def roles_of(report: Report) -> list[RoleTotals]:
    """Return each role that the model has: the most KL first, and then the most bytes."""
    members, head = defaultdict(list), head_of(report)
    for layer in report.layers:
        members[_role(layer.name, head, report)].append(layer)
    totals = (RoleTotals(role, tuple(layers)) for role, layers in members.items())
    return sorted(totals, key=lambda each: (each.kl or 0, each.bytes), reverse=True)


def head_of(report: Report) -> str | None:
    """Return the layer that gives the logits, by its name where the report does not say."""
    outside = [layer.name for layer in report.layers if block_number(layer.name) is None]
    heads = [name for name in outside if re.search(r"(head|output|embed_out|ff_out)$", name)]
    tables = [name for name in outside if re.search(r"(embed_tokens|wte|embeddings?)$", name)]
    return report.head or next(reversed(heads or tables), None)


def _role(name: str, head: str | None, report: Report) -> Role:
    if name == head:
        return TIED if re.search(r"embed(?!_out)|wte", name) else _HEAD
    if report.vision_parameters and _TOWER_NAME.search(name):
        return _TOWERS
    if is_router(name):
        return _ROUTERS
    return next((role for pattern, role in _BY_NAME.items() if re.search(pattern, name)), _OTHER)
