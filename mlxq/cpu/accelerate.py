"""Makes a loaded model fast on a CPU."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import mlx.core as mx
import mlx.nn as nn
import numpy as np
from mlx_lm.models import gated_delta
from mlx_lm.models.cache import make_prompt_cache

from mlxq.arrays import floats, view
from mlxq.cpu import backend, recurrent_ops
from mlxq.cpu.fast_ops import fast_ops
from mlxq.cpu.tiled_layers import TiledEmbedding, TiledLayer, swap_layers
from mlxq.cpu.whole_step import Text, WholeStep
from mlxq.cpu.whole_step_cache import WholeStepCache
from mlxq.patches import StandIn, patched

_HEAD_NAMES = ("lm_head", "embed_out", "output_head")
# Conversion goes without these, as it watches every layer and differentiates the delta rule.
_NATIVE_STAND_INS: list[tuple[object, str, StandIn]] = [
    (gated_delta, "gated_delta_ops", recurrent_ops.delta_rule),
    (mx, "conv1d", recurrent_ops.depthwise_convolution),
]
# Rounding moves the logits by about 0.001 of their spread. Now and then it also tips a near tie
# between two experts, which moves them by 0.1. So one text that agrees will do: a fault is in all.
_CHECKED_TEXTS, _CHECKED_TOKENS, _LARGEST_DIFFERENCE = 8, 3, 0.05
_FLOAT16_ROUNDING = 2e-4  # its root mean square, as a share of the value
_LARGEST_SCORE_ERROR = 0.02  # most layers are under a tenth of this, but Pythia's last are far over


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
    return CpuModel(model, _checked_whole_step(model) if whole_step else None)


def _checked_whole_step(model: nn.Module) -> WholeStep | None:
    """Return the model's whole step, if it can be traced and gives its class's logits."""
    if not backend.is_native():
        return None
    try:
        decoder = WholeStep(model)
        shape = (_CHECKED_TEXTS, 1, _CHECKED_TOKENS)
        texts = np.random.default_rng(0).integers(decoder.vocabulary, size=shape)
        errors = _float16_score_errors(model, mx.array(texts[0]))
        decoder.widen_caches([error > _LARGEST_SCORE_ERROR for error in errors])
        fast, swapped = CpuModel(model, decoder), CpuModel(model, None)
        return decoder if any(_agree(fast, swapped, mx.array(text)) for text in texts) else None
    except Exception:  # a class may fail in any way at a symbol; its real faults show when it runs
        return None


def _float16_score_errors(model: nn.Module, tokens: mx.array) -> list[float]:
    """Return, for each attention in turn, how far keys in float16 would move a typical score."""
    errors = []

    def watch(q: mx.array, k: mx.array, v: mx.array, *, scale: float, **_: Any) -> None:
        queries, keys = floats(q).reshape(k.shape[1], -1, k.shape[3]), floats(k)[0]
        with np.errstate(all="ignore"):
            squares = np.square(queries) @ np.square(keys).swapaxes(1, 2)
            errors.append(scale * float(np.sqrt(squares.mean())) * _FLOAT16_ROUNDING)

    with _stand_ins(), patched((mx.fast, "scaled_dot_product_attention", watch)):
        model(tokens, cache=make_prompt_cache(model))
    return errors


def _agree(fast: "CpuModel", swapped: "CpuModel", tokens: mx.array) -> bool:
    ours, theirs = (floats(each(tokens, each.make_cache())) for each in (fast, swapped))
    with np.errstate(all="ignore"):
        return bool(((ours - theirs).std(-1) <= _LARGEST_DIFFERENCE * theirs.std(-1)).all())


class CpuModel:
    """Called like the model that it wraps, whose other attributes it passes on."""

    def __init__(self, model: nn.Module, decoder: WholeStep | None) -> None:
        self._model, self._decoder = model, decoder
        self.has_whole_step = decoder is not None
        self._heads = [
            module
            for name, module in model.named_modules()
            if isinstance(module, TiledEmbedding)
            or (isinstance(module, TiledLayer) and name.rpartition(".")[2] in _HEAD_NAMES)
        ]

    def __getattr__(self, name: str) -> Any:
        return getattr(self._model, name)

    def make_cache(self) -> list[Any]:
        return self._decoder.make_cache() if self._decoder else make_prompt_cache(self._model)

    def __call__(self, tokens: mx.array, cache: list[Any] | None = None) -> mx.array:
        """Float32 logits [batch, n, vocabulary] for tokens [batch, n]."""
        if self._decoder and (text := _own_text(tokens, cache)):
            return self._decoder.logits([text], tokens.shape)
        with _stand_ins():
            logits: mx.array = self._model(tokens, cache=cache).astype(mx.float32)
            mx.eval(logits)
        return logits

    def step(self, tokens: Sequence[Sequence[int]], caches: Sequence[list[Any]]) -> mx.array:
        """Run the next tokens of several texts, each on its own cache from `make_cache`.

        Returns float32 [all the tokens, vocabulary]: the very logits that each text gets alone.
        With `has_whole_step`, the weights are read once for all.
        """
        pairs = list(zip(tokens, caches, strict=True))
        if len({id(cache[0]) for cache in caches}) < len(caches):
            raise ValueError("two texts of a step have the same cache")
        if not self._decoder:
            return mx.concatenate([self(mx.array([list(ids)]), cache)[0] for ids, cache in pairs])
        texts = [Text(np.array(ids, np.int64), cache) for ids, cache in pairs]
        return self._decoder.logits(texts, [sum(map(len, tokens))])

    def prefill(self, tokens: mx.array, cache: list[Any], **seen: Any) -> None:
        """Add `tokens` to the cache without computing their logits."""
        if self._decoder and (text := _own_text(tokens, cache)):
            self._decoder.prefill(text)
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


def _own_text(tokens: mx.array, cache: list[Any] | None) -> Text | None:
    if not cache or not isinstance(cache[0], WholeStepCache):
        return None
    if tokens.ndim != 2 or tokens.shape[0] != 1:
        raise ValueError(f"this cache holds one text, but the tokens have shape {tokens.shape}")
    return Text(view(tokens)[0], cache)


def _widen_vectors(model: nn.Module) -> None:
    """Widen norms' gains and the like to float32 once, and not at every step."""
    for module in model.modules():
        for name, value in module.items():
            is_vector = isinstance(value, mx.array) and value.ndim == 1
            if is_vector and value.dtype in (mx.float16, mx.bfloat16):
                module[name] = value.astype(mx.float32)
    mx.eval(model.state)  # its private arrays too: a lazy one belongs to this thread
