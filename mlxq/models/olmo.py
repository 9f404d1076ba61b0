"""OLMo in AI2's layout: fused attention and MLP projections, and norms that may have no weights."""

from dataclasses import dataclass
from typing import Any

import mlx.core as mx
import mlx.nn as nn
from mlx_lm.models.base import BaseModelArgs, create_attention_mask, scaled_dot_product_attention

# The values that this class computes, for each setting that has others.
SUPPORTED: dict[str, tuple[Any, ...]] = {
    "activation_type": ("swiglu", "gelu", "relu"),
    "alibi": (False,),
    "attention_layer_norm": (False,),
    "block_group_size": (1,),
    "block_type": ("sequential",),
    "embedding_layer_norm": (False,),
    "layer_norm_type": ("default", "low_precision"),
    "norm_after": (False,),
    "rope_scaling": (),
    "rope_traditional": (False,),
    "scale_emb_init": (False,),
}


@dataclass
class ModelArgs(BaseModelArgs):
    model_type: str
    d_model: int
    n_heads: int
    n_layers: int
    vocab_size: int
    embedding_size: int | None = None  # rows of the embedding, padded beyond vocab_size
    n_kv_heads: int | None = None
    multi_query_attention: bool | None = None
    mlp_hidden_size: int | None = None  # both halves, for swiglu
    mlp_ratio: int = 4
    activation_type: str = "swiglu"
    max_sequence_length: int = 2048
    clip_qkv: float | None = None
    rope_theta: float = 10000
    layer_norm_eps: float = 1e-5
    scale_logits: bool = False
    weight_tying: bool = True
    # The other value of each of these adds tensors, so a wrong default cannot load.
    rope: bool = True
    include_bias: bool = False
    layer_norm_with_affine: bool = False
    bias_for_layer_norm: bool | None = None

    @classmethod
    def from_dict(cls, params: dict[str, Any]) -> "ModelArgs":
        for key, values in SUPPORTED.items():
            if params.get(key) is not None and params[key] not in values:
                raise ValueError(f"this OLMo class does not compute {key}={params[key]!r}.")
        args: ModelArgs = super().from_dict(params)  # type: ignore[no-untyped-call]
        if args.n_heads < 1 or args.d_model % args.n_heads or args.n_heads % args.kv_heads:
            raise ValueError("n_heads must divide d_model and be a multiple of n_kv_heads.")
        return args

    @property
    def kv_heads(self) -> int:
        return self.n_kv_heads or (1 if self.multi_query_attention else self.n_heads)


def layer_norm(args: ModelArgs) -> nn.LayerNorm:
    bias = args.include_bias if args.bias_for_layer_norm is None else args.bias_for_layer_norm
    return nn.LayerNorm(args.d_model, args.layer_norm_eps, args.layer_norm_with_affine, bias)


class Block(nn.Module):
    def __init__(self, args: ModelArgs) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.args = args
        self.head_size = args.d_model // args.n_heads
        width, bias = args.d_model, args.include_bias
        hidden = args.mlp_hidden_size or args.mlp_ratio * width
        activated = hidden // 2 if args.activation_type == "swiglu" else hidden
        self.attn_norm = layer_norm(args)
        self.att_proj = nn.Linear(width, width + 2 * args.kv_heads * self.head_size, bias)
        self.attn_out = nn.Linear(width, width, bias)
        self.ff_norm = layer_norm(args)
        self.ff_proj = nn.Linear(width, hidden, bias)
        self.ff_out = nn.Linear(activated, width, bias)
        self.rope = nn.RoPE(self.head_size, base=args.rope_theta) if args.rope else None

    def attend(self, x: mx.array, mask: Any, cache: Any) -> mx.array:
        fused = self.att_proj(x)
        if self.args.clip_qkv is not None:
            fused = mx.clip(fused, -self.args.clip_qkv, self.args.clip_qkv)
        heads = fused.reshape(*x.shape[:2], -1, self.head_size).transpose(0, 2, 1, 3)
        cuts = [self.args.n_heads, self.args.n_heads + self.args.kv_heads]
        queries, keys, values = mx.split(heads, cuts, axis=1)
        if self.rope is not None:
            offset = 0 if cache is None else cache.offset
            queries, keys = self.rope(queries, offset=offset), self.rope(keys, offset=offset)
        if cache is not None:
            keys, values = cache.update_and_fetch(keys, values)
        mixed = scaled_dot_product_attention(
            queries, keys, values, cache=cache, scale=self.head_size**-0.5, mask=mask
        )
        return self.attn_out(mixed.transpose(0, 2, 1, 3).reshape(x.shape))

    def activate(self, x: mx.array) -> mx.array:
        if self.args.activation_type == "swiglu":
            up, gate = mx.split(x, 2, axis=-1)
            x = nn.silu(gate) * up
        else:
            x = nn.gelu(x) if self.args.activation_type == "gelu" else nn.relu(x)
        return x

    def __call__(self, x: mx.array, mask: Any = None, cache: Any = None) -> mx.array:
        x = x + self.attend(self.attn_norm(x), mask, cache)
        return x + self.ff_out(self.activate(self.ff_proj(self.ff_norm(x))))


class Transformer(nn.Module):
    def __init__(self, args: ModelArgs) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.args = args
        rows = args.embedding_size or args.vocab_size
        self.wte = nn.Embedding(rows, args.d_model)
        if not args.rope:
            self.wpe = nn.Embedding(args.max_sequence_length, args.d_model)
        self.blocks = [Block(args) for _ in range(args.n_layers)]
        self.ln_f = layer_norm(args)
        if not args.weight_tying:
            self.ff_out = nn.Linear(args.d_model, rows, args.include_bias)

    def __call__(self, tokens: mx.array, cache: Any = None) -> mx.array:
        cache = cache or [None] * len(self.blocks)
        x = self.wte(tokens)
        if not self.args.rope:
            offset = mx.array(0 if cache[0] is None else cache[0].offset)  # one, or one per row
            x = x + self.wpe(offset[..., None] + mx.arange(tokens.shape[1]))
        mask = create_attention_mask(x, cache[0])
        for block, block_cache in zip(self.blocks, cache, strict=True):
            x = block(x, mask, block_cache)
        x = self.ln_f(x)
        logits = self.wte.as_linear(x) if self.args.weight_tying else self.ff_out(x)
        return logits * self.args.d_model**-0.5 if self.args.scale_logits else logits


class Olmo(nn.Module):
    """Only a level of AI2's tensor names."""

    def __init__(self, args: ModelArgs) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.transformer = Transformer(args)


class Model(nn.Module):
    def __init__(self, args: ModelArgs) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.args = args
        self.model_type = args.model_type
        self.model = Olmo(args)

    def __call__(self, inputs: mx.array, cache: Any = None) -> mx.array:
        return self.model.transformer(inputs, cache)

    @property
    def layers(self) -> list[Block]:
        return self.model.transformer.blocks
