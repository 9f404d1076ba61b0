"""What stock mlx-lm makes of a folder's config, which may be less than transformers does."""

import dataclasses
import json
import re
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import mlx.core as mx
import mlx.nn as nn

from mlxq.converters.architectures.config_translation import keys_of
from mlxq.converters.architectures.ignored_keys import HARMLESS
from mlxq.errors import MlxqError
from mlxq.listener import Listener
from mlxq.models import mlx_vlm_bridge
from mlxq.models.corrections.stock_config import (
    LONG_ROPE,
    ROPE_PLACES,
    long_rope_switch,
    scaled_rope,
    text_section,
    with_long_factors,
    with_text_section,
)
from mlxq.models.mlx_lm_bridge import build_model, model_classes

Values = Mapping[str, Any]

_OF_ROPE = re.compile(r"(?i).*(rope|rotary).*|original_max_position_embeddings")
_OF_LAYER_KINDS = re.compile(r"layers?_\w*types?|\w*_(pattern|interval)")


def as_stock_reads(config: Values, stored: Values, file: Path, listener: Listener) -> Values:
    """Return `config`, the translation of `stored`, without what only that translation mends.

    Warns of each key that `file` must gain or change for stock mlx-lm to compute the same.
    """
    if "model_file" in config or config["model_type"] != stored.get("model_type"):
        return config
    if (arguments_class := model_classes(config)[1]) is mlx_vlm_bridge.Arguments:
        return config
    right, theirs = text_section(config), text_section(stored)
    if (switch := long_rope_switch(theirs)) and LONG_ROPE not in theirs:
        listener.warn(
            f"{file}: stock mlx-lm uses LongRoPE's long_factor at every length, and it is scored "
            f"so. For texts of up to {switch:,} tokens, copy short_factor over long_factor there."
        )
        right, theirs = _with_long_factors_only(right), _with_long_factors_only(theirs)
        config = with_text_section(config, right)
    read = keys_of(arguments_class, right)[1] - {"model_type", "text_config"}
    changed = [k for k in sorted(read) if right.get(k) != theirs.get(k)]
    if not (changed := [key for key in changed if not HARMLESS.fullmatch(key)]):
        return config

    def reverted(keys: list[str]) -> Values:
        kept = {key: value for key, value in right.items() if key not in keys}
        return with_text_section(config, kept | {k: theirs[k] for k in keys if k in theirs})

    def mending(keys: list[str]) -> str:
        pairs = (f'"{key}": {json.dumps(right.get(key))[:200]}' for key in keys)
        return (
            f"Set {', '.join(pairs)} in {'its text_config' if 'text_config' in config else 'it'}."
        )

    model, lost, fatal = build_model(config), [], []
    for key in changed:
        try:
            if not _is_same(key, model, build_model(reverted([key]))):
                lost.append(key)
        except MlxqError:
            fatal.append(key)
    if fatal:
        listener.warn(
            f"Stock mlx-lm cannot load {file}, so it is scored as if mended. "
            f"{mending(fatal + lost)}"
        )
        return config
    if lost:
        listener.warn(
            f"Stock mlx-lm reads {file} as another model than transformers does, and it is scored "
            f"so. {mending(lost)}"
        )
    return reverted(lost)


def _with_long_factors_only(section: Values) -> dict[str, Any]:
    whole = with_long_factors(section)
    rope = scaled_rope(whole)
    long = {f"short_{n}": rope[f"long_{n}"] for n in ("factor", "mscale") if f"long_{n}" in rope}
    return whole | {p: whole[p] | long for p in ROPE_PLACES if isinstance(whole.get(p), dict)}


def _is_same(key: str, model: nn.Module, other: nn.Module) -> bool:
    """Return whether two models that were built with different values of `key` compute alike."""
    # A RoPE and an order of layers can each be spelt in many ways, so the built modules tell.
    if _OF_ROPE.fullmatch(key) and _rotations(model):
        return _rotations(model) == _rotations(other)
    if _OF_LAYER_KINDS.fullmatch(key):
        return _blocks(model) == _blocks(other)
    ours, theirs = (_settings(each).get(key) for each in (model, other))
    if isinstance(ours, list) and isinstance(theirs, tuple):
        return ours == list(theirs)
    return ours == bool(theirs) if isinstance(ours, bool) else (ours or None) == (theirs or None)


def _rotations(model: nn.Module) -> list[Any]:
    ropes = [each for each in model.modules() if _OF_ROPE.fullmatch(type(each).__name__)]
    tables = [v.tolist() for each in ropes for v in each.values() if isinstance(v, mx.array)]
    return _described(ropes) + tables


def _blocks(model: nn.Module) -> list[Any]:
    return _described(module for block in model.layers for module in block.modules())


def _described(modules: Iterable[nn.Module]) -> list[Any]:
    """Return the class and the plain attributes of each module."""
    return [
        (type(each), {k: v for k, v in vars(each).items() if isinstance(v, int | float | str)})
        for each in modules
    ]


def _settings(model: nn.Module) -> dict[str, Any]:
    """Return the values that the model's ModelArgs hold, with their defaults filled in."""
    held = (value for module in model.modules() for value in vars(module).values())
    return {k: v for each in held if dataclasses.is_dataclass(each) for k, v in vars(each).items()}
