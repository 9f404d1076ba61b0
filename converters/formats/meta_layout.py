"""Meta's names and rotary layout, which llama2.c shares, to and from Hugging Face's."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import mlx.core as mx

from mlxq.converters.survey import folded
from mlxq.errors import MlxqError
from mlxq.formatting.lists import listed
from mlxq.tensors.checkpoint import LazyTensor

EMBEDDING, NORM, OUTPUT = "tok_embeddings.weight", "norm.weight", "output.weight"
_OUTER = {
    EMBEDDING: "model.embed_tokens.weight",
    NORM: "model.norm.weight",
    OUTPUT: "lm_head.weight",
}
_IN_LAYER = {
    "attention_norm": "input_layernorm",
    "attention.wq": "self_attn.q_proj",
    "attention.wk": "self_attn.k_proj",
    "attention.wv": "self_attn.v_proj",
    "attention.wo": "self_attn.o_proj",
    "ffn_norm": "post_attention_layernorm",
    "feed_forward.w1": "mlp.gate_proj",
    "feed_forward.w2": "mlp.down_proj",
    "feed_forward.w3": "mlp.up_proj",
}
_ROTATED = (".wq.weight", ".wk.weight")
_BUFFER = re.compile(r"(.*\.)?(rope\.freqs|freqs_(cos|sin|cis)|attention\.mask)")


@dataclass(frozen=True)
class LlamaSizes:
    width: int
    hidden: int  # of the MLP
    layers: int
    heads: int
    kv_heads: int
    vocabulary: int
    context: int
    tied: bool
    own_head_size: int | None = None  # where the heads do not add up to the width
    has_mlp: bool = True  # else it has experts, which are not described here

    @property
    def head_size(self) -> int:
        return self.own_head_size or self.width // self.heads

    def check(self, file: Path) -> None:
        uneven = not self.own_head_size and self.width % self.heads
        if uneven or self.head_size % 2 or self.heads % self.kv_heads:
            raise MlxqError(
                f"{file}: a width of {self.width} cannot have {self.heads} query "
                f"and {self.kv_heads} key heads."
            )

    def shapes(self) -> dict[str, tuple[int, ...]]:
        """Every tensor under Meta's name, in the order of llama2.c's first format."""
        d, h, kv = self.width, self.hidden, self.kv_heads * self.head_size
        q = self.heads * self.head_size
        in_layer = [(d,), (q, d), (kv, d), (kv, d), (d, q), (d,), (h, d), (d, h), (h, d)]
        shapes: dict[str, tuple[int, ...]] = {EMBEDDING: (self.vocabulary, d)}
        for kind, shape in zip(_IN_LAYER, in_layer, strict=True):
            if self.has_mlp or not kind.startswith("feed_forward"):
                shapes |= {f"layers.{n}.{kind}.weight": shape for n in range(self.layers)}
        return shapes | {NORM: (d,)} | ({} if self.tied else {OUTPUT: (self.vocabulary, d)})

    def config(self, eps: float, theta: float) -> dict[str, Any]:
        return {
            "architectures": ["LlamaForCausalLM"],
            "model_type": "llama",
            "hidden_size": self.width,
            "intermediate_size": self.hidden,
            "num_hidden_layers": self.layers,
            "num_attention_heads": self.heads,
            "num_key_value_heads": self.kv_heads,
            "vocab_size": self.vocabulary,
            "max_position_embeddings": self.context,
            "tie_word_embeddings": self.tied,
            "hidden_act": "silu",
            "rms_norm_eps": eps,
            "rope_theta": theta,
        }


def has_meta_names(names: Mapping[str, Any]) -> bool:
    return any(re.fullmatch(r"layers\.\d+\.attention\.w[qk]\.weight", name) for name in names)


def without_buffers(tensors: Mapping[str, LazyTensor]) -> dict[str, LazyTensor]:
    return {name: tensor for name, tensor in tensors.items() if not _BUFFER.fullmatch(name)}


def hugging_face_name(name: str) -> str:
    if name in _OUTER:
        return _OUTER[name]
    _, layer, kind = name.removesuffix(".weight").split(".", 2)
    return f"model.layers.{layer}.{_IN_LAYER[kind]}.weight"


def to_hugging_face(
    tensors: Mapping[str, LazyTensor], sizes: LlamaSizes, where: Path
) -> dict[str, LazyTensor]:
    """Refuses tensors that are missing, extra or misshapen, under the names that the user has."""
    shapes = sizes.shapes()
    if missing := [name for name in shapes if name not in tensors]:
        raise MlxqError(f"{where} lacks {listed(folded(missing))}.")
    if extra := [name for name in tensors if name not in shapes and name != OUTPUT]:
        raise MlxqError(
            f"{where} holds {listed(folded(extra))}, which a Llama of {sizes.layers} layers "
            "has no place for."
        )
    converted = {}
    for name, shape in shapes.items():
        tensor = tensors[name]
        if tensor.shape != shape:
            raise MlxqError(
                f"{tensor.file}: {name} has the shape {list(tensor.shape)}, "
                f"but the model's settings give {list(shape)}."
            )
        if name.endswith(_ROTATED):
            tensor = tensor.then(lambda w: _regroup(w, sizes.head_size // 2, 2))
        converted[hugging_face_name(name)] = tensor
    return converted


def from_hugging_face(name: str, tensor: LazyTensor, sizes: LlamaSizes) -> LazyTensor:
    """Return the tensor that Meta calls `name`, from Hugging Face's."""
    if not name.endswith(_ROTATED):
        return tensor
    return tensor.then(lambda weight: _regroup(weight, 2, sizes.head_size // 2))


def _regroup(weight: mx.array, outer: int, inner: int) -> mx.array:
    """Transpose each head's rows as an [outer, inner] grid.

    Meta rotates rows (2i, 2i + 1) together, and Hugging Face rows (i, i + head_size / 2).
    """
    return weight.reshape(-1, outer, inner, weight.shape[1]).swapaxes(1, 2).reshape(weight.shape)
