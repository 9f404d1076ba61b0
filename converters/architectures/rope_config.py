"""RoPE settings, from transformers 5's `rope_parameters` to the keys that mlx-lm reads."""

import math
import re
from collections.abc import Mapping
from typing import Any

import mlx.nn as nn

from mlxq.errors import MlxqError
from mlxq.models.corrections.ropes import yarn_modules

ROPE_KEYS = frozenset({"rope_parameters", "rope_scaling", "rope_theta", "partial_rotary_factor"})
_OTHER_NAMES = {"rope_theta": "rotary_emb_base", "partial_rotary_factor": "rotary_pct"}
_DIFFERENT = (
    "It would compute something else. `mlxq convert --set KEY=VALUE` changes the RoPE's keys."
)
_UNSCALED = ("default", "mrope")  # mrope differs only for images


def with_one_rope(section: Mapping[str, Any], settings: Mapping[str, Any]) -> dict[str, Any]:
    """`section` with --set, and a `rope_scaling` added by its user, put into `rope_parameters`.

    transformers would pass over a rope_theta given beside it, and lose its own to a rope_scaling.
    """
    rope, scaling = section.get("rope_parameters"), section.get("rope_scaling")
    if not isinstance(rope, dict) or _is_by_layer(rope):
        return dict(section)
    if isinstance(scaling, dict) and _kind(scaling) != "default":
        same_kind = _kind(scaling) == _kind(rope)
        kept = {key: value for key, value in rope.items() if same_kind or key in _OTHER_NAMES}
        rope = kept | {k: v for k, v in scaling.items() if k != "type" or not same_kind}
    given = {name.removeprefix("text_config."): value for name, value in settings.items()}
    others = {key: value for key, value in section.items() if key != "rope_scaling"}
    return others | {"rope_parameters": rope | {k: given[k] for k in _OTHER_NAMES if k in given}}


def rope_for_mlx(rope: Any, section: Mapping[str, Any], declared: set[str]) -> dict[str, Any]:
    """The keys to put into `section` to say what `rope` does, for a class that takes `declared`."""
    if not isinstance(rope, dict) or not rope:
        return {}
    keys = _flattened(rope, declared)
    if section.get("rope_parameters"):
        return keys
    # An older config is in the form that the class was written for, and only has its gaps filled.
    kept = {key: section[key] for key in keys if section.get(key) is not None}
    if keys.get("rope_scaling") and isinstance(kept.get("rope_scaling"), dict):
        kept["rope_scaling"] = keys["rope_scaling"] | kept["rope_scaling"]
    return keys | kept


def _flattened(rope: dict[str, Any], declared: set[str]) -> dict[str, Any]:
    keys: dict[str, Any] = {"rope_parameters": rope} if "rope_parameters" in declared else {}
    if _is_by_layer(rope):
        if "rope_local_base_freq" in declared and rope.get("sliding_attention"):
            keys["rope_local_base_freq"] = rope["sliding_attention"].get("rope_theta")
        if keys.get("rope_parameters") or not rope.get("full_attention"):
            return keys
        rope = rope["full_attention"]
    for key, other in _OTHER_NAMES.items():
        if rope.get(key) is not None:
            keys |= {name: rope[key] for name in (key, other) if name in declared}
    kind = _kind(rope)
    scaling = {key: value for key, value in rope.items() if key not in _OTHER_NAMES}
    if kind != "default":
        # Some classes look under one name and some under the other.
        keys["rope_scaling"] = scaling | {"rope_type": kind, "type": kind}
        if "original_max_position_embeddings" in declared & set(rope):
            keys["original_max_position_embeddings"] = rope["original_max_position_embeddings"]
    elif "rope_scaling" in declared:
        keys["rope_scaling"] = None
    return keys


def check_scaling(rope: Any, read: set[str], model: nn.Module, where: str) -> None:
    """Refuse a scaling that `model` was built without."""
    if not isinstance(rope, dict):
        return
    if "rope_parameters" not in read and not _has_plain_local_layers(rope, read):
        raise MlxqError(
            f"{where} gives its sliding layers a RoPE that mlx-lm's class for this model ignores. "
            f"{_DIFFERENT}"
        )
    rotations = [m for m in model.modules() if re.search("(?i)rope|rotary", type(m).__name__)]
    if rotations and isinstance(rope.get("rope_theta", 1), dict | str | None):
        raise MlxqError(f"{where} gives no number for rope_theta.")
    for each in rope.values() if _is_by_layer(rope) else [rope]:
        if not each or (kind := _kind(each)) in _UNSCALED:
            continue
        plain = [m for m in rotations if type(m) is nn.RoPE and m.scale == 1]
        if rotations and len(plain) == len(rotations) and each.get("factor") != 1:
            raise MlxqError(
                f"{where} asks for {kind} RoPE scaling, which MLX's class for this model "
                f"ignores. {_DIFFERENT}"
            )
        if not _is_usual_attention_factor(each, rotations):
            raise MlxqError(
                f"{where} gives its {kind} RoPE an attention_factor or mscale that mlx-lm does "
                f"not apply as transformers does. {_DIFFERENT}"
            )
        if kind == "yarn" and each.get("truncate") is False and not yarn_modules(model):
            raise MlxqError(
                f"{where} gives its YaRN truncate=false, which MLX's class for this model "
                f"ignores. {_DIFFERENT}"
            )


def _has_plain_local_layers(rope: Mapping[str, Any], read: set[str]) -> bool:
    """Return whether the sliding layers are unscaled, with a theta that older keys can give."""
    local, full = rope.get("sliding_attention"), rope.get("full_attention")
    if not (local and full):
        return True
    own_theta = not read.isdisjoint({"rope_local_base_freq", "swa_rope_theta", "yarn_only_types"})
    return _kind(local) == "default" and (own_theta or local["rope_theta"] == full["rope_theta"])


def _is_usual_attention_factor(rope: Mapping[str, Any], rotations: list[nn.Module]) -> bool:
    wanted = rope.get("attention_factor")
    if wanted is None and _kind(rope) == "yarn" and (factor := rope.get("factor") or 1) > 1:
        both = rope.get("mscale") and rope.get("mscale_all_dim")
        over, under = (rope["mscale"], rope["mscale_all_dim"]) if both else (1, 0)
        wanted = (0.1 * over * math.log(factor) + 1) / (0.1 * under * math.log(factor) + 1)
    if wanted is None and _kind(rope) == "longrope" and "long_mscale" not in rope:
        factor, length = rope.get("factor"), rope.get("original_max_position_embeddings")
        wanted = math.sqrt(1 + math.log(max(factor, 1), length)) if factor and length else None
    names = ("mscale", "_scale", "_long_scale")
    built = [vars(m)[key] for m in rotations for key in names if key in vars(m)]
    return wanted is None or not built or any(math.isclose(wanted, b, rel_tol=1e-3) for b in built)


def _kind(rope: Mapping[str, Any]) -> Any:
    return rope.get("rope_type") or rope.get("type") or "default"


def _is_by_layer(rope: Mapping[str, Any]) -> bool:
    return all(value is None or isinstance(value, dict) for value in rope.values())
