"""A weight that is given by its codes, scales and biases."""

from collections.abc import Callable
from pathlib import Path

import mlx.core as mx
import numpy as np

from mlxq.quantize.formats import WeightFormat
from mlxq.quantize.packing import BITS, GROUP_SIZES, Quantized
from mlxq.tensors.checkpoint import LazyTensor, Packing

# A span of the first axis, with all axes but the last taken as rows.
Reader = Callable[[slice], Quantized]


def fitting_format(bits: int, group_size: int) -> WeightFormat | None:
    """Return MLX's format for these codes. A larger group becomes several with one scale."""
    return WeightFormat(bits, max(GROUP_SIZES)).for_width(group_size) if bits in BITS else None


def roomy_format(bits: float) -> WeightFormat:
    """Return a format that adds little to the loss of weights that had `bits` in another."""
    return WeightFormat(next((width for width in BITS if width > max(bits, 3)), 8), 64)


def from_grid(
    shape: tuple[int, ...], dtype: mx.Dtype, read: Reader, file: Path, stored_as: str
) -> LazyTensor:
    def values(rows: slice) -> mx.array:
        with np.errstate(all="ignore"):  # NaN and infinity are refused later, by name
            dense = read(rows).dense()
        return mx.array(dense.reshape(-1, *shape[1:])).astype(dtype)

    return LazyTensor(shape, dtype, values, file, stored_as)


def with_grid(weight: LazyTensor, format_: WeightFormat | None, read: Reader) -> LazyTensor:
    """Return `weight`, marked as already being in `format_`, whose groups may be smaller."""
    if format_ is None:
        return weight
    *rows, columns = weight.shape
    shape = (*rows, format_.table_width(columns))

    def table(span: slice) -> mx.array:
        found = read(span)
        times = columns // format_.group_size // found.scales.shape[-1]
        scales, biases = (grid.repeat(times, -1) for grid in (found.scales, found.biases))
        return mx.array(format_.table(Quantized(found.codes, scales, biases))).reshape(
            -1, *shape[1:]
        )

    packed = LazyTensor(shape, mx.uint32, table, weight.file, divisible=weight.divisible)
    return weight.packed_as(Packing(format_, packed))
