"""Corrects what mlx-vlm's classes compute of a picture: Gemma 4's masks, a tower's activation."""

from collections.abc import Callable
from functools import cache
from typing import Any

import mlx.core as mx
import mlx.nn as nn

# By transformers' names. Each looks its function up when called, so the CPU's kernels apply.
_ACTIVATIONS: dict[str, Callable[[mx.array], mx.array]] = {
    "gelu": lambda x: nn.gelu(x),
    "gelu_new": lambda x: nn.gelu_approx(x),
    "gelu_fast": lambda x: nn.gelu_approx(x),
    "gelu_pytorch_tanh": lambda x: nn.gelu_approx(x),
    "quick_gelu": lambda x: x * mx.sigmoid(1.702 * x),
    "relu": lambda x: mx.maximum(x, 0),
    "relu2": lambda x: mx.maximum(x, 0).square(),
    "silu": lambda x: nn.silu(x),
    "swish": lambda x: nn.silu(x),
}
_GATED = {"gate_proj", "up_proj", "down_proj"}


class _Gemma4Masks(nn.Module):
    """A picture's tokens see one another only in the sliding blocks, and inside their window."""

    def _make_masks(self, h: mx.array, cache: Any, token_kinds: Any = None) -> list[Any]:
        stock = super()._make_masks  # type: ignore[misc]
        causal: list[Any] = stock(h, cache, None)
        if token_kinds is None:
            return causal
        masks = stock(h, cache, token_kinds)
        first = next((i for i, b in enumerate(self.layers) if _slides(b)), 0)
        if isinstance(sliding := masks[first], mx.array) and sliding.shape[-1] == h.shape[1]:
            positions = mx.arange(h.shape[1])
            sliding = sliding & (positions[:, None] - positions < self.window_size)
        return [sliding if _slides(b) else m for b, m in zip(self.layers, causal, strict=False)]


class _Activation(nn.Module):
    def __init__(self, name: str) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.name = name

    def __call__(self, x: mx.array) -> mx.array:
        return _ACTIVATIONS[self.name](x)


class _GatedMlp(nn.Module):
    def __call__(self, x: mx.array) -> mx.array:
        gate = _ACTIVATIONS[self.activation](self.gate_proj(x))
        result: mx.array = self.down_proj(gate * self.up_proj(x))
        return result


def correct_picture_masks(language_model: nn.Module) -> None:
    for module in language_model.modules():
        if type(module).__module__.endswith(".gemma4.language") and hasattr(module, "_make_masks"):
            module.__class__ = _mixed(_Gemma4Masks, module.__class__)


def correct_activation(towers: nn.Module, key: str, name: object) -> bool:
    """Apply the activation `name` where the config's `key` puts it, and return whether it could."""
    modules = towers.named_modules()
    if key == "projector_hidden_act":
        parts = [m for path, m in modules if path == "multi_modal_projector"]
    elif key in ("vision_config.hidden_act", "vision_config.hidden_activation"):
        in_tower = ((path, m) for path, m in modules if path.startswith("vis"))
        parts = [m for path, m in in_tower if path.rpartition(".")[2] in ("mlp", "feed_forward")]
    else:
        return False
    is_known = isinstance(name, str) and name in _ACTIVATIONS
    return is_known and bool(parts) and all(_activate(part, str(name)) for part in parts)


def _activate(mlp: nn.Module, name: str) -> bool:
    held = [key for key, child in mlp.items() if isinstance(child, nn.GELU | nn.SiLU)]
    if len(held) == 1:
        mlp[held[0]] = _Activation(name)
    elif mlp.keys() == _GATED:
        mlp.__class__ = _mixed(_GatedMlp, mlp.__class__)
        mlp.activation = name
    else:
        return False
    return True


def _slides(block: nn.Module) -> bool:
    return bool(block.layer_type == "sliding_attention")


@cache
def _mixed(correction: type, stock: type) -> type:
    return type(stock.__name__, (correction, stock), {})
