"""A GPT as it is written in plain PyTorch: learned positions, and a bias on every layer."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import mlx.core as mx
import mlx.nn as nn
from mlx_lm.models.base import BaseModelArgs, create_attention_mask, scaled_dot_product_attention

ACTIVATIONS: dict[str, Callable[[], nn.Module]] = {
    "gelu": nn.GELU,
    "gelu_new": lambda: nn.GELU("tanh"),
    "gelu_pytorch_tanh": lambda: nn.GELU("tanh"),
    "relu": nn.ReLU,
    "silu": nn.SiLU,
}


@dataclass
class ModelArgs(BaseModelArgs):
    model_type: str
    vocab_size: int
    hidden_size: int
    intermediate_size: int
    num_hidden_layers: int
    num_attention_heads: int
    max_position_embeddings: int
    hidden_act: str
    layer_norm_eps: float
    norm_first: bool  # a norm before each branch; else after each residual sum

    def __post_init__(self) -> None:
        if self.hidden_act not in ACTIVATIONS:
            known = ", ".join(ACTIVATIONS)
            raise ValueError(f"hidden_act={self.hidden_act!r} is not one of {known}.")
        if self.num_attention_heads < 1 or self.hidden_size % self.num_attention_heads:
            raise ValueError(
                f"num_attention_heads={self.num_attention_heads} does not divide "
                f"the width of {self.hidden_size}."
            )


class Attention(nn.Module):
    def __init__(self, args: ModelArgs) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        width = args.hidden_size
        self.head_size = width // args.num_attention_heads
        self.q_proj = nn.Linear(width, width)
        self.k_proj = nn.Linear(width, width)
        self.v_proj = nn.Linear(width, width)
        self.out_proj = nn.Linear(width, width)

    def __call__(self, x: mx.array, mask: Any, cache: Any) -> mx.array:
        queries, keys, values = (
            projection(x).reshape(*x.shape[:2], -1, self.head_size).transpose(0, 2, 1, 3)
            for projection in (self.q_proj, self.k_proj, self.v_proj)
        )
        if cache is not None:
            keys, values = cache.update_and_fetch(keys, values)
        mixed = scaled_dot_product_attention(
            queries, keys, values, cache=cache, scale=self.head_size**-0.5, mask=mask
        )
        return self.out_proj(mixed.transpose(0, 2, 1, 3).reshape(x.shape))


class Block(nn.Module):
    def __init__(self, args: ModelArgs) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.norm_first = args.norm_first
        self.attention = Attention(args)
        self.layer_norm1 = nn.LayerNorm(args.hidden_size, args.layer_norm_eps)
        self.layer_norm2 = nn.LayerNorm(args.hidden_size, args.layer_norm_eps)
        self.mlp: list[Any] = [
            nn.Linear(args.hidden_size, args.intermediate_size),
            ACTIVATIONS[args.hidden_act](),
            nn.Linear(args.intermediate_size, args.hidden_size),
        ]

    def feed_forward(self, x: mx.array) -> mx.array:
        for step in self.mlp:
            x = step(x)
        return x

    def __call__(self, x: mx.array, mask: Any = None, cache: Any = None) -> mx.array:
        if self.norm_first:
            x = x + self.attention(self.layer_norm1(x), mask, cache)
            x = x + self.feed_forward(self.layer_norm2(x))
        else:
            x = self.layer_norm1(x + self.attention(x, mask, cache))
            x = self.layer_norm2(x + self.feed_forward(x))
        return x


class Model(nn.Module):
    def __init__(self, args: ModelArgs) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.args = args
        self.model_type = args.model_type
        self.embedding = nn.Embedding(args.vocab_size, args.hidden_size)
        self.position_embedding = nn.Embedding(args.max_position_embeddings, args.hidden_size)
        self.layers = [Block(args) for _ in range(args.num_hidden_layers)]
        self.layer_norm = nn.LayerNorm(args.hidden_size, args.layer_norm_eps)
        self.output_head = nn.Linear(args.hidden_size, args.vocab_size)

    def __call__(self, inputs: mx.array, cache: Any = None) -> mx.array:
        cache = cache or [None] * len(self.layers)
        offset = mx.array(0 if cache[0] is None else cache[0].offset)  # one, or one per row
        positions = offset[..., None] + mx.arange(inputs.shape[1])
        x = self.embedding(inputs) + self.position_embedding(positions)
        mask = create_attention_mask(x, cache[0])
        for block, block_cache in zip(self.layers, cache, strict=True):
            x = block(x, mask, block_cache)
        return self.output_head(self.layer_norm(x))
