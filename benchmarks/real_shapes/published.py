"""The sizes of published models, and for each the least depth that has every kind of block."""

from dataclasses import dataclass, field
from typing import Any

_UNTIED = {"tie_word_embeddings": False}


@dataclass(frozen=True)
class Published:
    title: str
    text: dict[str, Any]  # the language model's config, where it differs from transformers' default
    shallow: dict[str, Any]  # changes to that
    outer: dict[str, Any] = field(default_factory=dict)  # of a vision model

    def config(self) -> dict[str, Any]:
        text = self.text | {"dtype": "bfloat16"} | self.shallow | _UNTIED
        return (self.outer | {"text_config": text} if self.outer else text) | _UNTIED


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
    }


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
_HYBRID = {
    "num_hidden_layers": 2, "layer_types": ["linear_attention", "full_attention"],
    "full_attention_interval": 2,
}  # fmt: skip
_TOWER = {"depth": 27, "num_heads": 16, "hidden_size": 1152, "intermediate_size": 4304}

MODELS = {
    "qwen3-8b": Published(
        "Qwen3 8B",
        _sizes("qwen3", 151936, 4096, 36, 32, 8) | _QWEN3 | {"intermediate_size": 12288},
        _ONE,
    ),
    "qwen3.5-35b": Published(
        "Qwen3.5 35B-A3B",
        _sizes("qwen3_5_moe_text", 248320, 2048, 40, 16, 2) | _QWEN3_5 | {
            "moe_intermediate_size": 512, "shared_expert_intermediate_size": 512,
            "num_experts": 256, "num_experts_per_tok": 8, "linear_num_value_heads": 32,
        },
        _HYBRID,
        {"model_type": "qwen3_5_moe", "vision_config": _TOWER | {"out_hidden_size": 2048}},
    ),
    "llama-70b": Published(
        "Llama 3.1 70B",
        _sizes("llama", 128256, 8192, 80, 64, 8) | {"intermediate_size": 28672, "rope_theta": 5e5},
        _ONE,
    ),
}  # fmt: skip
