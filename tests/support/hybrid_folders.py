"""Tiny random folders with the kinds of block that today's large models have."""

from tiny_checkpoints import VOCAB
from tiny_runners import random_folder

SLIDING, FULL = "sliding_attention", "full_attention"
_EXPERTS = {"num_experts_per_tok": 2, "moe_intermediate_size": 64}
_LATENT = _EXPERTS | {
    "kv_lora_rank": 32, "q_lora_rank": 32, "qk_rope_head_dim": 8, "qk_nope_head_dim": 32,
    "v_head_dim": 16, "num_key_value_heads": 2, "first_k_dense_replace": 1, "num_hidden_layers": 2,
    "n_routed_experts": 4, "n_shared_experts": 1, "n_group": 1, "topk_group": 1,
}  # fmt: skip
_INDEXER = {"index_n_heads": 2, "index_head_dim": 32}
HYBRIDS = {
    "llama": {"num_hidden_layers": 2},
    "mamba": {},
    "qwen3_5_moe": _EXPERTS | {
        "num_hidden_layers": 2, "full_attention_interval": 2, "num_experts": 4,
        "shared_expert_intermediate_size": 64, "linear_num_key_heads": 1,
        "linear_num_value_heads": 2, "linear_key_head_dim": 32, "linear_value_head_dim": 32,
    },
    # Its last two blocks take the keys and values of its first two, and each has its own table.
    "gemma4_text": {
        "layer_types": [SLIDING, FULL] * 2, "num_kv_shared_layers": 2, "global_head_dim": 32,
        "vocab_size_per_layer_input": VOCAB, "hidden_size_per_layer_input": 32, "sliding_window": 8,
        "tie_word_embeddings": True, "use_double_wide_mlp": True,
    },
    "deepseek_v3": _LATENT,
    "deepseek_v32": _LATENT | _INDEXER,
    # Its blocks hand things on by changing a dictionary and a cache.
    "deepseek_v41": _EXPERTS | _INDEXER | {
        "num_hidden_layers": 3, "q_lora_rank": 32, "qk_rope_head_dim": 8, "o_groups": 2,
        "o_lora_rank": 32, "n_routed_experts": 4, "sliding_window": 8, "compress_ratios": [0, 2, 2],
        "kv_source_layer_ids": [1], "index_source_layer_ids": [1], "index_topk": 4,
        "hc_sinkhorn_iters": 2,
    },
}  # fmt: skip


def hybrid_folder(folder, model_type, **config):
    return random_folder(folder, model_type, **HYBRIDS[model_type] | config)
