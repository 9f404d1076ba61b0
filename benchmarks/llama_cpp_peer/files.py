"""GGUF copies of SmolLM2 and Granite, quantized by llama.cpp and read back for the judge."""

import ctypes
import json
from pathlib import Path
from typing import Any
from unittest import mock

import gguf
import llama_cpp
import mlx.core as mx
import mlx.nn as nn
import numpy as np
from mlx.utils import tree_flatten
from mlx_lm.models.switch_layers import SwitchLinear
from mlx_lm.utils import load_model

from benchmarks import judge
from benchmarks.blas import NumPyProducts
from benchmarks.work import MODELS, Figures, Work, source_folder

_IMATRIX_WINDOWS = 16, 256


def prepare(work: Work, model: str) -> Figures:
    """Write the float16 file and the importance matrix that `quantize` reads."""
    network, config = load_model(source := source_folder(model))
    _write_float16(network, config, source, work.path(model, "f16.gguf"))
    text = work.imatrix_text.read_text(encoding="utf-8")
    windows = judge.spaced_windows(MODELS[model], text, *_IMATRIX_WINDOWS)
    np.savez(work.path(model, "imatrix.npz"), **_importance(network, config, windows.numpy()))
    return {}


def quantize(work: Work, model: str, kind: str) -> Figures:
    """Do as `llama-quantize --imatrix` does, with `--pure` but for a mix such as Q4_K_M."""
    options = llama_cpp.llama_model_quantize_default_params()
    options.pure = not kind.endswith("_M")
    name = f"{kind}_M" if kind.endswith("_K") else kind  # llama-quantize's own alias
    options.ftype = getattr(llama_cpp, f"LLAMA_FTYPE_MOSTLY_{name}")
    if kind != "Q4_0":  # which is only timed
        importance = dict(np.load(work.path(model, "imatrix.npz")))
        entries = [(n.encode(), np.ctypeslib.as_ctypes(s), s.size) for n, s in importance.items()]
        null_terminated = llama_cpp.llama_model_imatrix_data * (len(entries) + 1)
        options.imatrix = null_terminated(*entries)
    floats, output = work.path(model, "f16.gguf"), work.path(model, f"{kind}.gguf")
    if llama_cpp.llama_model_quantize(bytes(floats), bytes(output), ctypes.byref(options)):
        raise RuntimeError(f"llama.cpp could not quantize {floats} to {kind}.")
    return {}


def load_dequantized(source: Path, file: Path) -> tuple[nn.Module, int]:
    """Return stock mlx-lm's network with the file's weights in float32, and their stored bytes."""
    network, config = load_model(source, lazy=True)
    tensors = {tensor.name: tensor for tensor in gguf.GGUFReader(file).tensors}

    def weight(name: str) -> mx.array:
        tensor = tensors[_gguf_name(name, config)]
        values = gguf.dequantize(tensor.data, tensor.tensor_type)
        return mx.array(_transposed_heads(name, values, (_rotary_pairs(config), 2)))

    network.load_weights([(name, weight(name)) for name, _ in tree_flatten(network.parameters())])
    return network, sum(int(tensor.n_bytes) for tensor in tensors.values())


def _importance(network: nn.Module, config: dict[str, Any], windows: np.ndarray) -> Figures:
    """Return each matrix's mean squared input, with each expert's own, and a tied head's too."""
    names = {id(layer): f"{path}.weight" for path, layer in network.named_modules()}
    found = {}

    def recording(owner: type, method: str) -> Any:
        project = getattr(owner, method)

        def record(layer: nn.Module, x: mx.array, *routing: mx.array, **options: bool) -> mx.array:
            squares = np.square(np.asarray(x).reshape(-1, x.shape[-1]))
            parts = [squares]
            if routing:
                parts = [squares[np.asarray(routing[0]) == e] for e in range(len(layer.weight))]
            means = [(part if len(part) else squares).mean(0) for part in parts]
            found[_gguf_name(names[id(layer)], config)] = np.concatenate(means)
            return project(layer, x, *routing, **options)

        return mock.patch.object(owner, method, record)

    network.set_dtype(mx.float32)
    with (
        NumPyProducts(),
        judge.through_torch(),
        recording(nn.Linear, "__call__"),
        recording(SwitchLinear, "__call__"),
        recording(nn.Embedding, "as_linear"),
    ):
        network(mx.array(windows))
    return found


def _write_float16(network: nn.Module, config: dict[str, Any], source: Path, output: Path) -> None:
    writer = gguf.GGUFWriter(output, config["model_type"])
    _describe_network(writer, config)
    _describe_tokenizer(writer, config, json.loads((source / "tokenizer.json").read_bytes()))
    for name, stored in tree_flatten(network.parameters()):
        is_wide = stored.ndim == 1 or "router" in name
        values = np.array(stored.astype(mx.float32 if is_wide else mx.float16))
        paired = _transposed_heads(name, values, (2, _rotary_pairs(config)))
        writer.add_tensor(_gguf_name(name, config), paired)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def _gguf_name(name: str, config: dict[str, Any]) -> str:
    if "switch_mlp" in name:
        _, _, block, *_, projection, _ = name.split(".")
        return f"blk.{block}.ffn_{projection.removesuffix('_proj')}_exps.weight"
    architecture = gguf.MODEL_ARCH.GRANITE_MOE if _is_mixture(config) else gguf.MODEL_ARCH.LLAMA
    names = gguf.get_tensor_name_map(architecture, config["num_hidden_layers"])
    return names.get_name(name, try_suffixes=(".weight",))


def _rotary_pairs(config: dict[str, Any]) -> int:
    return config["hidden_size"] // config["num_attention_heads"] // 2


def _transposed_heads(name: str, values: np.ndarray, rows: tuple[int, int]) -> np.ndarray:
    """Reorder queries and keys: llama.cpp rotates adjacent rows, and MLX a head's two halves."""
    if "q_proj" not in name and "k_proj" not in name:
        return values
    return values.reshape(-1, *rows, values.shape[1]).swapaxes(1, 2).reshape(values.shape)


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
