"""The formats in which MLX stores a quantized weight: their tensors, size and arithmetic."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import mlx.core as mx

from mlxq.cpu.arrays import output, view
from mlxq.cpu.backend import dequantize, on_cpu
from mlxq.files.shards import TensorSpec
from mlxq.quantize.packing import BITS, GROUP_SIZES

# The modes whose codes and scales are small floats, by their bits and group size.
_FLOAT_MODES = {(4, 32): "mxfp4", (4, 16): "nvfp4", (8, 32): "mxfp8"}
PARTS = ("weight", "scales", "biases")
GLOBAL_SCALE = "global_scale"  # nvfp4 experts may each have one: their largest magnitude
_NVFP4_LARGEST = 6 * 448  # the largest code times the largest scale


@dataclass(frozen=True)
class WeightFormat:
    bits: int
    group_size: int
    mode: str = "affine"

    @property
    def settings(self) -> dict[str, Any]:
        """As config.json and MLX's functions take it."""
        return {"group_size": self.group_size, "bits": self.bits, "mode": self.mode}

    def specs(self, shape: Sequence[int], dtype: mx.Dtype = mx.float16) -> dict[str, TensorSpec]:
        """Return the tensors that store a weight of this shape, by the last part of their names."""
        *rows, columns = shape
        is_affine = self.mode == "affine"
        words = TensorSpec((*rows, columns * self.bits // 32), mx.uint32)
        grid = TensorSpec((*rows, columns // self.group_size), dtype if is_affine else mx.uint8)
        return dict(zip(PARTS, [words, grid, grid] if is_affine else [words, grid], strict=False))

    def stored_bytes(self, shape: Sequence[int], dtype: mx.Dtype = mx.float16) -> int:
        return sum(spec.nbytes for spec in self.specs(shape, dtype).values())

    def encode(self, weight: mx.array) -> Sequence[mx.array]:
        """Round plainly, as mlx-lm does, and return the tensors in the order of `specs`."""
        return mx.quantize(weight, **self.settings)

    def decode(
        self,
        weight: mx.array,
        scales: mx.array,
        biases: mx.array | None = None,
        global_scale: mx.array | None = None,
    ) -> mx.array:
        """Return the float32 values of the stored tensors."""
        if biases is not None and on_cpu():
            result, out = output((*weight.shape[:-1], scales.shape[-1] * self.group_size))
            dequantize(view(weight), view(scales), view(biases), self.bits, out)
            return result
        if biases is not None:
            scales, biases = scales.astype(mx.float32), biases.astype(mx.float32)
        values = mx.dequantize(weight, scales, biases, dtype=mx.float32, **self.settings)
        if global_scale is None:
            return values
        return values * (global_scale / _NVFP4_LARGEST)[..., None, None]


def format_of(bits: float, group_size: float, scales: mx.Dtype) -> WeightFormat | None:
    """Return the format that has these bits, groups and type of scales, if MLX has one."""
    if bits % 1 or group_size % 1:
        return None
    size = int(bits), int(group_size)
    if scales == mx.uint8:
        return WeightFormat(*size, _FLOAT_MODES[size]) if size in _FLOAT_MODES else None
    return WeightFormat(*size) if bits in BITS and group_size in GROUP_SIZES else None
