"""The sizes of nine published models, and for each the least depth that has every kind of block."""

from dataclasses import dataclass, field
from typing import Any

SLIDING, FULL, LINEAR = "sliding_attention", "full_attention", "linear_attention"


@dataclass(frozen=True)
class Published:
    title: str
    text: dict[str, Any]  # the language model's config, where it differs from transformers' default
    shallow: dict[str, Any]  # changes to that
    outer: dict[str, Any] = field(default_factory=dict)  # of a model that also sees

    def config(self) -> dict[str, Any]:
        text = self.text | {"dtype": "bfloat16"} | self.shallow
        tied = {"tie_word_embeddings": text["tie_word_embeddings"]}
        return self.outer | tied | {"text_config": text} if self.outer else text


def _sizes(kind: str, vocabulary: int, width: int, depth: int, heads: int, kv_heads: int) -> dict:
    return {
        "model_type": kind,
        "vocab_size": vocabulary,
        "hidden_size": width,
        "num_hidden_layers": depth,
        "num_attention_heads": heads,
        "num_key_value_heads": kv_heads,
        "max_position_embeddings": 32768,
        "rms_norm_eps": 1e-6,
        "tie_word_embeddings": kind == "gemma4_text",
    }


def _blocks(*kinds: str) -> dict[str, Any]:
    return {"num_hidden_layers": len(kinds), "layer_types": list(kinds)}


def _tower(depth_key: str, heads_key: str) -> dict[str, int]:
    return {depth_key: 27, heads_key: 16, "hidden_size": 1152, "intermediate_size": 4304}


def _qwen3_5(kind: str, width: int) -> dict[str, Any]:
    tower = _tower("depth", "num_heads") | {"out_hidden_size": width}
    return {"model_type": kind, "vision_config": tower}


_ONE = {"num_hidden_layers": 1}
_QWEN3 = {"head_dim": 128, "rope_theta": 1e6}
_QWEN3_5 = {
    "head_dim": 256, "full_attention_interval": 4, "linear_num_key_heads": 16,
    "linear_key_head_dim": 128, "linear_value_head_dim": 128, "linear_conv_kernel_dim": 4,
    "rope_parameters": {
        "rope_type": "default", "rope_theta": 1e7, "partial_rotary_factor": 0.25,
        "mrope_section": [11, 11, 10], "mrope_interleaved": True,
    },
}  # fmt: skip
_HYBRID = _blocks(LINEAR, FULL) | {"full_attention_interval": 2}
_GEMMA4 = {
    "head_dim": 256, "global_head_dim": 512, "final_logit_softcapping": 30.0,
    "vocab_size_per_layer_input": 262144,
    "rope_parameters": {
        FULL: {"rope_type": "proportional", "rope_theta": 1e6, "partial_rotary_factor": 0.25},
        SLIDING: {"rope_type": "default", "rope_theta": 1e4},
    },
}  # fmt: skip
_YARN = {"beta_fast": 32.0, "beta_slow": 1.0, "original_max_position_embeddings": 4096}

MODELS = {
    "qwen3-8b": Published(
        "Qwen3 8B",
        _sizes("qwen3", 151936, 4096, 36, 32, 8) | _QWEN3 | {"intermediate_size": 12288},
        _ONE,
    ),
    "qwen3-30b": Published(
        "Qwen3 30B-A3B",
        _sizes("qwen3_moe", 151936, 2048, 48, 32, 4) | _QWEN3 | {
            "intermediate_size": 6144, "moe_intermediate_size": 768, "num_experts": 128,
            "num_experts_per_tok": 8, "norm_topk_prob": True, "decoder_sparse_step": 1,
            "mlp_only_layers": [],
        },
        _ONE,
    ),
    "qwen3.5-27b": Published(
        "Qwen3.5 27B",
        _sizes("qwen3_5_text", 248320, 5120, 64, 24, 4) | _QWEN3_5 | {
            "intermediate_size": 17408, "linear_num_value_heads": 48,
        },
        _HYBRID,
        _qwen3_5("qwen3_5", 5120),
    ),
    "qwen3.5-35b": Published(
        "Qwen3.5 35B-A3B",
        _sizes("qwen3_5_moe_text", 248320, 2048, 40, 16, 2) | _QWEN3_5 | {
            "moe_intermediate_size": 512, "shared_expert_intermediate_size": 512,
            "num_experts": 256, "num_experts_per_tok": 8, "linear_num_value_heads": 32,
        },
        _HYBRID,
        _qwen3_5("qwen3_5_moe", 2048),
    ),
    "gemma4-e2b": Published(
        "Gemma 4 E2B",
        _sizes("gemma4_text", 262144, 1536, 35, 8, 1) | _GEMMA4 | _blocks(
            *[*[SLIDING] * 4, FULL] * 7
        ) | {
            "intermediate_size": 6144, "hidden_size_per_layer_input": 256, "sliding_window": 512,
            "num_kv_shared_layers": 20, "use_double_wide_mlp": True,
        },
        _blocks(SLIDING, FULL, SLIDING, FULL) | {"num_kv_shared_layers": 2},
    ),
    "gemma4-26b": Published(
        "Gemma 4 26B-A4B",
        _sizes("gemma4_text", 262144, 2816, 30, 16, 8) | _GEMMA4 | _blocks(
            *[*[SLIDING] * 5, FULL] * 5
        ) | {
            "intermediate_size": 2112, "hidden_size_per_layer_input": 0, "sliding_window": 1024,
            "num_kv_shared_layers": 0, "use_double_wide_mlp": False, "attention_k_eq_v": True,
            "num_global_key_value_heads": 2, "enable_moe_block": True, "num_experts": 128,
            "top_k_experts": 8, "moe_intermediate_size": 704,
        },
        _blocks(SLIDING, FULL),
        {
            "model_type": "gemma4",
            "vision_config": _tower("num_hidden_layers", "num_attention_heads")
            | {"head_dim": 72, "num_key_value_heads": 16, "standardize": True},
        },
    ),
    "gpt-oss-20b": Published(
        "gpt-oss-20b",
        _sizes("gpt_oss", 201088, 2880, 24, 64, 8) | _blocks(*[SLIDING, FULL] * 12) | {
            "head_dim": 64, "intermediate_size": 2880, "num_local_experts": 32,
            "num_experts_per_tok": 4, "sliding_window": 128, "rope_theta": 150000,
            "max_position_embeddings": 131072,
            "rope_scaling": _YARN | {"rope_type": "yarn", "factor": 32.0},
        },
        _blocks(SLIDING, FULL),
    ),
    "llama-70b": Published(
        "Llama 3.1 70B",
        _sizes("llama", 128256, 8192, 80, 64, 8) | {"intermediate_size": 28672, "rope_theta": 5e5},
        _ONE,
    ),
    "deepseek-v3": Published(
        "DeepSeek-V3",
        _sizes("deepseek_v3", 129280, 7168, 61, 128, 128) | {
            "intermediate_size": 18432, "moe_intermediate_size": 2048, "first_k_dense_replace": 3,
            "n_routed_experts": 256, "n_shared_experts": 1, "num_experts_per_tok": 8, "n_group": 8,
            "topk_group": 4, "routed_scaling_factor": 2.5, "kv_lora_rank": 512, "q_lora_rank": 1536,
            "qk_nope_head_dim": 128, "qk_rope_head_dim": 64, "v_head_dim": 128, "rope_theta": 1e4,
            "max_position_embeddings": 163840,
            "rope_scaling": _YARN | {
                "type": "yarn", "factor": 40.0, "mscale": 1.0, "mscale_all_dim": 1.0,
            },
        },
        # One block with all 256 experts is 22 GB.
        {"num_hidden_layers": 2, "first_k_dense_replace": 1, "n_routed_experts": 64},
    ),
}  # fmt: skip
