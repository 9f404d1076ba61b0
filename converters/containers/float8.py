"""8-bit floats, which MLX has no type for. Each of their values fits bfloat16 exactly."""

from collections.abc import Callable
from typing import Any

import mlx.core as mx
import numpy as np
from numpy.typing import NDArray

# PyTorch's name: mantissa bits, exponent bias, and the patterns that are not finite.
FORMATS = {
    "float8_e4m3fn": (3, 7, [0x7F, 0xFF]),
    "float8_e4m3fnuz": (3, 8, [0x80]),
    "float8_e5m2": (2, 15, [*range(0x7C, 0x80), *range(0xFC, 0x100)]),
    "float8_e5m2fnuz": (2, 16, [0x80]),
    "float8_e8m0fnu": (0, 127, [0xFF]),
}


def decoder(name: str) -> Callable[[NDArray[Any]], mx.array]:
    """A function from bytes of the format `name` to bfloat16."""
    table = (_values(name).view(np.uint32) >> 16).astype(np.uint16)
    return lambda patterns: mx.array(np.asarray(table[patterns])).view(mx.bfloat16)


def _values(name: str) -> NDArray[np.float32]:
    bits, bias, not_finite = FORMATS[name]
    byte = np.arange(256)
    if bits == 0:  # an exponent alone, with no sign
        values = 2.0 ** (byte - bias)
    else:
        exponent, fraction = (byte & 0x7F) >> bits, (byte % 2**bits) / 2**bits
        values = ((exponent > 0) + fraction) * 2.0 ** (np.maximum(exponent, 1) - bias)
        values[128:] *= -1
    values[not_finite] = np.nan
    return np.asarray(values, np.float32)
