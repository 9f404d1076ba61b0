"""The formats in which MLX stores a quantized weight: their tensors, size and arithmetic."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import ml_dtypes
import mlx.core as mx
import numpy as np
from numpy.typing import NDArray

from mlxq.arrays import Floats, output, view, widen
from mlxq.cpu import backend
from mlxq.cpu.backend import dequantize, on_cpu
from mlxq.files.shards import TensorSpec
from mlxq.quantize.levels import Levels
from mlxq.quantize.packing import BITS, GROUP_SIZES, Quantized, Words, group_size_for, pack, unpack

AFFINE = "affine"
PARTS = ("weight", "scales", "biases")
GLOBAL_SCALE = "global_scale"  # nvfp4 experts may each have one: their largest magnitude
_BYTE = np.dtype(np.uint8)
_E2M1: np.dtype[Any] = np.dtype(ml_dtypes.float4_e2m1fn)
_E4M3: np.dtype[Any] = np.dtype(ml_dtypes.float8_e4m3fn)
_E8M0: np.dtype[Any] = np.dtype(ml_dtypes.float8_e8m0fnu)
_NVFP4_LARGEST = 6 * 448  # the largest code times the largest scale


@dataclass(frozen=True)
class WeightFormat:
    bits: int
    group_size: int
    mode: str = AFFINE

    @property
    def code_type(self) -> np.dtype[Any]:
        return _BYTE if self.mode == AFFINE else _E2M1 if self.bits == 4 else _E4M3

    @property
    def scale_type(self) -> np.dtype[Any]:
        """Of a mode other than affine."""
        return _E8M0 if self.mode.startswith("mx") else _E4M3

    @property
    def levels(self) -> Levels:
        if self.mode == AFFINE:
            return Levels.of_integers(self.bits)
        return Levels.of_floats(self.code_type)

    @property
    def settings(self) -> dict[str, Any]:
        """As config.json and MLX's functions take it."""
        return {"group_size": self.group_size, "bits": self.bits, "mode": self.mode}

    @property
    def parts(self) -> tuple[str, ...]:
        return PARTS if self.mode == AFFINE else PARTS[:2]

    def for_width(self, width: int) -> "WeightFormat | None":
        """Return this format, with smaller groups if need be; None if none divides `width`."""
        if self.mode != AFFINE:
            return None if width % self.group_size else self
        group_size = group_size_for(width, self.group_size)
        return WeightFormat(self.bits, group_size) if group_size else None

    def specs(self, shape: Sequence[int], dtype: mx.Dtype = mx.float16) -> dict[str, TensorSpec]:
        """Return the tensors that store a weight of this shape, by the last part of their names."""
        *rows, columns = shape
        is_affine = self.mode == AFFINE
        words = TensorSpec((*rows, columns * self.bits // 32), mx.uint32)
        grid = TensorSpec((*rows, columns // self.group_size), dtype if is_affine else mx.uint8)
        return dict(zip(self.parts, [words, grid, grid], strict=False))

    def stored_bytes(self, shape: Sequence[int], dtype: mx.Dtype = mx.float16) -> int:
        return sum(spec.nbytes for spec in self.specs(shape, dtype).values())

    def table_width(self, columns: int) -> int:
        return columns // self.group_size * (2 + self.group_size * self.bits // 32)

    def table(self, found: Quantized) -> Words:
        """Return [rows, table_width]: for each group its scale, its bias and its packed codes."""
        grids = (grid.view(np.uint32)[..., None] for grid in (found.scales, found.biases))
        words = pack(found.codes, self.bits).reshape(*found.scales.shape, -1)
        return np.concatenate([*grids, words], axis=-1).reshape(len(words), -1)

    def parts_of(self, table: Words, dtype: mx.Dtype) -> list[NDArray[Any]]:
        """Return the rows of a `table` as the tensors of `specs`, each as `view` gives it."""
        groups = table.reshape(len(table), -1, self.table_width(self.group_size))
        words = groups[..., 2:].reshape(len(table), -1)
        scales, biases = (np.ascontiguousarray(groups[..., n]).view(np.float32) for n in (0, 1))
        if self.mode != AFFINE:
            return [words, scales.astype(self.scale_type).view(np.uint8)]
        return [words, *(view(mx.array(grid).astype(dtype)) for grid in (scales, biases))]

    def dense(self, parts: Sequence[NDArray[Any]]) -> Floats:
        """As `decode`, for NumPy's arrays and on the CPU."""
        if self.mode == AFFINE:
            return dequantize(parts[0], parts[1], parts[2], self.bits)
        return self.unpacked(parts).dense()

    def unpacked(self, parts: Sequence[NDArray[Any]]) -> Quantized:
        """Return the stored tensors' codes and grids, with all axes but the last as rows."""
        words, scales, *biases = (part.reshape(-1, part.shape[-1]) for part in parts)
        codes = unpack(words, self.bits).view(self.code_type)
        if biases:
            return Quantized(codes, widen(scales), widen(biases[0]))
        values = scales.view(self.scale_type).astype(np.float32)
        return Quantized(codes, values, np.zeros_like(values))

    def encode(self, weight: mx.array) -> Sequence[mx.array]:
        """Round plainly, as mlx-lm does, and return the tensors in the order of `specs`."""
        if self.mode != AFFINE or not (on_cpu() and backend.is_native()):
            return mx.quantize(weight, **self.settings)
        # The same codes: MLX's CPU loop has one thread and no vectors.
        specs = self.specs(weight.shape)
        words = np.empty(specs["weight"].shape, np.uint32)
        grids = np.empty((2, *specs["scales"].shape), np.float32)
        values = np.ascontiguousarray(view(weight))
        backend.kernels.round_plainly(values, self.bits, self.group_size, words, grids[0], grids[1])
        return [mx.array(words), *(mx.array(grid).astype(weight.dtype) for grid in grids)]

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


# The modes whose codes and scales are small floats.
FLOAT_FORMATS = {
    mode: WeightFormat(bits, group_size, mode)
    for mode, bits, group_size in [("mxfp4", 4, 32), ("nvfp4", 4, 16), ("mxfp8", 8, 32)]
}


def format_of(bits: float, group_size: float, scales: mx.Dtype) -> WeightFormat | None:
    """Return the format that has these bits, groups and type of scales, if MLX has one."""
    if bits % 1 or group_size % 1:
        return None
    size = int(bits), int(group_size)
    if scales == mx.uint8:
        return next((f for f in FLOAT_FORMATS.values() if (f.bits, f.group_size) == size), None)
    return WeightFormat(*size) if bits in BITS and group_size in GROUP_SIZES else None
