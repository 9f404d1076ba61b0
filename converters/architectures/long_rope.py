"""LongRoPE has factors for short texts and for long ones, and stock mlx-lm reads only the long."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from mlxq.listener import Listener
from mlxq.models.corrections.stock_config import (
    LONG_ROPE,
    ROPE_PLACES,
    long_rope_switch,
    scaled_rope,
    with_long_factors,
)
from mlxq.models.mlx_vlm_bridge import claims_vision

CHOICE = "long_context"  # the --set that leaves stock mlx-lm the long ones


def for_ordinary_lengths(
    config: Mapping[str, Any], where: Path, listener: Listener
) -> dict[str, Any]:
    """Return a source's config with the short factors where mlx-lm looks for the long ones."""
    whole = with_long_factors({key: value for key, value in config.items() if key != CHOICE})
    if not (switch := long_rope_switch(whole)) or claims_vision(config):  # mlx-vlm reads both
        return whole
    if config.get(CHOICE):
        return whole | {LONG_ROPE: {}}
    rope = scaled_rope(whole)
    short = {f"long_{n}": rope[f"short_{n}"] for n in ("factor", "mscale") if f"short_{n}" in rope}
    if LONG_ROPE not in config:
        listener.note(
            f"{where}: stock mlx-lm gets LongRoPE's factors for up to {switch:,} tokens, or with "
            f"--set {CHOICE}=true those for longer texts. mlxq uses both."
        )
    ropes = {p: whole[p] | short for p in ROPE_PLACES if isinstance(whole.get(p), dict)}
    return whole | ropes | {LONG_ROPE: {name: rope.get(name) for name in short}}
