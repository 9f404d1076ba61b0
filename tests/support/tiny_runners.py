"""Tiny MLX folders to generate from, and mlxq's answers from them."""

import importlib

import mlx.core as mx
import numpy as np
from mlx.utils import tree_flatten
from tiny_checkpoints import (
    EMBED,
    EOS,
    HEAD,
    VOCAB,
    llama,
    save,
    update_json,
    write_json,
    write_tokenizer,
)

_SIZES = {
    "hidden_size": 64,
    "intermediate_size": 64,
    "num_hidden_layers": 4,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "head_dim": 32,
    "vocab_size": VOCAB,
    "rms_norm_eps": 1e-5,
    "rope_theta": 1e4,
    "max_position_embeddings": 1024,
    "tie_word_embeddings": False,
}
# One for each kind of cache: plain, sliding window, recurrent, and a mix of the first and last.
ARCHITECTURES = {
    "llama": {},
    "gemma3_text": {"sliding_window": 12, "sliding_window_pattern": 2, "query_pre_attn_scalar": 32},
    "mamba": {
        "state_size": 4,
        "conv_kernel": 4,
        "use_bias": False,
        "use_conv_bias": True,
        "time_step_rank": 4,
        "num_hidden_layers": 2,
    },
    "lfm2": {
        "norm_eps": 1e-5,
        "conv_bias": False,
        "conv_L_cache": 3,
        "block_dim": 64,
        "block_ff_dim": 64,
        "block_multiple_of": 32,
        "block_ffn_dim_multiplier": 1,
        "block_auto_adjust_ff_dim": False,
        "full_attn_idxs": [1, 3],
    },
}
CHAT_TEMPLATE = (
    "{{ bos_token }}{% for m in messages %}<|extra_1|>{{ m.role }}\n{{ m.content }}<|extra_2|>\n"
    "{% endfor %}{% if add_generation_prompt %}<|extra_1|>assistant\n{% endif %}"
)
BOS, TURN_END = EOS + 1, EOS + 3


def random_folder(folder, model_type="llama", seed=0, dtype=mx.float32, **config):
    """A model of mlx-lm's own class, whose every token depends on all of those before it."""
    config = _SIZES | ARCHITECTURES.get(model_type, {}) | config | {"model_type": model_type}
    module = importlib.import_module(f"mlx_lm.models.{model_type}")
    rng = np.random.default_rng(seed)
    weights = {}
    for name, value in tree_flatten(module.Model(module.ModelArgs.from_dict(config)).parameters()):
        if value.ndim > 1 and "A_log" not in name:
            spread = 0.02 if "embed" in name else 1.5 / np.sqrt(value.size / len(value))
            value = mx.array(rng.normal(0, spread, value.shape))
        elif name.endswith("bias"):
            value = mx.array(rng.normal(0, 0.1, value.shape))
        weights[name] = value.astype(dtype)
    folder.mkdir()
    mx.save_safetensors(str(folder / "model.safetensors"), weights)
    write_json(folder / "config.json", config)
    write_tokenizer(folder)
    return folder


def reciting_folder(folder, tokens):
    """A Llama that follows each of `tokens`, which must all differ, with the next."""
    config, weights = llama()
    weights[HEAD] = np.zeros_like(weights[HEAD])
    weights[HEAD][list(tokens[1:])] = weights[EMBED][list(tokens[:-1])]
    save(folder, (config, weights))
    return folder


def add_chat_template(folder, template=CHAT_TEMPLATE):
    """Also makes the tokenizer add a BOS, as Llama's does."""
    from tokenizers import Tokenizer, processors

    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    tokenizer.post_processor = processors.TemplateProcessing(
        single="<|extra_0|> $A", special_tokens=[("<|extra_0|>", BOS)]
    )
    tokenizer.save(str(folder / "tokenizer.json"))
    update_json(folder / "tokenizer_config.json", bos_token="<|extra_0|>")
    (folder / "chat_template.jinja").write_text(template)
    return folder


def our_tokens(model, prompt, listener=None, **options):
    from mlxq.listener import Listener
    from mlxq.runtime.generation import Generation
    from mlxq.runtime.options import GenerationOptions
    from mlxq.runtime.prompts import Prompt

    endless = Prompt(list(prompt), frozenset())
    generation = Generation(model, endless, GenerationOptions(**options), listener or Listener())
    "".join(generation.pieces())
    return generation.tokens
