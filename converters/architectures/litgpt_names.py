"""litgpt's lit_model.pth, which lies beside the config.json of the model that it was made from."""

import re
from collections.abc import Mapping
from itertools import pairwise
from typing import Any

from mlxq.errors import MlxqError
from mlxq.tensors.checkpoint import LazyTensor
from mlxq.tensors.ops import concatenated, rows_of

Tensors = dict[str, LazyTensor]

_FUSED = re.compile(r"(transformer\.h\.\d+)\.attn\.(qkv|attn)(?:\.linear)?\.(weight|bias)")
_NAMES = [
    (r"^transformer\.h\.", "model.layers."),
    (r"^transformer\.wte\.", "model.embed_tokens."),
    (r"^transformer\.ln_f\.", "model.norm."),
    (r"\.linear\.(weight|bias)$", r".\1"),  # left by a merged LoRA
    (r"\.norm_1\.", ".input_layernorm."),
    (r"\.attn\.proj\.", ".self_attn.o_proj."),
    (r"\.attn\.norm_([qk])\.", r".self_attn.\1_norm."),
    (r"\.fc_1\.", ".gate_proj."),
    (r"\.fc_2\.", ".up_proj."),
    (r"\.proj\.", ".down_proj."),
    (r"\.post_attention_norm\.", ".post_attention_layernorm."),
    (r"\.post_mlp_norm\.", ".post_feedforward_layernorm."),
]
_MIXTRAL = [
    (r"\.mlp\.", ".block_sparse_moe."),
    *((rf"\.{kind}_proj\.", f".w{n}.") for n, kind in enumerate(("gate", "down", "up"), 1)),
]


def has_litgpt_names(tensors: Tensors) -> bool:
    return "transformer.h.0.norm_1.weight" in tensors and any(map(_FUSED.fullmatch, tensors))


def from_litgpt(config: Mapping[str, Any], tensors: Tensors) -> Tensors:
    """Return the tensors of a model like Llama, Qwen or Gemma under transformers' names."""
    has_four_norms = "transformer.h.0.post_attention_norm.weight" in tensors
    second = "pre_feedforward_layernorm" if has_four_norms else "post_attention_layernorm"
    changes = [*_NAMES, (r"\.norm_2\.", f".{second}.")]
    changes += _MIXTRAL if config["model_type"] == "mixtral" else []
    renamed = {}
    for name, tensor in tensors.items():
        parts = {name: tensor}
        if fused := _FUSED.fullmatch(name):
            thirds = _thirds(name, tensor, config, by_group=fused[2] == "attn")
            names = (f"{fused[1]}.self_attn.{kind}_proj.{fused[3]}" for kind in "qkv")
            parts = dict(zip(names, thirds, strict=True))
        for new, part in parts.items():
            for pattern, replacement in changes:
                new = re.sub(pattern, replacement, new)
            renamed[new] = part
    return renamed if len(renamed) >= len(tensors) else tensors


def _thirds(
    name: str, fused: LazyTensor, config: Mapping[str, Any], by_group: bool
) -> list[LazyTensor]:
    """Return q, k and v. Older releases store them `by_group`, one key head after another."""
    section = config.get("text_config") or config
    heads = section.get("num_attention_heads", 0)
    groups, rows = section.get("num_key_value_heads") or heads, next(iter(fused.shape), 0)
    if not (heads and rows) or heads % groups or rows % (heads + 2 * groups):
        raise MlxqError(f"{fused.file}: {name} does not fit the heads that the config gives.")
    size, count = rows // (heads + 2 * groups), groups if by_group else 1
    ends = [n * size // count for n in (0, heads, heads + groups, heads + 2 * groups)]
    return [
        concatenated([rows_of(fused, at + start, at + stop) for at in range(0, rows, ends[-1])], 0)
        for start, stop in pairwise(ends)
    ]
