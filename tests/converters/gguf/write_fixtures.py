"""Have llama.cpp's own converter write a tiny random model of each architecture, as Q8_0.

    PYTHONPATH=tests/support python tests/converters/gguf/write_fixtures.py LLAMA_CPP_CHECKOUT

The weights are first put on Q8_0's grid, so each file holds its model exactly. logits.npz has the
first 32 of transformers' logits for each. Only the tokenizer's step is replaced: the converter
refuses vocabularies that it has not seen.
"""

import sys
import tempfile
from pathlib import Path

import numpy as np
import torch
from packed_layers import pack_experts
from tiny_transformers import save_model, tiny_model, torch_logits

HERE = Path(__file__).parent
SIZES = {"hidden_size": 32, "intermediate_size": 32, "num_attention_heads": 4}
EXPERTS = {"moe_intermediate_size": 32, "shared_expert_intermediate_size": 32}
HYBRID = {"layer_types": ["linear_attention", "full_attention"], "full_attention_interval": 2}
SHORT = {"original_max_position_embeddings": 16}
YARN = {"rope_type": "yarn", "rope_theta": 1e4, "factor": 16.0, **SHORT}
LLAMA3 = {"rope_type": "llama3", "rope_theta": 500.0, "factor": 8.0, **SHORT}
LONG = {"rope_type": "longrope", "rope_theta": 1e4, "original_max_position_embeddings": 64}
GEMMA = {"sliding_window": 8, "query_pre_attn_scalar": 16}
GEMMA4 = {"sliding_window": 8, "global_head_dim": 32, "vocab_size_per_layer_input": 320}
KINDS = ["sliding_attention", "full_attention"]
MODELS = {
    "llama": (
        "llama",
        {"rope_parameters": LLAMA3 | {"low_freq_factor": 1.0, "high_freq_factor": 4.0}},
    ),
    "mistral": ("mistral", {"sliding_window": None, "tie_word_embeddings": True}),
    "mixtral": ("mixtral", {"head_dim": 8}),
    "ministral3": (
        "ministral3",
        {
            "rope_parameters": YARN
            | {"mscale": 1.0, "mscale_all_dim": 1.0, "llama_4_scaling_beta": 0.5}
        },
    ),
    "qwen2": ("qwen2", {"rope_parameters": YARN}),
    "qwen2_moe": ("qwen2_moe", EXPERTS),
    "qwen3": ("qwen3", {}),
    "qwen3_moe": ("qwen3_moe", {"moe_intermediate_size": 32, "norm_topk_prob": True}),
    "qwen3_next": ("qwen3_next", HYBRID | EXPERTS),
    "qwen3_5": ("qwen3_5_text", HYBRID),
    "qwen3_5_moe": ("qwen3_5_moe_text", HYBRID | EXPERTS),
    "gemma": ("gemma", {}),
    "gemma2": ("gemma2", GEMMA | {"sliding_window": 256, "final_logit_softcapping": 3.0}),
    "gemma3": ("gemma3_text", GEMMA | {"num_hidden_layers": 6}),
    "gemma4": (
        "gemma4_text",
        GEMMA4
        | {
            "num_hidden_layers": 4,
            "layer_types": KINDS * 2,
            "num_kv_shared_layers": 2,
            "use_double_wide_mlp": True,
            "hidden_size_per_layer_input": 32,
        },
    ),
    "gemma4_moe": (
        "gemma4_text",
        GEMMA4
        | {
            "layer_types": KINDS,
            "hidden_size_per_layer_input": 0,
            "enable_moe_block": True,
            "top_k_experts": 2,
            "moe_intermediate_size": 32,
            "attention_k_eq_v": True,
            "num_global_key_value_heads": 1,
        },
    ),
    "phi": ("phi", {"num_key_value_heads": 4, "intermediate_size": 128}),
    "phi3": (
        "phi3",
        {
            "original_max_position_embeddings": 64,
            "rope_parameters": LONG
            | {
                "partial_rotary_factor": 0.75,
                "short_factor": [1.0, 1.1, 1.2],
                "long_factor": [1.0, 8.0, 30.0],
            },
        },
    ),
    "phimoe": (
        "phimoe",
        {
            "original_max_position_embeddings": 64,
            "attention_bias": True,
            "lm_head_bias": True,
            "router_jitter_noise": 0.01,
            "rope_parameters": LONG
            | {
                "short_factor": [1.0] * 4,
                "long_factor": [2.0] * 4,
                "short_mscale": (4 / 3) ** 0.5,
                "long_mscale": (4 / 3) ** 0.5,
            },
        },
    ),
    "gpt_oss": ("gpt_oss", {"sliding_window": 8, "rope_parameters": YARN}),
}


def on_the_grid(model, gguf):
    kind = gguf.GGMLQuantizationType.Q8_0
    for weight in model.parameters():
        if weight.ndim > 1 and weight.shape[-1] % 32 == 0:
            weight.data = torch.tensor(
                gguf.dequantize(gguf.quantize(weight.data.numpy(), kind), kind)
            )
    return model


def main(checkout):
    sys.path[:0] = [str(checkout), str(checkout / "gguf-py")]
    import conversion
    import gguf

    text_model, logits = conversion.TextModel, {}
    text_model.get_vocab_base_pre = lambda self, tokenizer: "gpt-2"
    for name, (kind, settings) in MODELS.items():
        model = on_the_grid(tiny_model(kind, **SIZES | settings), gguf)
        with tempfile.TemporaryDirectory() as temporary:
            folder = save_model(model, Path(temporary))
            if kind == "gpt_oss":
                pack_experts(model, folder)
            converter = conversion.get_model_class(type(model).__name__.replace("Phimoe", "PhiMoE"))
            converter.set_vocab = text_model._set_vocab_gpt2
            converter.no_mtp = True
            out = HERE / f"{name}.gguf"
            converter(folder, gguf.LlamaFileType.MOSTLY_Q8_0, out, model_name=name).write()
        logits[name] = torch_logits(model)[0, :, :32]
    np.savez(HERE / "logits.npz", **logits)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
