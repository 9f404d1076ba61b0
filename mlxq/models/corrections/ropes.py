"""Gives LongRoPE both its sets of factors, and YaRN the ramp that `truncate: false` asks for."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import mlx.core as mx
import mlx.nn as nn
import numpy as np

from mlxq.models.corrections.stock_config import (
    Values,
    long_rope_switch,
    scaled_rope,
    with_long_factors,
)

_long_text: ContextVar[bool | None] = ContextVar("long_text", default=None)


class LongRope(nn.Module):
    """A text of more than `switch` tokens takes the long factors, at all its positions.

    So a cache that was filled on one side of that length is of no use on the other.
    """

    def __init__(self, dims: int, theta: float, switch: int, rope: Values, scales: list[float]):
        super().__init__()  # type: ignore[no-untyped-call]
        self.dims, self.switch = dims, switch
        periods = theta ** (np.arange(0, dims, 2) / dims)
        self._short, self._long = (
            mx.array(periods * rope[f"{side}_factor"], mx.float32) for side in ("short", "long")
        )
        self._short_scale, self._long_scale = scales

    def __call__(self, x: mx.array, offset: int | mx.array = 0) -> mx.array:
        told = is_long_text()
        is_long = offset + x.shape[-2] > self.switch if told is None else told
        if not isinstance(is_long, mx.array):
            return self._rotate(x, offset, is_long)
        long, short = self._rotate(x, offset, True), self._rotate(x, offset, False)
        return mx.where(is_long.reshape(-1, 1, 1, 1), long, short)  # each text of a batch

    def _rotate(self, x: mx.array, offset: int | mx.array, is_long: bool) -> mx.array:
        x = x.at[..., : self.dims].multiply(self._long_scale if is_long else self._short_scale)
        periods = self._long if is_long else self._short
        return mx.fast.rope(
            x, self.dims, traditional=False, base=None, scale=1.0, offset=offset, freqs=periods
        )


@contextmanager
def long_text(is_long: bool) -> Iterator[None]:
    """Tell LongRoPE which side of its switch the whole text is on, as it may see only a part."""
    token = _long_text.set(is_long)
    try:
        yield
    finally:
        _long_text.reset(token)


def is_long_text() -> bool | None:
    """Return what `long_text` has said, or None outside it."""
    return _long_text.get()


def switch_length(network: Any) -> int | None:
    """Return the length past which `network` must read a text anew, or None if it never must."""
    return next((m.switch for m in network.modules() if isinstance(m, LongRope)), None)


def yarn_modules(model: nn.Module) -> list[nn.Module]:
    """Return the modules that hold YaRN's periods. Several classes have a copy of their own."""
    return [m for m in model.modules() if "Yarn" in type(m).__name__ and "_freqs" in m]


def correct_ropes(model: nn.Module, section: Values) -> None:
    rope = scaled_rope(with_long_factors(section))
    theta = rope.get("rope_theta") or section.get("rope_theta") or 10000.0
    if rope.get("truncate") is False:
        for module in yarn_modules(model):
            module._freqs = _yarn_periods(2 * module._freqs.size, theta, rope)
    if switch := long_rope_switch(section):
        for owner in model.modules():
            if type(stock := owner.get("rope")).__name__ == "SuScaledRoPE":
                owner.rope = LongRope(stock.dim, theta, switch, rope, _scales(stock, rope, section))


def _scales(stock: nn.Module, rope: Values, section: Values) -> list[float]:
    """Return what queries and keys are multiplied by, in a short text and in a long one."""
    if "_long_scale" in stock:  # mlx-vlm's
        return [stock._short_scale.item(), stock._long_scale.item()]
    is_stated = section.get("model_type") == "phimoe"  # no other class reads these two
    return [rope["short_mscale"], rope["long_mscale"]] if is_stated else [stock._scale] * 2


def _yarn_periods(dims: int, theta: float, rope: Values) -> mx.array:
    """Return 1 / inv_freq, [dims / 2], with the ramp's ends not rounded to whole pairs."""

    def pair_with(turns: float) -> float:
        period = rope["original_max_position_embeddings"] / (2 * math.pi * turns)
        return dims / 2 * math.log(period, theta)

    low = max(pair_with(rope.get("beta_fast") or 32), 0)
    high = min(pair_with(rope.get("beta_slow") or 1), dims - 1)
    pairs = np.arange(dims // 2)
    stretched = np.clip((pairs - low) / (high - low or 0.001), 0, 1)
    periods = theta ** (2 * pairs / dims) / (1 - stretched + stretched / rope["factor"])
    return mx.array(periods, mx.float32)
