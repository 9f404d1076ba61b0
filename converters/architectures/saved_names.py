"""transformers 5 holds some models under other names than it saves, and torch.save keeps those."""

import itertools

from mlxq.tensors.checkpoint import LazyTensor
from mlxq.tensors.ops import concatenated, item_of, rows_of, stacked, transposed

Tensors = dict[str, LazyTensor]

_GRANITE_NAMES = [
    (".experts.gate_up_proj", ".input_linear.weight"),
    (".experts.down_proj", ".output_linear.weight"),
    (".router.weight", ".router.layer.weight"),
]
_SAVED_NAMES = {
    "gpt_neox": [("lm_head.", "embed_out.")],
    "mixtral": [(".mlp.", ".block_sparse_moe.")],
    "phimoe": [(".mlp.router.", ".mlp.gate."), (".mlp.", ".block_sparse_moe.")],
    "minimax_m2": [(".mlp.", ".block_sparse_moe.")],
    "nemotron_h": [("model.", "backbone."), (".embedding.", ".embeddings.")],
    "laguna": [(".shared_experts.", ".shared_expert.")],
    "olmo_hybrid": [
        (".attention_layer_norm.", ".input_layernorm."),
        (".feedforward_layer_norm.", ".post_attention_layernorm."),
    ],
    "nanochat": [
        ("model.embed_tokens.", "transformer.wte."),
        ("model.layers.", "transformer.h."),
        *((f".self_attn.{kind}_proj.", f".attn.c_{kind}.") for kind in "qkv"),
        (".self_attn.o_proj.", ".attn.c_proj."),
        (".mlp.fc1.", ".mlp.c_fc."),
        (".mlp.fc2.", ".mlp.c_proj."),
    ],
    "granitemoe": _GRANITE_NAMES,
    "granitemoehybrid": _GRANITE_NAMES,
}
_NUMBERED_EXPERTS = ("mixtral", "phimoe", "minimax_m2", "lfm2_moe")
_SAVED_FUSED = ("llama4", "llama4_text", "qwen3_vl_moe", "mistral4")


def as_saved(model_type: str, tensors: Tensors) -> Tensors:
    """Return the tensors with each expert on its own. transformers 5 fuses a layer's in two."""
    if model_type == "qwen3_5_moe":
        return _stacked(tensors)
    numbered = model_type in _NUMBERED_EXPERTS
    gate, up, down = ("w1", "w3", "w2") if numbered else ("gate_proj", "up_proj", "down_proj")
    saved = {}
    for name, tensor in tensors.items():
        for old, new in _SAVED_NAMES.get(model_type, []):
            name = name.replace(old, new)
        owner, _, kind = name.rpartition(".")
        fused = owner.endswith(".experts") and kind in ("gate_up_proj", "down_proj")
        if not fused or len(tensor.shape) != 3 or not tensor.size or model_type in _SAVED_FUSED:
            saved[name] = tensor
        elif model_type == "gpt_oss":  # its class takes them fused, but outputs first
            saved[f"{name}.weight"] = transposed(tensor)
        else:
            for expert in range(tensor.shape[0]):
                matrix = item_of(tensor, expert)
                parts = {down: matrix} if kind == "down_proj" else _halves(matrix, gate, up)
                saved |= {f"{owner}.{expert}.{key}.weight": part for key, part in parts.items()}
    return _with_three_convolutions(saved) if model_type == "olmo_hybrid" else saved


def _with_three_convolutions(tensors: Tensors) -> Tensors:
    """Regroup the convolutions of q, k and v, which transformers saves in equal thirds of one."""
    split = dict(tensors)
    for layer in (n.removesuffix("A_log") for n in tensors if n.endswith(".linear_attn.A_log")):
        names = [f"{layer}{kind}conv1d.weight" for kind in ("", "q_", "k_", "v_")]
        parts = [split.pop(name) for name in names if name in split]
        projections = [tensors.get(f"{layer}{kind}_proj.weight") for kind in "qkv"]
        rows = [p.shape[0] for p in projections if p and p.shape]
        alike = len({(len(p.shape), p.shape[1:], p.dtype) for p in parts}) == 1 and parts[0].shape
        if not alike or len(rows) != 3 or sum(rows) != sum(part.shape[0] for part in parts):
            return tensors
        whole = concatenated(parts, 0)
        for n, name in enumerate(names[1:]):
            split[name] = rows_of(whole, sum(rows[:n]), sum(rows[: n + 1]))
    return split


def _halves(matrix: LazyTensor, first: str, second: str) -> Tensors:
    rows = matrix.shape[0]
    return {first: rows_of(matrix, 0, rows // 2), second: rows_of(matrix, rows // 2, rows)}


def _stacked(tensors: Tensors) -> Tensors:
    """The other way, for the one class whose `sanitize` does not take experts one by one."""
    joined = dict(tensors)
    for first in (name for name in tensors if ".experts.0." in name):
        names = (first.replace(".experts.0.", f".experts.{n}.") for n in itertools.count())
        parts = [joined.pop(name) for name in itertools.takewhile(joined.__contains__, names)]
        if len({(part.shape, part.dtype) for part in parts}) != 1:
            return tensors
        joined[first.replace(".experts.0.", ".switch_mlp.")] = stacked(parts)
    return joined
