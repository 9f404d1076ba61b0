"""MLX's affine format: value = code x scale + bias, with the codes packed along each row."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from mlxq.arrays import Floats

BITS = (2, 3, 4, 5, 6, 8)
GROUP_SIZES = (32, 64, 128)

Codes = NDArray[np.uint8]
Words = NDArray[np.uint32]

# Eight one-byte codes close up in three steps: in pairs, in fours, then all together.
_STEPS = ((8, 0x0001000100010001), (16, 0x0000000100000001), (32, 1))


@dataclass(frozen=True)
class Quantized:
    """A matrix on its grid. Scales and biases are already rounded to the type they are kept in."""

    codes: Codes  # [rows, columns]; a mode of small floats has them in that type
    scales: Floats  # [rows, groups]
    biases: Floats  # [rows, groups]

    def dense(self) -> Floats:
        """The values that the codes stand for, [rows, columns]."""
        values = self.codes.reshape(*self.scales.shape, -1).astype(np.float32)
        values *= self.scales[..., None]
        values += self.biases[..., None]
        return values.reshape(self.codes.shape)


def group_size_for(width: int, wanted: int) -> int | None:
    """The largest MLX group size up to `wanted` that divides `width`, or None."""
    return max((size for size in GROUP_SIZES if size <= wanted and width % size == 0), default=None)


def pack(codes: Codes, bits: int) -> Words:
    """[..., n] codes as a little-endian bit stream, [..., n * bits / 32]."""
    eights = np.ascontiguousarray(codes).view(np.uint64)
    for stride, repeat in _STEPS:
        width = bits * stride // 8
        low = np.uint64((2**width - 1) * repeat)
        eights = (eights & low) | ((eights >> np.uint64(stride)) & low) << np.uint64(width)
    stream = eights.view(np.uint8).reshape(-1, 8)[:, :bits]
    return np.ascontiguousarray(stream).reshape(*codes.shape[:-1], -1).view(np.uint32)


def unpack(words: Words, bits: int) -> Codes:
    """The inverse of `pack`."""
    stream = np.ascontiguousarray(words).view(np.uint8).reshape(-1, bits)
    padded = np.zeros((len(stream), 8), np.uint8)
    padded[:, :bits] = stream
    eights = padded.view(np.uint64)
    for stride, repeat in reversed(_STEPS):
        width = bits * stride // 8
        low = np.uint64((2**width - 1) * repeat)
        eights = (eights & low) | ((eights >> np.uint64(width)) & low) << np.uint64(stride)
    return eights.view(np.uint8).reshape(*words.shape[:-1], -1)
