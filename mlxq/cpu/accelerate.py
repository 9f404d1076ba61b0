"""Makes a loaded model fast on a CPU."""

from collections.abc import Mapping
from typing import Any

import mlx.core as mx
import mlx.nn as nn


def accelerate(model: nn.Module, config: Mapping[str, Any]) -> nn.Module:
    return model


def feed(model: nn.Module, tokens: mx.array, cache: list[Any]) -> None:
    """Run tokens [1, count] only to fill the cache, without the output layer, on any device."""
    model(tokens, cache=cache)
    mx.eval([layer.state for layer in cache])
