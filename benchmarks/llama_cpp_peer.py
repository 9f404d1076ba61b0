"""llama.cpp as a peer: GGUF copies of SmolLM2 and Granite, and the timing of pure Q4_0 ones.

Needs gguf, and llama-cpp-python compiled on this machine: a generic build is several times slower.
"""

import ctypes
import json
import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import gguf
import llama_cpp
import mlx.core as mx
import numpy as np


class LlamaCpp:
    """Times the model's steps alone, with no sampling. Rates are in tokens a second."""

    def __init__(self, file: Path, threads: int, flash_attention: bool) -> None:
        self._model = llama_cpp.Llama(
            str(file),
            n_ctx=2560,
            n_threads=threads,
            n_threads_batch=threads,
            flash_attn=flash_attention,
            verbose=False,
        )

    def prefill(self, prompt: Sequence[int]) -> float:
        self._model.reset()
        return self._rate([prompt])

    def decode(self, context: int, tokens: Sequence[int]) -> float:
        """Run `tokens` one at a time, after the first `context` tokens of the last prefill."""
        self._model.n_tokens = context
        return self._rate([[token] for token in tokens])

    def _rate(self, batches: Sequence[Sequence[int]]) -> float:
        start = time.perf_counter()
        for batch in batches:
            self._model.eval(batch)
        return sum(map(len, batches)) / (time.perf_counter() - start)


def build_description() -> str:
    features = llama_cpp.llama_print_system_info().decode().strip(" |")
    return f"llama-cpp-python {llama_cpp.__version__}, {features}"


def write_q4_0(source: Path, output: Path) -> None:
    floats, partial = output.with_suffix(".f16"), output.with_suffix(".partial")
    write_float16(source, floats)
    quantize(floats, partial, "Q4_0", pure=True, importance={})
    floats.unlink()
    partial.replace(output)


def quantize(
    floats: Path, output: Path, kind: str, pure: bool, importance: Mapping[str, np.ndarray]
) -> None:
    """As llama-quantize does. `importance` is each tensor's mean squared input, in float32."""
    options = llama_cpp.llama_model_quantize_default_params()
    options.ftype, options.pure = getattr(llama_cpp, f"LLAMA_FTYPE_MOSTLY_{kind}"), pure
    if importance:
        entries = [
            (name.encode(), np.ctypeslib.as_ctypes(squares), squares.size)
            for name, squares in importance.items()
        ]
        null_terminated = llama_cpp.llama_model_imatrix_data * (len(entries) + 1)
        options.imatrix = null_terminated(*entries)
    if llama_cpp.llama_model_quantize(bytes(floats), bytes(output), ctypes.byref(options)):
        raise SystemExit(f"llama.cpp could not quantize {floats} to {kind}.")


def write_float16(source: Path, output: Path) -> None:
    """`source` is a Hugging Face folder of a Llama or a Granite mixture, with byte-level BPE."""
    config = json.loads((source / "config.json").read_bytes())
    writer = gguf.GGUFWriter(output, config["model_type"])
    _describe_network(writer, config)
    _describe_tokenizer(writer, config, json.loads((source / "tokenizer.json").read_bytes()))
    architecture = gguf.MODEL_ARCH.GRANITE_MOE if _is_mixture(config) else gguf.MODEL_ARCH.LLAMA
    names = gguf.get_tensor_name_map(architecture, config["num_hidden_layers"])
    pairs = config["hidden_size"] // config["num_attention_heads"] // 2
    for name, stored in mx.load(str(source / "model.safetensors")).items():
        is_wide = stored.ndim == 1 or "router" in name
        tensor = np.array(stored.astype(mx.float32 if is_wide else mx.float16))
        if "input_linear" in name:  # each expert's gate, and then its up
            for part, half in zip(("gate", "up"), np.split(tensor, 2, axis=1), strict=True):
                writer.add_tensor(f"blk.{name.split('.')[2]}.ffn_{part}_exps.weight", half.copy())
            continue
        if "q_proj" in name or "k_proj" in name:  # llama.cpp rotates adjacent pairs
            halves = tensor.reshape(-1, 2, pairs, tensor.shape[1])
            tensor = halves.swapaxes(1, 2).reshape(tensor.shape)
        writer.add_tensor(names.get_name(name, try_suffixes=(".weight",)), tensor)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def _is_mixture(config: dict[str, Any]) -> bool:
    return config["model_type"] == "granitemoe"


def _describe_network(writer: gguf.GGUFWriter, config: dict[str, Any]) -> None:
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_head_count(config["num_attention_heads"])
    writer.add_head_count_kv(config["num_key_value_heads"])
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
    writer.add_rope_freq_base(config["rope_theta"])
    if _is_mixture(config):
        writer.add_expert_count(config["num_local_experts"])
        writer.add_expert_used_count(config["num_experts_per_tok"])
        writer.add_attention_scale(config["attention_multiplier"])
        writer.add_embedding_scale(config["embedding_multiplier"])
        writer.add_residual_scale(config["residual_multiplier"])
        writer.add_logit_scale(config["logits_scaling"])


def _describe_tokenizer(
    writer: gguf.GGUFWriter, config: dict[str, Any], tokenizer: dict[str, Any]
) -> None:
    added = {token["content"]: token["id"] for token in tokenizer["added_tokens"]}
    vocabulary, merges = tokenizer["model"]["vocab"] | added, tokenizer["model"]["merges"]
    special = set(added.values())
    kinds = gguf.TokenType
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("refact" if _is_mixture(config) else "smollm")
    writer.add_token_list(sorted(vocabulary, key=vocabulary.get))
    writer.add_token_types(
        [kinds.CONTROL if index in special else kinds.NORMAL for index in range(len(vocabulary))]
    )
    writer.add_token_merges([m if isinstance(m, str) else " ".join(m) for m in merges])
    writer.add_bos_token_id(config["bos_token_id"])
    writer.add_eos_token_id(config["eos_token_id"])
    writer.add_add_bos_token(False)
