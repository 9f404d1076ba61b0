"""The model that a weight manifest's index.json describes: its config, and the tensors it needs."""

from collections.abc import Mapping
from typing import Any

from mlxq import limits
from mlxq.converters.fields import Fields
from mlxq.converters.survey import layer_count
from mlxq.errors import MlxqError

Shapes = Mapping[str, tuple[int, ...]]

_QK_NORMS = ("self_attn.q_norm.weight", "self_attn.k_norm.weight")
_SANDWICH = ("pre_feedforward_layernorm.weight", "post_feedforward_layernorm.weight")
_EVERY_LAYER = (
    *(f"self_attn.{role}_proj.weight" for role in "qkvo"),
    *(f"mlp.{role}_proj.weight" for role in ("gate", "up", "down")),
    *("input_layernorm.weight", "post_attention_layernorm.weight"),
)
# The networks that index.json describes fully, and what each adds to Llama's layer.
_NETWORKS = {
    "llama": (),
    "mistral": (),
    "qwen2": tuple(f"self_attn.{role}_proj.bias" for role in "qkv"),
    "qwen3": _QK_NORMS,
    "gemma3_text": (*_QK_NORMS, *_SANDWICH),
    "gemma4_text": (*_QK_NORMS, *_SANDWICH, "layer_scalar"),
}
_PER_LAYER_INPUTS = (
    "embed_tokens_per_layer.weight",
    "per_layer_model_projection.weight",
    "per_layer_projection_norm.weight",
)
_PER_LAYER_GATE = (
    "per_layer_input_gate.weight",
    "per_layer_projection.weight",
    "post_per_layer_input_norm.weight",
)


def stated_config(index: Fields, shapes: Shapes) -> dict[str, Any]:
    """What index.json says, under transformers' keys."""
    model = index.inner("model_config")
    kind = model.text("model_type", index.text("family", ""))
    kind = f"{kind}_text" if kind in ("gemma3", "gemma4") else kind
    config = {
        "model_type": kind,
        "hidden_size": index.count("hidden_size"),
        "intermediate_size": index.count("intermediate_size"),
        "num_hidden_layers": index.count("num_layers", most=limits.LAYER_COUNT),
        "vocab_size": index.count("vocab_size"),
        "num_attention_heads": model.count("num_q_heads"),
        "num_key_value_heads": model.count("num_kv_heads"),
        "head_dim": model.count("head_dim"),
        "rope_theta": model.number("rope_base"),
        "tie_word_embeddings": model.flag("tie_word_embeddings", "lm_head.weight" not in shapes),
    }
    if model.has("norm_eps"):
        config["rms_norm_eps"] = model.number("norm_eps")
    same = ["sliding_window", "layer_types", "rope_scaling", "final_logit_softcapping"]
    if kind == "gemma3_text":
        same += ["query_pre_attn_scalar", "sliding_window_pattern"]
        config["rope_local_base_freq"] = model.number("rope_local_base", 10000)
    config |= {key: model.values[key] for key in same if model.has(key)}
    if kind == "mistral":
        config.setdefault("sliding_window", None)  # or transformers' default would give it one
    if kind.startswith("qwen"):
        config.pop("sliding_window", None)  # stated by every Qwen, and used by none
    if kind == "gemma4_text":
        config |= _gemma4(model, config, shapes)
        del config["rope_theta"]
    return config


def guessed_config(shapes: Shapes) -> dict[str, Any]:
    """Return what a manifest shows without its index, which is enough to tell what it lacks."""
    layers = min(layer_count(shapes), limits.LAYER_COUNT)
    kinds = {key.split(".", 2)[-1] for key in shapes}
    kind = max(
        (name for name, extra in _NETWORKS.items() if kinds >= set(extra)),
        key=lambda name: len(_NETWORKS[name]),
    )
    config: dict[str, Any] = {"model_type": kind, "num_hidden_layers": layers}
    if len(norm := shapes.get("norm.weight", ())) == 1:
        config["hidden_size"] = norm[0]
    head_sizes = {shape for key, shape in shapes.items() if key.endswith(_QK_NORMS[0])}
    if kind == "gemma3_text" and len(head_sizes) > 1:
        # Only Gemma 4 has two head sizes, and only its two small models have per-layer inputs.
        small = config.get("hidden_size", 0) <= 2560
        config |= {"model_type": "gemma4_text", "hidden_size_per_layer_input": 256 * small}
    return config


def missing_keys(config: Mapping[str, Any], shapes: Shapes) -> tuple[str, ...]:
    per_layer_inputs = bool(config.get("hidden_size_per_layer_input"))
    needed = ["embed_tokens.weight", "norm.weight", *_PER_LAYER_INPUTS * per_layer_inputs]
    needed += [] if config.get("tie_word_embeddings", True) else ["lm_head.weight"]
    kinds = (*_EVERY_LAYER, *_NETWORKS.get(config["model_type"], ()))
    kinds += _PER_LAYER_GATE * per_layer_inputs
    for layer in range(config["num_hidden_layers"]):
        unused = _unused_in_layer(config, layer)
        needed += [f"layers.{layer}.{kind}" for kind in kinds if not kind.startswith(unused)]
    return tuple(key for key in needed if key not in shapes)


def assumed_config(index: Fields, config: Mapping[str, Any]) -> dict[str, Any]:
    """The usual value of each key that the network needs and index.json does not have."""
    kind = config["model_type"]
    if kind not in _NETWORKS or index.inner("model_config").has("moe"):
        raise MlxqError(
            f"{index.file} does not say enough to build a {kind} model. "
            "Add --base SOURCE, to take the config from the original model."
        )
    usual: dict[str, Any] = {
        "rms_norm_eps": 1e-5 if kind in ("llama", "mistral") else 1e-6,
        "max_position_embeddings": 131072 if kind == "gemma4_text" else 8192,
    }
    if kind == "gemma4_text":
        usual["final_logit_softcapping"] = 30.0
    else:
        usual["rope_scaling"] = None
    if kind == "gemma3_text":
        usual["query_pre_attn_scalar"] = config["head_dim"]
    return {key: value for key, value in usual.items() if key not in config}


def _gemma4(model: Fields, config: Mapping[str, Any], shapes: Shapes) -> dict[str, Any]:
    def count_or_zero(key: str) -> int:
        return model.count(key) if model.values.get(key) else 0

    layers, period = config["num_hidden_layers"], model.count("sliding_window_pattern", 6)
    pattern = ["sliding_attention" if (n + 1) % period else "full_attention" for n in range(layers)]
    layer_types = config.get("layer_types", pattern)
    if not isinstance(layer_types, list) or len(layer_types) != layers:
        raise MlxqError(f"{model.file}: layer_types must name each of its {layers} layers.")
    widest = shapes.get(f"layers.{layers - 1}.mlp.up_proj.weight", ())[:1]
    table = shapes.get(_PER_LAYER_INPUTS[0]) or (config["vocab_size"],)
    return {
        "layer_types": layer_types,
        "global_head_dim": model.count("global_head_dim", config["head_dim"]),
        "num_global_key_value_heads": count_or_zero("num_global_kv_heads") or None,
        "attention_k_eq_v": model.flag("attention_k_eq_v", False),
        "num_kv_shared_layers": count_or_zero("num_kv_shared_layers"),
        "hidden_size_per_layer_input": count_or_zero("per_layer_embed_dim"),
        "vocab_size_per_layer_input": table[0],
        "use_double_wide_mlp": widest == (2 * config["intermediate_size"],),
        "rope_parameters": {
            "full_attention": {
                "rope_type": "proportional",
                "rope_theta": config["rope_theta"],
                "partial_rotary_factor": model.number("partial_rotary_factor", 0.25),
            },
            "sliding_attention": {
                "rope_type": "default",
                "rope_theta": model.number("rope_local_base", 10000),
            },
        },
    }


def _unused_in_layer(config: Mapping[str, Any], layer: int) -> tuple[str, ...]:
    if layer >= config["num_hidden_layers"] - config.get("num_kv_shared_layers", 0):
        return ("self_attn.k_", "self_attn.v_")
    shares = config.get("attention_k_eq_v") and config["layer_types"][layer] == "full_attention"
    return ("self_attn.v_",) if shares else ()
