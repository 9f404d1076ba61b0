"""Mistral's own layout: consolidated.safetensors, params.json and tekken.json."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from mlxq import limits
from mlxq.converters.architectures.config_translation import translated
from mlxq.converters.architectures.stop_tokens import with_stop_tokens
from mlxq.converters.containers import side_files
from mlxq.converters.fields import Fields, refuse_other_settings, refuse_unknown_keys
from mlxq.converters.formats import meta_layout
from mlxq.converters.formats.meta_chat import chat_template
from mlxq.converters.formats.meta_layout import OUTPUT, LlamaSizes
from mlxq.converters.formats.tokenizer_search import find_tokenizer
from mlxq.converters.quantized.expand import warn_of_expanding
from mlxq.converters.quantized.scaled_floats import expand_fp8, is_fp8
from mlxq.converters.source_files import Source
from mlxq.converters.tokenizers.conversion import special_ids
from mlxq.errors import MlxqError
from mlxq.files.mlx_folder import GENERATION_CONFIG
from mlxq.files.textfiles import read_json_object
from mlxq.tensors.checkpoint import Checkpoint, LazyTensor

Tensors = dict[str, LazyTensor]

FAMILY = "Mistral"
_READ = (
    *("dim", "n_layers", "head_dim", "hidden_dim", "n_heads", "n_kv_heads", "vocab_size"),
    *("norm_eps", "rope_theta", "max_seq_len", "max_position_embeddings", "sliding_window"),
    *("tied_embeddings", "moe", "yarn", "llama_4_scaling"),
)
_HARMLESS = (
    *("vision_encoder", "multimodal", "quantization", "use_biases", "causal", "model_type"),
    *("multiple_of", "ffn_dim_multiplier", "max_batch_size", "dropout"),
)
_TOWERS = (
    *("vision_encoder.", "vision_language_adapter.", "patch_merger.", "pre_mm_projector_norm."),
    "mm_whisper_embeddings.",
)
_OF_EXPERTS = re.compile(r"layers\.(\d+)\.feed_forward\.(gate|experts\.\d+\.w[123])\.weight")


def recognises(source: Source) -> bool:
    """Meta's params.json never gives the sizes of both a head and the MLP."""
    if not (path := _params_file(source)).is_file() or any(source.folder.glob("consolidated.01.*")):
        return False
    if not meta_layout.has_meta_names(source.tensors):
        return False
    stated = read_json_object(path)
    return {"head_dim", "hidden_dim"} <= stated.keys() and "use_scaled_rope" not in stated


def read(source: Source) -> Checkpoint:
    refuse_other_settings(source, _READ)
    path = _params_file(source)
    params = Fields(source.with_settings(read_json_object(path)), path)
    known = (*_READ, *_HARMLESS)
    refuse_unknown_keys(
        path, [key for key, value in params.values.items() if value and key not in known]
    )
    tensors = _language_model(source)
    sizes = LlamaSizes(
        width=params.count("dim"),
        hidden=params.count("hidden_dim"),
        layers=params.count("n_layers", most=limits.LAYER_COUNT),
        heads=params.count("n_heads"),
        kv_heads=params.count("n_kv_heads", params.count("n_heads")),
        vocabulary=params.count("vocab_size"),
        context=params.count("max_position_embeddings", params.count("max_seq_len", 32768)),
        tied=params.flag("tied_embeddings", False) and OUTPUT not in tensors,
        own_head_size=params.count("head_dim"),
        has_mlp=not params.has("moe"),
    )
    sizes.check(path)
    experts = {
        f"model.layers.{match[1]}.block_sparse_moe.{match[2]}.weight": tensors.pop(match[0])
        for match in map(_OF_EXPERTS.fullmatch, list(tensors))
        if match and params.has("moe")
    }
    converted = meta_layout.to_hugging_face(tensors, sizes, source.folder) | experts
    files = find_tokenizer(source, sizes.vocabulary)
    beside = side_files.tokenizer_files(source.folder)
    files = {name: data for name, data in beside.items() if "chat_template" in name} | files
    files |= chat_template(source, files)
    if not side_files.has_chat_template(files):
        source.listener.note(
            f"{source.folder} has no chat template. If the model is for chat, put its "
            "chat_template.jinja there."
        )
    if (generation := source.folder / GENERATION_CONFIG).exists():
        files[generation.name] = side_files.readable(generation)
    config = with_stop_tokens(_config(params, sizes) | special_ids(files), files, path)
    config = translated(config, path, source.listener)
    return Checkpoint(FAMILY, config, converted, files, source.origin(source.weights.files))


def _params_file(source: Source) -> Path:
    return source.options.config or source.folder / "params.json"


def _language_model(source: Source) -> Tensors:
    stored = meta_layout.without_buffers(source.tensors)
    tensors = {
        name.replace(".qscale_weight", ".weight_scale"): tensor
        for name, tensor in stored.items()
        if not (
            name.startswith(_TOWERS) or name.endswith((".qscale_act", ".fake_quantizer.qscale"))
        )
    }
    if any(name.startswith(_TOWERS) for name in stored) and not source.options.text_only:
        raise MlxqError(
            f"{source.path} has towers for pictures or sound, which mlxq does not read in "
            "Mistral's layout. Convert the model's Hugging Face form, or add --text-only."
        )
    if not any(map(is_fp8, tensors.values())):
        return tensors
    warn_of_expanding(source, "FP8")
    return expand_fp8(tensors, {"quant_method": "fp8"})


def _config(params: Fields, sizes: LlamaSizes) -> dict[str, Any]:
    theta = params.number("rope_theta", 10000)
    config = sizes.config(params.number("norm_eps", 1e-5), theta) | {
        "architectures": ["MistralForCausalLM"],
        "model_type": "mistral",
        "head_dim": sizes.head_size,
        "sliding_window": params.values.get("sliding_window"),
    }
    if isinstance(windows := config["sliding_window"], list):
        config |= _by_turns(windows, sizes.layers, params.file)
    if params.has("moe"):
        moe = params.inner("moe")
        config |= {
            "architectures": ["MixtralForCausalLM"],
            "model_type": "mixtral",
            "num_local_experts": moe.count("num_experts", most=limits.EXPERT_COUNT),
            "num_experts_per_tok": moe.count("num_experts_per_tok"),
        }
    rope: dict[str, Any] = {"rope_type": "default"}
    if params.has("yarn"):
        rope = _yarn(params.inner("yarn"))
    if params.has("llama_4_scaling"):
        scaling = params.inner("llama_4_scaling")
        length = scaling.count("original_max_position_embeddings")
        if rope.setdefault("original_max_position_embeddings", length) != length:
            raise MlxqError(f"{params.file}: yarn and llama_4_scaling start at different lengths.")
        rope["llama_4_scaling_beta"] = scaling.number("beta")
        config |= {"architectures": ["Ministral3ForCausalLM"], "model_type": "ministral3"}
    return config | {"rope_parameters": rope | {"rope_theta": theta}}


def _yarn(yarn: Fields) -> dict[str, Any]:
    unscaled = {} if yarn.flag("apply_scale", True) else {"mscale": 1.0, "mscale_all_dim": 1.0}
    return unscaled | {
        "rope_type": "yarn",
        "factor": yarn.number("factor"),
        "original_max_position_embeddings": yarn.count("original_max_position_embeddings"),
        "beta_fast": yarn.number("beta", 32),
        "beta_slow": yarn.number("alpha", 1),
    }


def _by_turns(windows: list[Any], layers: int, file: Path) -> Mapping[str, Any]:
    """Return the settings for windows that the layers take in turn, None being the whole text."""
    sizes = [size for size in windows if size is not None]
    if not sizes or any(size != sizes[0] for size in sizes):
        raise MlxqError(f"{file}: mlx-lm cannot give layers sliding windows of different sizes.")
    turns = (windows[layer % len(windows)] for layer in range(layers))
    kinds = ["sliding_attention" if size else "full_attention" for size in turns]
    return {
        "sliding_window": sizes[0],
        "layer_types": kinds,
    }
