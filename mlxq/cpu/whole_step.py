"""Runs a whole step of Llama, Mistral, Qwen 2 or Qwen 3 in C, outside MLX's graph."""

from functools import lru_cache
from typing import Any

import mlx.core as mx
import mlx.nn as nn
import numpy as np
from mlx_lm.models import llama, qwen2, qwen3, rope_utils

from mlxq.arrays import Floats, floats, output
from mlxq.cpu import backend
from mlxq.cpu.fast_ops import fast_ops
from mlxq.cpu.tiled_layers import TiledLayer
from mlxq.cpu.tiles import look_up
from mlxq.cpu.whole_step_cache import WholeStepCache

_FAMILIES = (llama, qwen2, qwen3)
# Those whose rotation depends on the position alone. Dynamic NTK's depends on the text's length.
_FIXED_ROPES = (
    nn.RoPE,
    rope_utils.Llama3RoPE,
    rope_utils.YarnRoPE,
    rope_utils.SuScaledRoPE,
    rope_utils.ProportionalRoPE,
)
_TURNS_AT_ONCE = 256  # positions
_TOKENS_AT_ONCE = 256  # more would push the activations out of the processor's cache


def can_decode(model: nn.Module) -> bool:
    """Whether the C computes just what this model, with its layers swapped, would."""
    family = next((family for family in _FAMILIES if type(model) is family.Model), None)
    if family is None or getattr(model.model, "pipeline_size", 1) > 1:
        return False
    blocks = model.model.layers
    return (
        len(blocks) > 0
        and all(type(block) is family.TransformerBlock for block in blocks)
        and all(type(block.self_attn.rope) in _FIXED_ROPES for block in blocks)
        and all(_window(model, block) is not None for block in blocks)
        and all(isinstance(layer, TiledLayer) for block in blocks for layer in _projections(block))
        and all(isinstance(layer, TiledLayer) for layer in (model.model.embed_tokens, _head(model)))
        and _head_width(blocks[0]) % 2 == 0
    )


class WholeStep:
    def __init__(self, model: nn.Module) -> None:
        blocks = model.model.layers
        self._embedding, self._head = model.model.embed_tokens.matrix, _head(model).matrix
        self._gain, self._eps = _gain(model.model.norm), model.model.norm.eps
        self._rope = blocks[0].self_attn.rope
        self._traditional = getattr(self._rope, "traditional", False)
        self._key_heads, self._head_width = blocks[0].self_attn.n_kv_heads, _head_width(blocks[0])
        self._blocks = [self._bind(block, _window(model, block) or 0) for block in blocks]
        self._turns_from = lru_cache(maxsize=4)(self._measure_turns)

    def make_cache(self) -> WholeStepCache:
        return WholeStepCache(len(self._blocks), self._key_heads, self._head_width)

    def logits(self, tokens: mx.array, cache: WholeStepCache) -> mx.array:
        """For tokens [1, n], float32 [1, n, vocabulary]."""
        x = self._run(tokens, cache, cache_only=False)
        backend.kernels.norm(x, self._gain, None, self._eps, False, x)
        result, out = output((*tokens.shape, self._head.rows))
        backend.kernels.multiply(self._head, x, out)
        return result

    def prefill(self, tokens: mx.array, cache: WholeStepCache) -> None:
        self._run(tokens, cache, cache_only=True)

    def _run(self, tokens: mx.array, cache: WholeStepCache, cache_only: bool) -> Floats:
        x = np.empty((tokens.size, self._embedding.columns), np.float32)
        look_up(self._embedding, tokens, x)
        cache.reserve(len(x))
        layers = tuple(zip(self._blocks, cache.keys, cache.values, strict=True))
        for start in range(0, len(x), _TOKENS_AT_ONCE):
            part = x[start : start + _TOKENS_AT_ONCE]
            turns = self._turns(cache.offset, len(part))
            backend.kernels.run_blocks(layers, part, turns, cache.offset, cache_only)
            cache.offset += len(part)
        return x

    def _turns(self, offset: int, count: int) -> Floats:
        skipped = offset % _TURNS_AT_ONCE
        starts = range(offset - skipped, offset + count, _TURNS_AT_ONCE)
        tables = [self._turns_from(start) for start in starts]
        return (np.concatenate(tables) if len(tables) > 1 else tables[0])[skipped : skipped + count]

    def _measure_turns(self, start: int) -> Floats:
        """[positions, cosines then sines]: what the model's own rope makes of the pairs (1, 0)."""
        order = np.arange(self._head_width)
        if self._traditional:
            order = np.concatenate([order[::2], order[1::2]])
        pairs = np.zeros((1, 1, _TURNS_AT_ONCE, self._head_width), np.float32)
        pairs[..., order[: self._head_width // 2]] = 1
        with fast_ops():
            turned = floats(self._rope(mx.array(pairs), offset=start))
        return np.ascontiguousarray(turned[0, 0][:, order])

    def _bind(self, block: Any, window: int) -> object:
        attention = block.self_attn
        norms = [block.input_layernorm, block.post_attention_layernorm]
        norms += [attention.get("q_norm"), attention.get("k_norm")]
        return backend.kernels.block(
            tuple(layer.matrix for layer in _projections(block)),
            tuple(None if norm is None else _gain(norm) for norm in norms),
            self._head_width,
            window,
            block.input_layernorm.eps,
            attention.scale,
            self._traditional,
        )


def _projections(block: Any) -> list[Any]:
    attention = [block.self_attn[f"{name}_proj"] for name in "qkvo"]
    return [*attention, block.mlp.gate_proj, block.mlp.up_proj, block.mlp.down_proj]


def _head(model: nn.Module) -> Any:
    return model.model.embed_tokens if model.args.tie_word_embeddings else model.lm_head


def _head_width(block: Any) -> int:
    return int(block.self_attn.q_proj.matrix.rows // block.self_attn.n_heads)


def _window(model: nn.Module, block: Any) -> int | None:
    """The positions that a query sees: 0 for all, and None if the config makes no sense."""
    if not getattr(block, "use_sliding", False):
        return 0
    window = model.model.sliding_window
    return window if isinstance(window, int) and 0 < window < 2**31 else None


def _gain(norm: Any) -> Floats:
    return np.array(floats(norm.weight))
