"""A folder's config serves stock mlx-lm, and keeps what mlxq needs under keys of its own."""

from collections.abc import Mapping
from typing import Any

Values = Mapping[str, Any]

# The window that the class lacks: its `size`, the `layers` that have it, and the source's
# `max_position_embeddings` if the config states the window in its place.
WINDOW = "mlxq_sliding_window"
# LongRoPE's `long_factor` and `long_mscale`, if the config has the short ones in their place.
LONG_ROPE = "mlxq_long_rope"
LENGTH = "max_position_embeddings"
ROPE_PLACES = ("rope_scaling", "rope_parameters")


def text_section(config: Values) -> Values:
    """Return the part of `config` that describes the language model."""
    section = config.get("text_config")
    return section if isinstance(section, dict) and section else config


def with_text_section(config: Values, section: Values) -> dict[str, Any]:
    """Return `config` with `section` as its `text_section`."""
    is_flat = text_section(config) is config
    return dict(section) if is_flat else {**config, "text_config": dict(section)}


def scaled_rope(section: Values) -> Values:
    """Return the settings of the RoPE's scaling, under either of their names."""
    ropes = (section.get(place) for place in ROPE_PLACES)
    return next((rope for rope in ropes if isinstance(rope, dict) and rope), {})


def source_config(config: Values) -> dict[str, Any]:
    """Return `config` as transformers should read it, without what was changed for mlx-lm."""
    return with_text_section(config, with_long_factors(with_whole_length(text_section(config))))


def with_whole_length(section: Values) -> dict[str, Any]:
    """Return `section` with the source's context length, and no note of a window."""
    restored = dict(section)
    window = restored.pop(WINDOW, None)
    if isinstance(window, dict) and LENGTH in window and section.get(LENGTH) == window.get("size"):
        restored[LENGTH] = window[LENGTH]
    return restored


def with_long_factors(section: Values) -> dict[str, Any]:
    """Return `section` with both of LongRoPE's sets of factors in their own places."""
    restored = dict(section)
    if isinstance(long := restored.pop(LONG_ROPE, None), dict):
        ropes = (place for place in ROPE_PLACES if isinstance(section.get(place), dict))
        restored |= {place: section[place] | long for place in ropes}
    return restored


def long_rope_switch(section: Values) -> int | None:
    """Return the length past which LongRoPE changes its factors, or None if it never does."""
    rope = scaled_rope(with_long_factors(section))
    length = section.get(f"original_{LENGTH}") or rope.get(f"original_{LENGTH}")
    names = (name for name in ("factor", "mscale") if rope.get(f"short_{name}"))
    changes = any(rope[f"short_{name}"] != rope.get(f"long_{name}") for name in names)
    return length if changes and type(length) is int else None


def stock_caveat(config: Values) -> str | None:
    """Return where stock mlx-lm computes something else than the source, or None if nowhere."""
    section, faults = text_section(config), []
    window, switch = section.get(WINDOW), long_rope_switch(section)
    if window and window["size"] < (with_whole_length(section).get(LENGTH) or float("inf")):
        faults.append(f"is right up to {window['size']:,} tokens, as it has no sliding window")
    if switch:
        side = "up to" if section.get(LONG_ROPE) else "only past"
        faults.append(f"is right {side} {switch:,} tokens, as it has one set of LongRoPE factors")
    if scaled_rope(section).get("truncate") is False:
        faults.append("ignores YaRN's truncate=false, which matters more the longer the text")
    return f"Stock mlx-lm {', and '.join(faults)}. mlxq has no such limit." if faults else None
