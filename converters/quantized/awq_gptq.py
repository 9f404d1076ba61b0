"""Layers that AutoAWQ and AutoGPTQ packed: value = (code - zero) x scale, by groups of inputs.

Both store `qweight`, `qzeros` [groups, outputs x bits / 32] and `scales` [groups, outputs]. GPTQ
packs `qweight` along the inputs and may give each input's group in `g_idx`; AWQ packs it along
the outputs, in an order of its own.
"""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import mlx.core as mx
import numpy as np
from numpy.typing import NDArray

from mlxq.arrays import Floats, floats, view
from mlxq.converters.quantized.grids import fitting_format, from_grid, with_grid
from mlxq.errors import MlxqError
from mlxq.quantize.packing import Codes, Quantized, unpack
from mlxq.tensors.checkpoint import LazyTensor

Tensors = dict[str, LazyTensor]

_AWQ_ORDER = [0, 4, 1, 5, 2, 6, 3, 7]  # where each of eight outputs lies in its word


def expand_awq(tensors: Tensors, settings: Mapping[str, Any]) -> Tensors:
    expanded = dict(tensors)
    for layer in _layers(tensors):
        expanded[f"{layer}.weight"] = _awq_layer(expanded, layer)
    return expanded


def expand_gptq(tensors: Tensors, settings: Mapping[str, Any], zero_offset: int) -> Tensors:
    """The first format stores each zero point less a `zero_offset` of one."""
    expanded = dict(tensors)
    for layer in _layers(tensors):
        expanded[f"{layer}.weight"] = _gptq_layer(expanded, layer, settings, zero_offset)
    return expanded


def _awq_layer(tensors: Tensors, layer: str) -> LazyTensor:
    weight, zeros, scales, bits = _take(tensors, layer)
    count, outputs = scales.shape
    if bits != 4 or weight.shape[1] != zeros.shape[1]:
        raise misfit(layer, weight)

    def codes(tensor: LazyTensor, rows: slice) -> Codes:
        start, stop, _ = rows.indices(outputs)
        packed = unpack(words_of(tensor)[:, start // 8 : -(-stop // 8)], 4)
        ordered = packed.reshape(len(packed), -1, 8)[..., _AWQ_ORDER].reshape(packed.shape)
        return ordered.T[start % 8 :][: stop - start]

    def grid(rows: slice) -> tuple[Floats, Codes]:
        return floats(scales.load()).T[rows], codes(zeros, rows)

    shape = (outputs, weight.shape[0])
    return integer_layer(layer, shape, 4, count, None, partial(codes, weight), grid, scales, "AWQ")


def _gptq_layer(
    tensors: Tensors, layer: str, settings: Mapping[str, Any], zero_offset: int
) -> LazyTensor:
    weight, zeros, scales, bits = _take(tensors, layer)
    order, (count, outputs) = tensors.pop(f"{layer}.g_idx", None), scales.shape
    inputs = weight.shape[0] * 32 // max(bits, 1)
    if bits not in (2, 3, 4, 8) or weight.shape != (inputs * bits / 32, outputs):
        raise misfit(layer, weight)
    if order is None and ((settings.get("desc_act") and count > 1) or inputs % count):
        raise MlxqError(f"{weight.file} lacks {layer}.g_idx, which gives each input's group.")
    if inputs % 8 or outputs % 8:
        raise misfit(layer, weight)

    def codes(rows: slice) -> Codes:
        return unpack(words_of(weight).T[rows], bits)

    def grid(rows: slice) -> tuple[Floats, Codes]:
        starts = (unpack(words_of(zeros), bits) + np.uint8(zero_offset)) & np.uint8(2**bits - 1)
        return floats(scales.load()).T[rows], starts.T[rows]

    return integer_layer(layer, (outputs, inputs), bits, count, order, codes, grid, scales, "GPTQ")


def integer_layer(
    layer: str,
    shape: tuple[int, int],
    bits: int,
    group_count: int,
    order: LazyTensor | None,
    codes: Callable[[slice], Codes],
    grid: Callable[[slice], tuple[Floats, Any]],
    scales: LazyTensor,
    tool: str,
) -> LazyTensor:
    """Return a weight from its rows' `codes`, and their groups' scales and zeros.

    `order` gives each input's group. Unless those come in turn, no MLX format fits.
    """
    size, groups = shape[1] // group_count, None
    if order:
        if order.shape != shape[1:] or not mx.issubdtype(order.dtype, mx.integer):
            raise misfit(layer, order)
        groups = view(order.load())
        if groups.min() < 0 or groups.max() >= group_count:
            raise misfit(layer, order)
        if size and np.array_equal(groups, np.arange(shape[1]) // size):
            groups = None
    elif shape[1] % group_count:
        raise misfit(layer, scales)

    def read(rows: slice) -> Quantized:
        steps, zeros = grid(rows)
        with np.errstate(all="ignore"):  # NaN and infinity are refused later, by name
            biases = -steps * zeros
        if groups is not None:
            steps, biases = steps[:, groups], biases[:, groups]
        return Quantized(codes(rows), steps, biases)

    weight = from_grid(shape, scales.dtype, read, scales.file, f"{bits}-bit {tool}")
    return with_grid(weight, fitting_format(bits, size) if groups is None else None, read)


def _layers(tensors: Tensors) -> list[str]:
    return [name.removesuffix(".qweight") for name in tensors if name.endswith(".qweight")]


def _take(tensors: Tensors, layer: str) -> tuple[LazyTensor, LazyTensor, LazyTensor, int]:
    """Remove a layer's qweight, qzeros and scales from `tensors`; they tell its bits."""
    weight = tensors.pop(f"{layer}.qweight")
    zeros, scales = tensors.pop(f"{layer}.qzeros", None), tensors.pop(f"{layer}.scales", None)
    if zeros is None or scales is None:
        raise MlxqError(f"{weight.file} lacks {layer}.{'scales' if zeros else 'qzeros'}.")
    if not (
        all(len(part.shape) == 2 and part.size for part in (weight, zeros, scales))
        and weight.dtype == zeros.dtype == mx.int32
        and mx.issubdtype(scales.dtype, mx.floating)
        and zeros.shape[0] == scales.shape[0]
        and zeros.shape[1] * 32 % scales.shape[1] == 0
    ):
        raise misfit(layer, weight)
    return weight, zeros, scales, zeros.shape[1] * 32 // scales.shape[1]


def words_of(tensor: LazyTensor) -> NDArray[np.uint32]:
    return view(tensor.load()).view(np.uint32)


def misfit(layer: str, weight: LazyTensor) -> MlxqError:
    return MlxqError(
        f"{weight.file}: the packed tensors of {layer} do not fit each other, or the method that "
        "the config's quantization_config names."
    )
