"""Rewrites a transformers config so that stock mlx-lm computes the same, or refuses it.

mlx-lm's classes read the keys of the day that each was written, with defaults of their own, and
pass over the rest. Here each key that a class takes gets the value that transformers would use.
"""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from mlxq import models
from mlxq.config_values import check_values
from mlxq.converters import class_sources
from mlxq.converters.ignored_keys import check_ignored_keys
from mlxq.converters.rope_config import ROPE_KEYS, check_scaling, rope_for_mlx, with_one_rope
from mlxq.converters.transformers_config import Resolved, language_config_class, resolve
from mlxq.errors import MlxqError
from mlxq.listener import Listener
from mlxq.mlx_lm_bridge import build_model, decode_floats, encode_floats, model_classes

Values = Mapping[str, Any]


def translated(
    config: Values, where: Path | str, listener: Listener, settings: Values | None = None
) -> dict[str, Any]:
    """`config` as the MLX class should get it. `settings` are the keys that came from --set."""
    if config.get("model_file") is not None or models.installed_classes(config):
        return dict(config)
    arguments_class = model_classes(config)[1]
    config = decode_floats(config)
    check_values(config, str(where))
    nested = isinstance(config.get("text_config"), dict)
    section = with_one_rope(config["text_config"] if nested else config, settings or {})
    declared, read = _keys_of(arguments_class, section)
    resolved = _resolved(config, section, where)
    rope = (resolved.values if resolved else section).get("rope_parameters")
    if resolved:
        section |= _filled_in(section, resolved.values, declared)
    section |= rope_for_mlx(rope, declared)
    if nested:
        outer = class_sources.declared_keys(arguments_class) - {"model_type"}
        section = (
            {k: v for k, v in section.items() if k in outer} | config | {"text_config": section}
        )
    result = encode_floats(section)
    if resolved:
        shown = section["text_config"] if nested else section
        check_ignored_keys(shown, resolved, read, str(where), listener)
    check_scaling(rope or config.get("rope_scaling"), build_model(result), str(where), listener)
    return result


def _keys_of(arguments_class: Any, section: Values) -> tuple[set[str], set[str]]:
    """The keys that the language model's class takes, and those of them that it uses."""
    declared = class_sources.declared_keys(arguments_class)
    if "text_config" in declared:
        try:
            inner = model_classes({"model_type": section.get("model_type")})[1]
        except MlxqError:
            inner = arguments_class
        if "text_config" not in class_sources.declared_keys(inner):
            return _keys_of(inner, section)
        declared = class_sources.text_config_keys(arguments_class) - {"text_config"}
    return declared, declared & class_sources.used_by_mlx(arguments_class)


def _resolved(config: Values, section: Values, where: Path | str) -> Resolved | None:
    """None for a model that transformers runs only with code that came with it."""
    if (config_class := language_config_class(config)) is None:
        return None
    try:
        return resolve(config_class, section)
    except Exception as error:  # its checks raise many kinds
        if "auto_map" in config:
            return None
        cause = " ".join(str(error).split())[:300].rstrip(".")
        raise MlxqError(
            f"{where} is not a valid {config['model_type']} config: {cause}. "
            "--set KEY=VALUE corrects a key."
        ) from error


def _filled_in(section: Values, values: Values, declared: set[str]) -> dict[str, Any]:
    """Each key that the class takes and the config leaves out, as transformers has it."""
    known = _derived(values) | {key: value for key, value in values.items() if value is not None}
    wanted = (declared - ROPE_KEYS - {"model_type"}) | {"tie_word_embeddings"}
    filled = {k: known[k] for k in sorted(wanted & set(known)) if section.get(k) is None}
    return filled | {k: None for k in sorted(wanted & set(values) - set(known) - set(section))}


def _derived(values: Values) -> dict[str, Any]:
    """Keys that mlx-lm asks for and that transformers no longer has, or works out when it runs."""
    derived = {"n_ctx": values.get("n_positions")}
    width, heads = values.get("hidden_size"), values.get("num_attention_heads")
    if type(width) is int and type(heads) is int and heads > 0:
        derived["head_dim"] = width // heads
    if "full_attention" in (kinds := values.get("layer_types") or []):
        period = kinds.index("full_attention") + 1
        derived |= {"sliding_window_pattern": period, "full_attention_interval": period}
    elif kinds:
        derived["sliding_window_pattern"] = len(kinds) + 1
    for full_layer in list((values.get("per_layer_config") or {}).values())[:1]:  # Gemma 4's
        derived["global_head_dim"] = full_layer.get("head_dim")
        derived["num_global_key_value_heads"] = full_layer.get("num_key_value_heads")
    if type(width) is int and values.get("expand"):
        derived["intermediate_size"] = width * values["expand"]
    return {key: value for key, value in derived.items() if value is not None}
