"""How many tokens a model knows and can see, and what happens past that."""

import enum
import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import mlx.nn as nn

from mlxq.models.corrections.stock_config import text_section, with_whole_length

_LENGTH_KEYS = (
    "n_positions",
    "max_position_embeddings",
    "max_sequence_length",
    "max_seq_len",
    "seq_length",
    "n_ctx",
)
POSITION_TABLE = re.compile(r"(^|\.)(wpe|embed_positions|pos(ition)?_emb\w*)$")


class Overflow(enum.Enum):
    DEGRADES = enum.auto()  # rotary positions go on, but the model was not trained on them
    STOPS = enum.auto()  # a table of positions has no more rows
    SLIDES = enum.auto()  # the last tokens are run again from position 0


@dataclass(frozen=True)
class ContextLimit:
    length: int
    overflow: Overflow


def context_limit(network: Any, config: Mapping[str, Any]) -> ContextLimit | None:
    """Return the model's context limit, or None if it states none, as a recurrent one may."""
    rows = [
        module.weight.shape[0]
        for name, module in network.named_modules()
        if POSITION_TABLE.search(name) and "weight" in module and "vis" not in name
    ]
    stated = stated_length(with_whole_length(text_section(config))) or stated_length(config)
    length = min([*rows, *([stated] if stated else [])], default=None)
    if length is None:
        return None
    if config.get("mlxq_context_overflow") == "slide":
        return ContextLimit(length, Overflow.SLIDES)
    return ContextLimit(length, Overflow.STOPS if rows else Overflow.DEGRADES)


def stated_length(config: Mapping[str, Any]) -> int | None:
    """Return the context length that one section of a config gives."""
    lengths = (config.get(key) for key in _LENGTH_KEYS)
    length = next((value for value in lengths if isinstance(value, int) and value > 0), None)
    scaling = config.get("rope_scaling")
    if length and isinstance(scaling, dict) and "yarn" in map(scaling.get, ("type", "rope_type")):
        # YaRN is often switched on in a config whose stated length is left as it was.
        original = scaling.get("original_max_position_embeddings") or length
        return max(length, int(original * (scaling.get("factor") or 1)))
    return length


def vocabulary_rows(network: nn.Module) -> int | None:
    """The rows of the token embedding, past which MLX would read other memory without a word."""
    tables = [
        (module.weight.shape[0], name)
        for name, module in network.named_modules()
        if isinstance(module, nn.Embedding | nn.QuantizedEmbedding)
    ]
    return max((rows for rows, name in tables if not POSITION_TABLE.search(name)), default=None)
