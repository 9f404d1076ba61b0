"""LongRoPE has factors for short texts and for long ones, and mlx-lm reads only the long ones."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from mlxq.listener import Listener

CHOICE = "long_context"  # the --set that keeps the long ones
_SET_ASIDE = "mlxq_long_rope"  # in the config, where they were replaced
_PLACES = ("rope_scaling", "rope_parameters")


def for_ordinary_lengths(
    config: Mapping[str, Any], where: Path, listener: Listener
) -> dict[str, Any]:
    """Return a source's config with the short factors where mlx-lm looks for the long ones."""
    changed = {key: value for key, value in config.items() if key != CHOICE}
    for place in _PLACES if not config.get(CHOICE) else ():
        rope = config.get(place)
        if not isinstance(rope, dict) or not rope.get("short_factor"):
            continue
        short = {
            f"long_{n}": rope[f"short_{n}"] for n in ("factor", "mscale") if f"short_{n}" in rope
        }
        key = "original_max_position_embeddings"
        length = config.get(key, rope.get(key))
        if type(length) is int and any(rope.get(name) != value for name, value in short.items()):
            changed |= {place: rope | short, _SET_ASIDE: {name: rope.get(name) for name in short}}
            listener.warn(
                f"{where}: mlx-lm has one set of LongRoPE factors, so this model gets the set for "
                f"up to {length:,} tokens, and is unreliable past them. --set {CHOICE}=true gives "
                "it the set for longer texts, which is wrong for short ones."
            )
    return changed


def with_both_lengths(config: Mapping[str, Any]) -> dict[str, Any]:
    """The inverse of `for_ordinary_lengths`."""
    restored = dict(config)
    if isinstance(long := restored.pop(_SET_ASIDE, None), dict):
        ropes = (place for place in _PLACES if isinstance(config.get(place), dict))
        restored |= {place: config[place] | long for place in ropes}
    return restored
