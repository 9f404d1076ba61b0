"""compressed-tensors' packed integers: value = (code - zero) x scale, by groups of inputs.

`weight_packed` holds each row's codes, the first in the lowest bits. `weight_zero_point`, if there
is one, is packed down its columns, and `weight_g_idx` may give each input's group.
"""

from collections.abc import Mapping
from typing import Any

import mlx.core as mx
import numpy as np

from mlxq.arrays import Floats, floats, view
from mlxq.converters.quantized.awq_gptq import integer_layer, misfit, words_of
from mlxq.converters.quantized.scaled_floats import weight_schemes
from mlxq.errors import MlxqError
from mlxq.quantize.packing import Codes, unpack
from mlxq.tensors.checkpoint import LazyTensor

Tensors = dict[str, LazyTensor]

_PARTS = ("packed", "scale", "shape", "zero_point", "g_idx")


def expand_packed(tensors: Tensors, settings: Mapping[str, Any]) -> Tensors:
    expanded, widths = dict(tensors), _stated_bits(settings)
    may_be_symmetric = _is_symmetric(settings)
    for name in (name for name in tensors if name.endswith(".weight_packed")):
        layer = name.removesuffix(".weight_packed")
        parts = {
            part: expanded.pop(key)
            for part in _PARTS
            if (key := f"{layer}.weight_{part}") in tensors
        }
        expanded[f"{layer}.weight"] = _layer(layer, parts, widths, may_be_symmetric)
    return expanded


def _stated_bits(settings: Mapping[str, Any]) -> list[int]:
    stated = [s.get("num_bits") for s in weight_schemes(settings) if s.get("type", "int") == "int"]
    return [bits for bits in (4, 8) if bits in stated]


def _is_symmetric(settings: Mapping[str, Any]) -> bool:
    return any(scheme.get("symmetric", True) for scheme in weight_schemes(settings))


def _layer(layer: str, parts: Tensors, widths: list[int], may_be_symmetric: bool) -> LazyTensor:
    packed, scales, zeros = parts["packed"], parts.get("scale"), parts.get("zero_point")
    if scales is None or not (zeros or may_be_symmetric):
        lacking = "zero_point" if scales else "scale"
        raise MlxqError(f"{packed.file} lacks {layer}.weight_{lacking}.")
    if not (
        len(packed.shape) == len(scales.shape) == 2
        and packed.size
        and scales.size
        and packed.dtype == mx.int32
        and mx.issubdtype(scales.dtype, mx.floating)
        and scales.shape[0] == packed.shape[0]
    ):
        raise misfit(layer, packed)
    outputs, length = packed.shape
    sizes = {bits: length * 32 // bits for bits in widths}
    if len(sizes) > 1 or (sizes and sizes[widths[0]] % scales.shape[1]):  # mixed, or padded
        shape = parts.get("shape")
        inputs = int(view(shape.load())[1]) if shape and shape.shape == (2,) else 0
        sizes = {bits: inputs for bits in widths if -(-inputs * bits // 32) == length}
    if len(sizes) != 1:
        raise misfit(layer, packed)
    ((bits, inputs),) = sizes.items()
    zeros_shape = (-(-outputs * bits // 32), scales.shape[1])
    if zeros and (zeros.shape, zeros.dtype) != (zeros_shape, mx.int32):
        raise misfit(layer, packed)

    def codes(rows: slice) -> Codes:
        words = view(packed.read(rows)).view(np.uint32)
        return unpack(np.pad(words, ((0, 0), (0, length % 2))), bits)[:, :inputs]

    def grid(rows: slice) -> tuple[Floats, Any]:
        if zeros is None:
            return floats(scales.read(rows)), 2 ** (bits - 1)
        words = words_of(zeros).T
        padded = np.pad(words, ((0, 0), (0, words.shape[1] % 2)))
        return floats(scales.read(rows)), unpack(padded, bits).T[:outputs][rows]

    shape_ = (outputs, inputs)
    count, order = scales.shape[1], parts.get("g_idx")
    return integer_layer(
        layer, shape_, bits, count, order, codes, grid, scales, "compressed-tensors"
    )
