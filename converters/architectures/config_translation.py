"""Rewrites a transformers config so that stock mlx-lm computes the same, or refuses it.

mlx-lm's classes read the keys of the day that each was written, with defaults of their own, and
pass over the rest. Here each key that a class takes gets the value that transformers would use.
"""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from mlxq.converters.architectures import class_sources, long_rope
from mlxq.converters.architectures.class_quirks import (
    CONSENT_KEYS,
    WRAPPED_AS,
    derived_keys,
    respelt_keys,
)
from mlxq.converters.architectures.ignored_keys import check_ignored_keys
from mlxq.converters.architectures.rope_config import (
    ROPE_KEYS,
    check_scaling,
    rope_for_mlx,
    with_one_rope,
)
from mlxq.converters.architectures.sliding_window import (
    WINDOW_SIZES,
    lacks_window,
    with_window_noted,
)
from mlxq.converters.architectures.tower_config import for_mlx_vlm
from mlxq.converters.architectures.transformers_config import (
    Resolved,
    language_config_class,
    resolve,
)
from mlxq.errors import MlxqError
from mlxq.listener import Listener
from mlxq.models import mlx_vlm_bridge, own_classes
from mlxq.models.config_values import check_values
from mlxq.models.corrections.stock_config import with_whole_length
from mlxq.models.mlx_lm_bridge import build_model, decode_floats, encode_floats, model_classes

Values = Mapping[str, Any]

_ADVICE_TO_SET = re.compile(r"(?<=\.) --set .*")  # a flag that not every command has

# They describe a model's files, so no class declares them.
_FILE_KEYS = {"model_type", "auto_map", "quantization", "quantization_config", "text_config"}


class _InvalidConfig(MlxqError):
    """transformers refuses the config, so it has no result to compare with."""


def translated(
    config: Values, where: Path | str, listener: Listener, settings: Values | None = None
) -> dict[str, Any]:
    """`config` as the MLX class should get it. `settings` are the keys that came from --set."""
    if config.get("model_file") is not None or own_classes.installed_classes(config):
        return dict(config)
    if wrapper := WRAPPED_AS.get(str(config.get("model_type"))):
        shared = {key: value for key, value in config.items() if key.endswith("_token_id")}
        config = {"model_type": wrapper, **shared, "text_config": dict(config)}
    arguments_class = model_classes(config)[1]
    check_values(config := decode_floats(config), str(where))
    try:
        if arguments_class is mlx_vlm_bridge.Arguments:
            config = for_mlx_vlm(config)
        return _translated(config, arguments_class, str(where), listener, settings or {})
    except (ArithmeticError, AttributeError, LookupError, TypeError, ValueError) as error:
        raise _invalid(config, where, error) from error  # a value of the wrong kind


def mlx_folder_config(
    config: Values, file: Path, listener: Listener, settings: Values | None = None
) -> dict[str, Any]:
    """Translate the config of an MLX folder, as the tool that made it may not have.

    One that only mlx-lm can read is taken as it is, with a warning.
    """
    try:
        rewritten = translated(config, file, listener, settings)
    except MlxqError as error:
        fault = _ADVICE_TO_SET.sub("", str(error))
        if not isinstance(error, _InvalidConfig):
            raise MlxqError(fault) from error
        try:
            build_model(config)
        except MlxqError:
            raise MlxqError(fault) from error
        listener.warn(f"{fault} It is run as stock mlx-lm reads it.")
        return dict(config)
    if "tie_word_embeddings" not in config:  # it has a head, or none, by the class's own default
        rewritten.pop("tie_word_embeddings", None)
    return rewritten


def _translated(
    config: dict[str, Any], arguments_class: Any, where: str, listener: Listener, settings: Values
) -> dict[str, Any]:
    nested = isinstance(config.get("text_config"), dict)
    section = with_whole_length(config["text_config"] if nested else config)
    section = with_one_rope(section, settings)
    if arguments_class is mlx_vlm_bridge.Arguments:
        declared = read = mlx_vlm_bridge.declared_keys(config).get("text_config", set())
    else:
        declared, read = keys_of(arguments_class, section)
    if resolved := _resolved(config, section, where):
        rope, section = (
            resolved.values.get("rope_parameters"),
            _filled_in(section, resolved, declared),
        )
        if arguments_class is mlx_vlm_bridge.Arguments and not _has_windowed_cache(config):
            read = read - WINDOW_SIZES  # many of its classes take the key and never use it
        check_ignored_keys(section, resolved, read, where, "text_config." if nested else "")
        if lacks_window(resolved, read):
            section = with_window_noted(section, resolved)
        known = declared | ROPE_KEYS | _FILE_KEYS | CONSENT_KEYS.get(config["model_type"], set())
        for name in settings.keys() - {long_rope.CHOICE}:
            key = name.removeprefix("text_config.").partition(".")[0]
            if not (key in known or resolved.declares(key)):
                listener.warn(f"--set {name} changes nothing: this model has no such setting.")
    else:
        rope = section.get("rope_parameters")
        section |= rope_for_mlx(rope, section, declared)
    result = section
    if nested:
        if resolved or "tie_word_embeddings" in config:  # else only the class knows its default
            section.setdefault("tie_word_embeddings", config.get("tie_word_embeddings", False))
        outer = class_sources.declared_keys(arguments_class)  # Gemma 3 has vocab_size there too
        result = (
            {k: v for k, v in section.items() if k in outer} | config | {"text_config": section}
        )
    check_scaling(rope or section.get("rope_scaling"), read, build_model(result), where)
    return encode_floats(result)


def _has_windowed_cache(config: Values) -> bool:
    return any(hasattr(cache, "max_size") for cache in build_model(config).make_cache())


def keys_of(arguments_class: Any, section: Values) -> tuple[set[str], set[str]]:
    """The keys that the language model's class takes, and those of them that it uses."""
    declared = class_sources.declared_keys(arguments_class)
    if "text_config" in declared:
        try:
            inner = model_classes({"model_type": section.get("model_type")})[1]
        except MlxqError:
            inner = arguments_class
        if class_sources.builds_on(arguments_class, inner):
            return keys_of(inner, section)
        declared = class_sources.text_config_keys(arguments_class) - {"text_config"}
    return declared, declared & class_sources.used_by_mlx(arguments_class)


def _resolved(config: Values, section: Values, where: Path | str) -> Resolved | None:
    """Return the config as transformers reads it, or None if that takes the model's own code."""
    if (config_class := language_config_class(config)) is None:
        return None
    try:
        return resolve(config_class, section)
    except Exception as error:  # its checks raise many kinds
        if "auto_map" in config:
            return None
        raise _invalid(config, where, error) from error


def _invalid(config: Values, where: Path | str, error: Exception) -> MlxqError:
    cause = " ".join(str(error).split())[:300].rstrip(".")
    return _InvalidConfig(
        f"{where} is not a valid {config['model_type']} config: {cause}. "
        "--set KEY=VALUE corrects a key."
    )


def _filled_in(section: Values, resolved: Resolved, declared: set[str]) -> dict[str, Any]:
    """`section` with each key that the class takes and it leaves out, as transformers has it."""
    values, model_type = resolved.values, resolved.config_class.model_type
    stated = {key: value for key, value in values.items() if value is not None}
    known = {**values, **derived_keys(model_type, values), **stated}
    wanted = (declared - {"model_type", "rope_parameters"}) | {"tie_word_embeddings"}
    gaps = {key: known[key] for key in sorted(wanted & set(known)) if section.get(key) is None}
    filled = {**section, **gaps}
    filled |= rope_for_mlx(values.get("rope_parameters"), section, declared)
    return filled | respelt_keys(model_type, filled, values)
