"""A GGUF file's tensors, under the names and in the order that mlx-lm's classes have them."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import mlx.core as mx
import numpy as np
from numpy.typing import NDArray

from mlxq.errors import MlxqError
from mlxq.formatting.lists import listed
from mlxq.listener import Listener
from mlxq.tensors.checkpoint import LazyTensor
from mlxq.tensors.ops import concatenated, moved, rows_of

Tensors = dict[str, LazyTensor]
Config = Mapping[str, Any]

_ROPE_TABLES = ("rope_freqs.", "rope_factors_")  # they have gone into the config
_OUTER = {
    "token_embd": "model.embed_tokens",
    "output_norm": "model.norm",
    "output": "lm_head",
    "per_layer_token_embd": "model.embed_tokens_per_layer",
    "per_layer_model_proj": "model.per_layer_model_projection",
    "per_layer_proj_norm": "model.per_layer_projection_norm",
}
_MLP = ("gate", "up", "down")


def _experts(owner: str) -> dict[str, str]:
    return {f"ffn_{kind}_exps": f"{owner}.{kind}_proj" for kind in _MLP}


# A key with a dot is a whole name. The others keep their `.weight` or `.bias`.
_IN_BLOCK = {
    "attn_norm": "input_layernorm",
    **{f"attn_{kind}": f"self_attn.{kind}_proj" for kind in ("q", "k", "v", "qkv")},
    "attn_output": "self_attn.o_proj",
    "attn_q_norm": "self_attn.q_norm",
    "attn_k_norm": "self_attn.k_norm",
    "ffn_norm": "post_attention_layernorm",
    "post_attention_norm": "post_attention_layernorm",
    **{f"ffn_{kind}": f"mlp.{kind}_proj" for kind in _MLP},
    "ffn_gate_inp": "mlp.gate",
    **_experts("mlp.switch_mlp"),
    "ffn_gate_inp_shexp": "mlp.shared_expert_gate",
    **{f"ffn_{kind}_shexp": f"mlp.shared_expert.{kind}_proj" for kind in _MLP},
}
_MIXTRAL = {"ffn_gate_inp": "block_sparse_moe.gate", **_experts("block_sparse_moe.switch_mlp")}
_GEMMA = {"ffn_norm": "pre_feedforward_layernorm", "post_ffw_norm": "post_feedforward_layernorm"}
_LINEAR_ATTENTION = {
    "attn_qkv": "linear_attn.in_proj_qkv",
    "attn_gate": "linear_attn.in_proj_z",
    "ssm_in": "linear_attn.in_proj_qkvz",
    "ssm_ba": "linear_attn.in_proj_ba",
    "ssm_beta": "linear_attn.in_proj_b",
    "ssm_alpha": "linear_attn.in_proj_a",
    "ssm_conv1d": "linear_attn.conv1d",
    "ssm_norm": "linear_attn.norm",
    "ssm_out": "linear_attn.out_proj",
    "ssm_a": "linear_attn.A_log",
    "ssm_dt.bias": "linear_attn.dt_bias",
}
_OWN_NAMES: dict[str, dict[str, str]] = {
    "mixtral": _MIXTRAL,
    "phimoe": _MIXTRAL,
    "phi3": {"ffn_up": "mlp.gate_up_proj"},
    "phi": {"attn_output": "self_attn.dense", "ffn_up": "mlp.fc1", "ffn_down": "mlp.fc2"},
    "gemma2": _GEMMA,
    "gemma3_text": _GEMMA,
    "gemma4_text": {
        **_GEMMA,
        **_experts("experts.switch_glu"),
        "ffn_gate_inp": "router.proj",
        "ffn_gate_inp.scale": "router.scale",
        "ffn_down_exps.scale": "router.per_expert_scale",
        "pre_ffw_norm_2": "pre_feedforward_layernorm_2",
        **{f"post_ffw_norm_{n}": f"post_feedforward_layernorm_{n}" for n in (1, 2)},
        "layer_output_scale.weight": "layer_scalar",
        "inp_gate": "per_layer_input_gate",
        "proj": "per_layer_projection",
        "post_norm": "post_per_layer_input_norm",
    },
    "gpt_oss": {
        **_experts("mlp.experts"),
        "ffn_gate_inp": "mlp.router",
        "attn_sinks.weight": "self_attn.sinks",
    },
    **dict.fromkeys(("qwen3_next", "qwen3_5_text", "qwen3_5_moe_text"), _LINEAR_ATTENTION),
}


def renamed(
    architecture: str, stored: Tensors, config: Config, file: Path, listener: Listener
) -> Tensors:
    kind, blocks, tensors, unknown = config["model_type"], dict[int, Tensors](), {}, []
    outer = _OUTER | ({"output_norm": "model.final_layernorm"} if kind == "phi" else {})
    for name, tensor in stored.items():
        if inside := re.fullmatch(r"blk\.(\d{1,9})\.(.+)", name, re.ASCII):
            blocks.setdefault(int(inside[1]), {})[inside[2]] = tensor
        elif new := _new_name(name, outer):
            tensors[new] = tensor
        elif not name.startswith(_ROPE_TABLES):
            unknown.append(name)
    names = _IN_BLOCK | _OWN_NAMES.get(kind, {})
    for number, block in blocks.items():
        if number >= config["num_hidden_layers"] and any(n.startswith("nextn.") for n in block):
            listener.note("The model's multi-token prediction head is left out.")
            continue
        for name, tensor in _Block(block, config, file).as_in_mlx(architecture).items():
            new = _new_name(name, names)
            if new is None or (new := f"model.layers.{number}.{new}") in tensors:
                unknown.append(f"blk.{number}.{name}")
            else:
                tensors[new] = tensor
    if unknown:
        raise MlxqError(
            f"{file} holds {listed(unknown, 3)}, which mlxq has no place for in a {architecture} "
            "model. Convert the original model."
        )
    if architecture in ("gemma", "gemma2", "gemma3"):  # their classes add the one themselves
        norms = (name for name in tensors if name.endswith("norm.weight"))
        tensors |= {name: tensors[name].rowwise(lambda gains: gains - 1) for name in norms}
    return tensors


def _new_name(name: str, names: Mapping[str, str]) -> str | None:
    stem, _, part = name.rpartition(".")
    if name in names:
        return names[name]
    return f"{names[stem]}.{part}" if stem in names and part in ("weight", "bias") else None


def _transposing(count: int, outer: int, inner: int, run: int = 1) -> NDArray[np.intp]:
    """Return the order that transposes each of `count` grids, [outer, inner], of runs of items."""
    return (
        np.arange(count * outer * inner * run)
        .reshape(count, outer, inner, run)
        .swapaxes(1, 2)
        .ravel()
    )


class _Block:
    """Undoes what llama.cpp's converter did to one block's tensors."""

    def __init__(self, tensors: Tensors, config: Config, file: Path) -> None:
        self._tensors, self._config, self._file = dict(tensors), config, file

    def as_in_mlx(self, architecture: str) -> Tensors:
        config, tensors = self._config, self._tensors
        if fused := tensors.pop("ffn_gate_up_exps.weight", None):
            self._split_experts(fused)
        if (gate := tensors.get("ffn_gate_inp_shexp.weight")) and len(gate.shape) == 1:
            tensors["ffn_gate_inp_shexp.weight"] = gate.then(lambda a: a[None], (1, gate.size))
        if architecture in ("llama", "mistral3"):  # as in Meta's files, neighbours turn together
            for name, key in (("q", "num_attention_heads"), ("k", "num_key_value_heads")):
                for part in ("weight", "bias"):
                    self._reorder(f"attn_{name}.{part}", 0, config[key], config["head_dim"] // 2, 2)
        if architecture == "phi2":
            for part in ("weight", "bias"):
                self._split(
                    f"attn_qkv.{part}", {f"attn_{k}.{part}": config["hidden_size"] for k in "qkv"}
                )
        if "ssm_a" in tensors:
            self._linear_attention(architecture)
        return tensors

    def _linear_attention(self, architecture: str) -> None:
        tensors, config = self._tensors, self._config
        if "linear_num_key_heads" not in config:
            return
        heads, size = config["linear_num_key_heads"], config["linear_value_head_dim"]
        each, keys = (
            config["linear_num_value_heads"] // heads,
            heads * config["linear_key_head_dim"],
        )
        values = heads * each * size
        fused = {"attn_qkv.weight": 2 * keys + values, "attn_gate.weight": values}
        self._split("attn_qkv_gate.weight", fused)
        gates = dict.fromkeys(("ssm_beta.weight", "ssm_alpha.weight"), heads * each)
        self._split("ssm_beta_alpha.weight", gates)
        if architecture == "qwen3next":
            self._interleave(heads, [keys, keys, values, values])
        else:  # value heads take turns among the key heads there, and follow their own here
            for name in ("attn_qkv.weight", "ssm_conv1d.weight"):
                self._reorder(name, 2 * keys, 1, each, heads, size)
            self._reorder("attn_gate.weight", 0, 1, each, heads, size)
            for name in ("ssm_beta.weight", "ssm_alpha.weight", "ssm_a", "ssm_dt.bias"):
                self._reorder(name, 0, 1, each, heads)
            self._reorder_columns("ssm_out.weight", each, heads, size)
        tensors["ssm_a"] = tensors["ssm_a"].then(lambda decays: mx.log(-decays))
        if kernel := tensors.get("ssm_conv1d.weight"):
            tensors["ssm_conv1d.weight"] = kernel.then(lambda a: a[..., None], (*kernel.shape, 1))

    def _interleave(self, heads: int, sizes: list[int]) -> None:
        """Join Qwen3-Next's q, k, v and z again, one key head after another."""
        parts = [self._tensors.pop(f"attn_{n}.weight", None) for n in ("qkv", "gate")]
        first, second = parts
        if first is None or second is None:
            return
        if first.shape[1:] != second.shape[1:] or first.shape[0] + second.shape[0] != sum(sizes):
            raise self._misfit("attn_qkv")
        rows = np.split(np.arange(sum(sizes)), np.cumsum(sizes)[:-1])
        order = np.hstack([some.reshape(heads, -1) for some in rows]).ravel()
        self._tensors["ssm_in.weight"] = _gathered(concatenated([first, second], 0), order)

    def _split(self, name: str, sizes: Mapping[str, int]) -> None:
        if (tensor := self._tensors.pop(name, None)) is None:
            return
        if tensor.shape[0] != sum(sizes.values()):
            raise self._misfit(name)
        start = 0
        for part, size in sizes.items():
            self._tensors[part], start = rows_of(tensor, start, start + size), start + size

    def _split_experts(self, fused: LazyTensor) -> None:
        if len(fused.shape) != 3 or fused.shape[1] % 2:
            raise self._misfit("ffn_gate_up_exps")

        def half(stack: LazyTensor, which: int) -> LazyTensor:
            experts, rows, columns = stack.shape
            return stack.rowwise(lambda a: mx.split(a, 2, 1)[which], (experts, rows // 2, columns))

        self._tensors["ffn_gate_exps.weight"] = moved(lambda stack: half(stack, 0), fused)
        self._tensors["ffn_up_exps.weight"] = moved(lambda stack: half(stack, 1), fused)

    def _reorder(
        self, name: str, kept: int, count: int, outer: int, inner: int, run: int = 1
    ) -> None:
        """Transpose the rows after the first `kept`."""
        if (tensor := self._tensors.get(name)) is None:
            return
        if tensor.shape[0] != kept + count * outer * inner * run:
            raise self._misfit(name)
        order = np.concatenate([np.arange(kept), kept + _transposing(count, outer, inner, run)])
        self._tensors[name] = _gathered(tensor, order)

    def _reorder_columns(self, name: str, outer: int, inner: int, run: int) -> None:
        if (tensor := self._tensors.get(name)) is None:
            return
        if tensor.shape[1:] != (outer * inner * run,):
            raise self._misfit(name)

        def change(a: mx.array) -> mx.array:
            return a.reshape(len(a), outer, inner, -1).swapaxes(1, 2).reshape(a.shape)

        splits_groups = tensor.packing and run % tensor.packing.format.group_size
        changed = (
            tensor.rowwise(change) if splits_groups else moved(lambda t: t.rowwise(change), tensor)
        )
        self._tensors[name] = changed

    def _misfit(self, name: str) -> MlxqError:
        return MlxqError(f"{self._file} is damaged: the shape of {name} does not fit its settings.")


def _gathered(tensor: LazyTensor, order: NDArray[np.intp]) -> LazyTensor:
    return moved(lambda each: each.then(lambda array: array[mx.array(order)]), tensor)
