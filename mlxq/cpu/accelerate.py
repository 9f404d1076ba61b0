"""Makes a loaded model fast on a CPU."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import mlx.core as mx
import mlx.nn as nn
from mlx_lm.models import gated_delta
from mlx_lm.models.cache import make_prompt_cache

from mlxq.cpu import backend, mixtures, recurrent_ops
from mlxq.cpu.fast_ops import fast_ops
from mlxq.cpu.tiled_layers import TiledEmbedding, TiledLayer, swap_layers
from mlxq.cpu.whole_step import WholeStep, can_decode
from mlxq.cpu.whole_step_cache import WholeStepCache
from mlxq.patches import StandIn, patched

_HEAD_NAMES = ("lm_head", "embed_out", "output_head")
# Conversion goes without these, as it watches every layer and differentiates the delta rule.
_NATIVE_STAND_INS: list[tuple[object, str, StandIn]] = [
    (gated_delta, "gated_delta_ops", recurrent_ops.delta_rule),
    (mx, "conv1d", recurrent_ops.depthwise_convolution),
    *((block, "__call__", mixtures.mixture) for block in mixtures.BLOCK_CLASSES),
]


def accelerate(model: nn.Module, whole_step: bool = True) -> Any:
    """`model` on the CPU kernels; on a GPU, `model` as it is.

    Its weights are moved, one at a time, so lazy ones are never in memory twice. Without
    `whole_step` the caches are always mlx-lm's own.
    """
    if not backend.on_cpu():
        return model
    if backend.is_native():
        swap_layers(model)
    _widen_vectors(model)
    return CpuModel(model, WholeStep(model) if whole_step and can_decode(model) else None)


class CpuModel:
    """Called like the model that it wraps, whose other attributes it passes on."""

    def __init__(self, model: nn.Module, decoder: WholeStep | None) -> None:
        self._model, self._decoder = model, decoder
        self._heads = [
            module
            for name, module in model.named_modules()
            if isinstance(module, TiledEmbedding)
            or (isinstance(module, TiledLayer) and name.rpartition(".")[2] in _HEAD_NAMES)
        ]

    def __getattr__(self, name: str) -> Any:
        return getattr(self._model, name)

    def make_cache(self) -> list[Any]:
        return [self._decoder.make_cache()] if self._decoder else make_prompt_cache(self._model)

    def __call__(self, tokens: mx.array, cache: list[Any] | None = None) -> mx.array:
        """Float32 logits [batch, n, vocabulary] for tokens [batch, n]."""
        if self._decoder and (own := _decoder_cache(tokens, cache)):
            return self._decoder.logits(tokens, own)
        with _stand_ins():
            logits: mx.array = self._model(tokens, cache=cache).astype(mx.float32)
            mx.eval(logits)
        return logits

    def prefill(self, tokens: mx.array, cache: list[Any], **seen: Any) -> None:
        """Add `tokens` to the cache without computing their logits."""
        if self._decoder and (own := _decoder_cache(tokens, cache)):
            self._decoder.prefill(tokens, own)
            return
        try:
            self._skip_head(True)
            with _stand_ins():
                self._model(tokens, cache=cache, **seen)
        finally:
            self._skip_head(False)

    def _skip_head(self, skipped: bool) -> None:
        for head in self._heads:
            head.skipped = skipped


@contextmanager
def _stand_ins() -> Iterator[None]:
    with fast_ops(), patched(*(_NATIVE_STAND_INS if backend.is_native() else ())):
        yield


def _decoder_cache(tokens: mx.array, cache: list[Any] | None) -> WholeStepCache | None:
    if not cache or not isinstance(cache[0], WholeStepCache):
        return None
    if tokens.ndim != 2 or tokens.shape[0] != 1:
        raise ValueError(f"this cache holds one text, but the tokens have shape {tokens.shape}")
    return cache[0]


def _widen_vectors(model: nn.Module) -> None:
    """Widen norms' gains and the like to float32 once, and not at every step."""
    for module in model.modules():
        for name, value in module.items():
            is_vector = isinstance(value, mx.array) and value.ndim == 1
            if is_vector and value.dtype in (mx.float16, mx.bfloat16):
                module[name] = value.astype(mx.float32)
    mx.eval(model.state)  # its private arrays too: a lazy one belongs to this thread
