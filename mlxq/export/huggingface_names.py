"""Undoes what each MLX class's `sanitize` did to transformers' names and layouts.

That cannot be derived from the class, so a class that is not listed here is refused.
"""

import re
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from typing import Any

from mlxq.converters.formats import olmo
from mlxq.converters.formats.own_class import TOKEN_IDS
from mlxq.errors import MlxqError
from mlxq.listener import Listener
from mlxq.models.corrections.stock_config import source_config
from mlxq.network.build import Network
from mlxq.tensors.checkpoint import LazyTensor
from mlxq.tensors.ops import concatenated, item_of, rows_of, transposed

Tensors = Mapping[str, LazyTensor]
Form = tuple[dict[str, Any], dict[str, LazyTensor]]  # a config and its tensors

# Classes whose `sanitize` only drops tensors.
_UNCHANGED = (
    *("bitnet", "gemma3_text", "glm", "granite", "hunyuan_v1_dense", "internlm2"),
    *("internlm3", "llama", "mimo", "olmo2", "phi3small", "qwen2", "qwen3", "seed_oss", "smollm3"),
)
# Qwen3.5's norms multiply by one plus their weight, and `sanitize` adds the one.
_ZERO_CENTRED_NORM = re.compile(r"(layernorm|model\.norm|\.[qk]_norm)\.weight$")


def in_transformers_form(network: Network, listener: Listener) -> Form:
    config, tensors = source_config(network.config), dict(network.weights)
    module = type(network.model).__module__
    kind = module.rpartition(".")[2]
    if module == "mlxq.models.olmo":
        return _olmo(network.model.args, config, tensors, listener)
    if module == "mlxq.models.plain_gpt":
        listener.warn("transformers has no class for this GPT. Its tensors keep their own names.")
    if kind in ("gemma3", "gemma4"):
        kind, (config, tensors) = f"{kind}_text", _language_part(network, kind)
    if kind in ("qwen3_5", "qwen3_5_moe"):
        return _qwen3_5(network, kind)
    if kind in _RESTORERS:
        return config, _RESTORERS[kind](tensors)
    if hasattr(network.model, "sanitize") and kind not in _UNCHANGED:
        raise MlxqError(
            f"mlx-lm rearranges the tensors of this {config['model_type']} model, and mlxq cannot "
            "put them back in transformers' form. Use the model that it was converted from."
        )
    return config, tensors


def _language_part(network: Network, kind: str) -> Form:
    outer = network.config
    config = {key: outer[key] for key in TOKEN_IDS if key in outer} | dict(outer["text_config"])
    tensors = {n.removeprefix("language_model."): t for n, t in network.weights.items()}
    return config | {
        "architectures": [f"{kind.capitalize()}ForCausalLM"],
        "model_type": f"{kind}_text",
        "vocab_size": tensors["model.embed_tokens.weight"].shape[0],
        "tie_word_embeddings": "lm_head.weight" not in tensors,
    }, tensors


def _qwen3_5(network: Network, kind: str) -> Form:
    if "text_config" not in network.config:
        network = replace(network, config={**network.config, "text_config": network.config})
    config, tensors = _language_part(network, kind)
    config["architectures"] = [f"Qwen3_5{'Moe' * kind.endswith('moe')}ForCausalLM"]
    for name, tensor in tensors.items():
        if _ZERO_CENTRED_NORM.search(name):
            tensors[name] = tensor.then(lambda gain: gain - 1)
    return config, _experts(_convolutions(tensors))


def _gpt2(tensors: Tensors) -> dict[str, LazyTensor]:
    return {
        re.sub(r"^model\.", "transformer.", name): (
            transposed(tensor) if re.search(r"\.c_(attn|proj|fc)\.weight$", name) else tensor
        )
        for name, tensor in tensors.items()
    }


def _gpt_neox(tensors: Tensors) -> dict[str, LazyTensor]:
    def restored(name: str) -> str:
        name = re.sub(r"^h\.", "layers.", name.removeprefix("model."))
        return name if name.startswith("embed_out.") else f"gpt_neox.{name}"

    return {restored(name): tensor for name, tensor in tensors.items()}


def _convolutions(tensors: Tensors) -> dict[str, LazyTensor]:
    return {
        name: transposed(tensor) if re.search(r"\.conv(1d)?\.weight$", name) else tensor
        for name, tensor in tensors.items()
    }


def _experts(tensors: Tensors, roles: Mapping[str, str] | None = None) -> dict[str, LazyTensor]:
    """Each stack of experts as a tensor for each, under `roles` where their names differ."""
    restored = {}
    for name, tensor in tensors.items():
        if not (match := re.fullmatch(r"(.*)\.switch_mlp\.(\w+)\.weight", name)):
            restored[name] = tensor
            continue
        role = roles[match[2]] if roles else match[2]
        for number in range(tensor.shape[0]):
            restored[f"{match[1]}.experts.{number}.{role}.weight"] = item_of(tensor, number)
    return restored


def _gemma4(tensors: Tensors) -> dict[str, LazyTensor]:
    """transformers holds a layer's experts in two stacks, the first with gate and up together."""
    restored = {name: tensor for name, tensor in tensors.items() if ".switch_glu." not in name}
    ending = ".switch_glu.gate_proj.weight"
    for owner in (name.removesuffix(ending) for name in tensors if name.endswith(ending)):
        gate, up, down = (
            tensors[f"{owner}.switch_glu.{n}_proj.weight"] for n in ("gate", "up", "down")
        )
        restored |= {
            f"{owner}.gate_up_proj": concatenated([gate, up], 1),
            f"{owner}.down_proj": down,
        }
    return restored


_numbered_experts = partial(_experts, roles={"gate_proj": "w1", "down_proj": "w2", "up_proj": "w3"})
_RESTORERS: dict[str, Callable[[Tensors], dict[str, LazyTensor]]] = {
    "gemma4_text": _gemma4,
    "gpt2": _gpt2,
    "gpt_neox": _gpt_neox,
    "lfm2": _convolutions,
    "mamba": _convolutions,
    "mixtral": _numbered_experts,
    "olmoe": _experts,
    "qwen2_moe": _experts,
    "qwen3_moe": _experts,
}


def _olmo(args: Any, config: dict[str, Any], tensors: Tensors, listener: Listener) -> Form:
    """transformers' own OLMo, where that computes the same; else AI2's layout."""
    plain = args.rope and args.activation_type == "swiglu" and args.layer_norm_eps == 1e-5
    if not plain or args.include_bias or args.layer_norm_with_affine or args.scale_logits:
        listener.warn("transformers' OLMo lacks this one's settings. It stays in AI2's layout.")
        return config, dict(tensors)
    outer = {olmo.EMBEDDING: "model.embed_tokens.weight", olmo.HEAD: "lm_head.weight"}
    restored = {theirs: tensors[ours] for ours, theirs in outer.items() if ours in tensors}
    hidden = tensors[f"{olmo.ROOT}blocks.0.ff_out.weight"].shape[1]
    kv_rows = args.d_model // args.n_heads * args.kv_heads
    rows = {"k_proj": kv_rows, "v_proj": kv_rows, "up_proj": hidden, "gate_proj": hidden}
    for n in range(args.n_layers):
        for kind, parts in olmo.FUSED.items():
            fused, start = tensors[f"{olmo.ROOT}blocks.{n}.{kind}.weight"], 0
            for part in parts:
                count = rows.get(part.partition(".")[2], args.d_model)
                restored[f"model.layers.{n}.{part}.weight"] = rows_of(fused, start, start + count)
                start += count
    return {key: config[key] for key in TOKEN_IDS if key in config} | {
        "architectures": ["OlmoForCausalLM"],
        "model_type": "olmo",
        **{theirs: getattr(args, ours) for ours, theirs in olmo.CONFIG_NAMES.items()},
        "vocab_size": tensors[olmo.EMBEDDING].shape[0],
        "intermediate_size": hidden,
        "num_key_value_heads": args.kv_heads,
        "max_position_embeddings": args.max_sequence_length,
        "rope_theta": float(args.rope_theta),
        "clip_qkv": args.clip_qkv,
        "tie_word_embeddings": args.weight_tying,
    }, restored
