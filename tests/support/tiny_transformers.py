"""Tiny random models as transformers saves them, and their logits there."""

import numpy as np
import torch
from tiny_checkpoints import EOS, VOCAB, write_tokenizer
from transformers import CONFIG_MAPPING, AutoModelForCausalLM
from transformers.utils import logging

logging.disable_progress_bar()

TOKENS = np.random.RandomState(0).randint(0, 256, (1, 24))
SMALL = dict(  # noqa: C408
    vocab_size=VOCAB, bos_token_id=EOS, eos_token_id=EOS, pad_token_id=None,
    hidden_size=64, n_embd=64, intermediate_size=128, num_hidden_layers=2, n_layer=2,
    num_attention_heads=4, n_head=4, num_key_value_heads=2, head_dim=16,
    max_position_embeddings=256, n_positions=256,
    moe_intermediate_size=64, shared_expert_intermediate_size=64, shared_intermediate_size=64,
    num_experts=4, num_local_experts=4, n_routed_experts=4, num_experts_per_tok=2,
    n_group=1, topk_group=1, first_k_dense_replace=1,
    kv_lora_rank=32, q_lora_rank=32, qk_rope_head_dim=8, qk_nope_head_dim=32, v_head_dim=16,
    linear_key_head_dim=32, linear_value_head_dim=32, linear_num_key_heads=2,
    linear_num_value_heads=4, mamba_n_heads=8, mamba_d_head=16, mamba_d_state=32,
    mamba_chunk_size=16, rotary_dim=8,
)  # fmt: skip


def tiny_config(model_type, **settings):
    config_class = CONFIG_MAPPING[model_type]
    known = config_class.__dataclass_fields__
    small = {key: value for key, value in SMALL.items() if key in known}
    if "kv_lora_rank" in small:
        small = {k: v for k, v in small.items() if k != "head_dim"} | {"num_key_value_heads": 4}
    return config_class(**small | settings)


def randomised(model):
    """Weights large enough for attention, norms and biases to move the logits."""
    generator = torch.Generator().manual_seed(0)
    for name, parameter in model.named_parameters():
        noise = torch.randn(parameter.shape, generator=generator)
        is_matrix = parameter.ndim > 1 and not name.endswith("A_log")
        parameter.data = noise * 0.1 if is_matrix else parameter.data + noise * 0.1
    return model.eval()


def tiny_model(model_type, **settings):
    torch.manual_seed(0)
    config = tiny_config(model_type, **settings)
    return randomised(AutoModelForCausalLM.from_config(config, attn_implementation="eager"))


def save_model(model, folder):
    model.save_pretrained(folder)
    write_tokenizer(folder)
    return folder


def torch_logits(model):
    with torch.no_grad():
        return model(torch.tensor(TOKENS), use_cache=False).logits.float().numpy()
