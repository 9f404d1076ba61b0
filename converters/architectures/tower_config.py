"""A multimodal model's config, as mlx-vlm needs it or without its towers."""

import re
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from transformers import CONFIG_MAPPING

from mlxq.converters.architectures.class_sources import declared_keys, used_by_classes
from mlxq.converters.architectures.transformers_config import resolve
from mlxq.errors import MlxqError
from mlxq.models import mlx_vlm_bridge
from mlxq.models.corrections.vision import correct_activation
from mlxq.models.mlx_lm_bridge import is_in_mlx_lm, model_classes
from mlxq.tensors.checkpoint import LazyTensor

Values = Mapping[str, Any]

_OF_TOWERS = re.compile(r".*(vision|image|video|audio).*|mm_.*|(boi|eoi|boa|eoa)_token_.*")
_LANGUAGE_TENSOR = re.compile(
    r"(?:model\.)?(?:text|language)_model\.(?:model\.)?(.*)|(lm_head\..*)"
)
_FLAT_TYPES = ("qwen2_vl", "qwen2_5_vl")  # mlx-vlm reads their text's settings at the top level
# Sizes show in the tensors' shapes. These change the arithmetic and nothing else.
_OF_ARITHMETIC = re.compile(r".*(_act|activation|_eps|theta)")
_FIXED_IN_MLX_VLM = {("pixtral", "hidden_act"): "silu"}  # where that is not transformers' default


def for_mlx_vlm(config: Values) -> dict[str, Any]:
    """Return `config` with each key that mlx-vlm takes and it leaves out, as transformers has it.

    mlx-vlm's own defaults often differ, and it would use them without a word.
    """
    known: Values = {}
    if config["model_type"] in CONFIG_MAPPING:
        with suppress(Exception):  # its checks raise many kinds; mlx-vlm then has its own say
            known = resolve(CONFIG_MAPPING[config["model_type"]], config).values
    filled = {**config, "vision_config": dict(config["vision_config"])}
    for name, declared in mlx_vlm_bridge.declared_keys(config).items():
        if not name:
            filled |= _gaps(config, known, declared)
            if "audio_config" in declared:  # unless it is null, mlx-vlm expects an audio tower
                filled.setdefault("audio_config", None)
        elif isinstance(section := config.get(name), dict):
            outer = {key: value for key, value in known.items() if key.startswith("mm_")}
            filled[name] = section | _gaps(section, outer | (known.get(name) or {}), declared)
    if config["model_type"] in _FLAT_TYPES and isinstance(text := filled.get("text_config"), dict):
        taken = mlx_vlm_bridge.declared_keys(config)["text_config"] - {"model_type"}
        filled |= {key: value for key, value in text.items() if key in taken}
        if isinstance(scaling := filled.get("rope_scaling"), dict):
            filled["rope_scaling"] = {"type": scaling.get("rope_type")} | scaling
    tower = filled["vision_config"]
    if str(tower.get("model_type")).startswith("qwen"):  # as published; transformers renames it
        tower["model_type"] = str(tower["model_type"]).removesuffix("_vision")
    return filled


def towers_for(config: Values) -> mlx_vlm_bridge.Towers:
    """Return mlx-vlm's model with the config's activations, or refuse a setting that it lacks."""
    towers = mlx_vlm_bridge.build_towers(config)
    for key, (value, built_in) in _ignored_settings(config, towers).items():
        if not correct_activation(towers, key, value):
            raise MlxqError(
                f"The config has {key} = {value!r:.40}, which mlx-vlm ignores, so it would see "
                f"differently. `mlxq convert --set {key}={built_in}` accepts that."
            )
    return towers


def _ignored_settings(config: Values, towers: mlx_vlm_bridge.Towers) -> dict[str, Any]:
    """Return the stated and the built-in value of each setting that mlx-vlm would get wrong."""
    if config["model_type"] not in CONFIG_MAPPING:
        return {}
    usual = resolve(CONFIG_MAPPING[config["model_type"]], {}).values
    read, tower = used_by_classes(towers.classes), config["vision_config"]
    sections = {"": (config, usual), "vision_config.": (tower, usual.get("vision_config") or {})}
    return {
        prefix + key: (value, built_in)
        for prefix, (stated, defaults) in sections.items()
        for key, value in stated.items()
        if _OF_ARITHMETIC.fullmatch(key) and key in defaults.keys() - read
        for built_in in [_FIXED_IN_MLX_VLM.get((stated.get("model_type"), key), defaults[key])]
        if value != built_in
    }


def _gaps(section: Values, known: Values, declared: set[str]) -> dict[str, Any]:
    rope = known.get("rope_parameters") or {}
    rope = rope.get("full_attention") or rope
    theta = rope.get("rope_theta")
    derived = {"rope_theta": theta, "rope_global_base_freq": theta}
    if "mrope_section" in rope:
        derived["rope_scaling"] = {key: rope[key] for key in rope if key != "rope_theta"}
    if known.get("patch_size") and known.get("pooling_kernel_size"):
        derived["model_patch_size"] = known["patch_size"] * known["pooling_kernel_size"]
    values = derived | {key: value for key, value in known.items() if value is not None}
    return {
        key: values[key]
        for key in sorted(declared)
        if section.get(key) is None and values.get(key) is not None and not key.endswith("_config")
    }


def without_towers(config: Values) -> dict[str, Any]:
    """Return a config that claims no vision or audio, as far as mlx-lm's class allows."""
    has_towers = mlx_vlm_bridge.claims_vision(config) or config.get("audio_config")
    if not has_towers or "model_file" in config:
        return dict(config)
    needed = declared_keys(model_classes(config)[1])
    return {k: v for k, v in config.items() if k in needed or not _OF_TOWERS.fullmatch(k)}


def language_part(
    config: Values, tensors: Mapping[str, LazyTensor], where: Path
) -> tuple[dict[str, Any], dict[str, LazyTensor]]:
    """Return the language model inside a type that mlx-lm lacks, as a model of its own."""
    section = config.get("text_config")
    if not (isinstance(section, dict) and is_in_mlx_lm(section.get("model_type"))):
        raise MlxqError(
            f"{where}: mlx-lm runs neither {config['model_type']} nor its language model, "
            "so that cannot be had without the towers."
        )
    shared = ("bos_token_id", "eos_token_id", "tie_word_embeddings")
    own = {key: value for key, value in section.items() if key != "architectures"}
    renamed = {}
    for name, tensor in tensors.items():
        if match := _LANGUAGE_TENSOR.fullmatch(name):
            inner = match[1] or match[2]
            renamed[inner if inner.startswith("lm_head.") else f"model.{inner}"] = tensor
    return own | {key: config[key] for key in shared if config.get(key) is not None}, renamed
