"""A stand-in for Qwen's mixture blocks, which would otherwise wait for MLX between small steps."""

from typing import Any

import mlx.core as mx
import numpy as np
from mlx_lm.models import qwen3_moe, qwen3_next
from mlx_lm.models.switch_layers import SwiGLU
from numpy.typing import NDArray

from mlxq.arrays import Floats, rows
from mlxq.cpu import backend
from mlxq.cpu.fallback_kernels import SILU
from mlxq.cpu.tiled_layers import TiledLayer

BLOCK_CLASSES = (qwen3_moe.Qwen3MoeSparseMoeBlock, qwen3_next.Qwen3NextSparseMoeBlock)


def mixture(block: Any, x: mx.array) -> mx.array | None:
    """Return what one of `BLOCK_CLASSES` would, or None unless all of its layers are in tiles."""
    experts, shared = block.switch_mlp, block.get("shared_expert")
    layers = [block.gate, *_projections(experts)]
    layers += [] if shared is None else [block.shared_expert_gate, *_projections(shared)]
    is_plain = block.sharding_group is None and type(experts.activation) is SwiGLU
    if not is_plain or not x.size or not all(isinstance(layer, TiledLayer) for layer in layers):
        return None
    inputs = rows(x)
    with np.errstate(all="ignore"):  # NaN goes through to the logits, where it is refused
        chosen, shares = _choose(block.gate.times(inputs), block.top_k, block.norm_topk_prob)
        outputs = _mlp(experts, inputs, np.arange(chosen.size) // block.top_k, chosen.ravel())
        outputs *= shares.reshape(-1, 1)
        y = outputs.reshape(*chosen.shape, -1).sum(axis=1)
        if shared is not None:
            y += _mlp(shared, inputs) / (1 + np.exp(-block.shared_expert_gate.times(inputs)))
    return mx.array(y.reshape(x.shape))


def _projections(mlp: Any) -> tuple[Any, Any, Any]:
    return mlp.gate_proj, mlp.up_proj, mlp.down_proj


def _choose(logits: Floats, count: int, normalizes: bool) -> tuple[NDArray[Any], Floats]:
    """Return each token's likeliest experts and their shares, both [tokens, count]."""
    chosen = np.argsort(logits, axis=1)[:, -count:]
    odds = np.exp(logits - logits.max(axis=1, keepdims=True))
    shares = odds[np.arange(len(odds))[:, None], chosen]
    return chosen, shares / (shares if normalizes else odds).sum(axis=1, keepdims=True)


def _mlp(mlp: Any, inputs: Floats, *routes: NDArray[Any]) -> Floats:
    """For experts, `routes` gives each output's row of `inputs`, and its expert."""
    gate, up, down = _projections(mlp)
    inner = gate.times(inputs, *routes)
    backend.kernels.activate(SILU, inner, up.times(inputs, *routes), inner)
    outputs: Floats = down.times(inner, *([np.arange(len(inner)), routes[1]] if routes else []))
    return outputs
