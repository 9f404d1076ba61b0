"""What single mlx-lm classes need beyond the general rules, each found against transformers."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from mlxq.errors import MlxqError
from mlxq.tensors.checkpoint import LazyTensor

Values = Mapping[str, Any]

# Text-only saves of multimodal models, which mlx-lm runs only inside their wrapper.
WRAPPED_AS = {"qwen3_5_text": "qwen3_5", "qwen3_5_moe_text": "qwen3_5_moe"}
# Where a class has another value built in than transformers' default.
BUILT_IN: dict[str, Values] = {"glm": {"rope_parameters": {"partial_rotary_factor": 1.0}}}
# By these the user accepts a class's own way: see `refuse_known_differences`.
CONSENT_KEYS = {"jamba": {"norm_topk_prob"}}
# Classes that leave out a scale before a tied head; they get a copy of the embedding.
NEVER_TIED = ("minicpm", "minicpm3")

# Keys that a class demands, for what transformers' network has no setting for.
_FIXED: dict[str, Values] = {
    "apertus": {"mlp_bias": False, "post_norm": False, "qk_norm": True},
    "glm_moe_dsa": {"topk_method": "noaux_tc", "scoring_func": "sigmoid", "moe_layer_freq": 1},
    "minimax_m2": {"shared_intermediate_size": 0},
    "solar_open": {"first_k_dense_replace": 0, "intermediate_size": 0},
}
_GRANITE_LAYERS = {"linear_attention": "mamba", "full_attention": "attention"}


def settled_keys(model_type: str, values: Values) -> set[str]:
    """Keys that the class does not read, and that lose nothing at these values."""
    if model_type == "exaone4":
        return {"layer_types"}  # through `respelt_keys`
    if model_type != "llama4_text":
        return set()
    # MobileLLM-R1's class: no experts, as the tensors tell, no chunks and no temperature.
    keys = {"num_experts_per_tok", "num_local_experts", "interleave_moe_layer_step"}
    chunk = values.get("attention_chunk_size") or values["max_position_embeddings"]
    if (
        chunk >= values["max_position_embeddings"]
        or "chunked_attention" not in values["layer_types"]
    ):
        keys |= {"attention_chunk_size", "layer_types"}
    return keys if values.get("attn_temperature_tuning") else keys | {"attn_temperature_tuning"}


def derived_keys(model_type: str, values: Values) -> dict[str, Any]:
    """Keys that mlx-lm asks for and that transformers no longer has, or works out as it runs."""
    width, kinds = values.get("hidden_size"), values.get("layer_types") or []
    derived = {"n_ctx": values.get("n_positions"), "block_dim": width, **_FIXED.get(model_type, {})}
    if width and (heads := values.get("num_attention_heads")):
        derived["head_dim"] = values.get("head_dim") or width // heads
    if "head_dim" in derived and "rope_theta" in (rope := values.get("rope_parameters") or {}):
        share = rope.get("partial_rotary_factor") or 1.0
        derived |= {"rotary_dim": int(derived["head_dim"] * share), "partial_rotary_factor": share}
    if width:
        derived |= {"n_inner": 4 * width}
    if width and values.get("expand"):
        derived["intermediate_size"] = width * values["expand"]
    if kinds:
        period = [*kinds, "full_attention"].index("full_attention") + 1
        derived |= {"sliding_window_pattern": period, "full_attention_interval": period}
    if blocks := values.get("mlp_layer_types"):
        derived["is_moe_layer"] = [kind == "sparse" for kind in blocks]
    for layer in (values.get("per_layer_config") or {}).values():  # Gemma 4's full layers
        derived["global_head_dim"] = layer.get("head_dim")
        derived["num_global_key_value_heads"] = layer.get("num_key_value_heads")
    return {key: value for key, value in derived.items() if value is not None}


def respelt_keys(model_type: str, section: Values, values: Values) -> dict[str, Any]:
    """Keys that the class takes in another form than transformers writes them."""
    kinds, unscaled = values.get("layer_types") or [], not section.get("rope_scaling")
    match model_type:
        case "granitemoehybrid":
            return {
                "layer_types": [_GRANITE_LAYERS.get(kind, kind) for kind in kinds],
                "position_embedding_type": values.get("position_embedding_type") or "nope",
            }
        case "exaone4" if not isinstance(section.get("sliding_window_pattern"), str):
            letters = "".join("L" if kind == "sliding_attention" else "G" for kind in kinds)
            return {"sliding_window_pattern": letters if "L" in letters else None}
        case "deepseek_v2" | "minicpm3" if unscaled:  # they fail without one, so scale by 1
            length = {"original_max_position_embeddings": values["max_position_embeddings"]}
            theta = {"rope_theta": section["rope_theta"]}
            return {"rope_scaling": {"rope_type": "default", "factor": 1.0} | length | theta}
    return {}


def refuse_known_differences(
    config: Values, tensors: Mapping[str, LazyTensor], where: Path, settings: Values
) -> None:
    """Refuse the models for which a class reads every key and still computes something else.

    `settings` are the keys of --set, by which the user can ask for the class's way.
    """
    difference, consent = None, ""
    match config["model_type"]:
        case "gpt_bigcode" if not config.get("multi_query"):
            difference = "with multi_query off, it splits c_attn in another order"
        case "jamba" if config.get("num_experts") != config.get("num_experts_per_tok"):
            if config.get("num_experts") != 1 and settings.get("norm_topk_prob") is not True:
                difference = "it rescales the weights of the chosen experts to add up to 1"
                consent = anyway("norm_topk_prob=true")
        case "ernie4_5_moe" if settings.get("moe_use_aux_free") is not False:
            biases = (t for name, t in tensors.items() if name.endswith("e_score_correction_bias"))
            if any(bias.load().any().item() for bias in biases):
                difference = "it drops the router's e_score_correction_bias"
                consent = anyway("moe_use_aux_free=false")
    if difference:
        raise MlxqError(
            f"{where}: mlx-lm's {config['model_type']} class does not compute what transformers "
            f"does: {difference}.{consent}"
        )


def anyway(setting: str) -> str:
    return f" To convert it anyway, as mlx-lm would, add --set {setting}."
