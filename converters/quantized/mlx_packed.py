"""Layers in MLX's own packed formats, expanded to float32 as they are loaded."""

from collections.abc import Mapping
from typing import Any

import mlx.core as mx

from mlxq.converters.checkpoint import LazyTensor
from mlxq.device import dequantized
from mlxq.errors import MlxqError
from mlxq.quantize import packing

# The modes whose scales are 8-bit floats, by bits and group size.
_FLOAT_MODES = {(4, 32): "mxfp4", (4, 16): "nvfp4", (8, 32): "mxfp8"}


def expand_mlx(
    tensors: Mapping[str, LazyTensor], quantization: Any, widths: Mapping[str, int]
) -> tuple[dict[str, LazyTensor], dict[str, tuple[int, int]]]:
    """`tensors` with no packed layer left, and the bits and group size that each layer had.

    `widths` has the last axis of each of the model's parameters. As in stock mlx-lm, it settles
    the precision of a layer that the config's `quantization` does not name.
    """
    expanded, precisions = dict(tensors), {}
    for layer in (name.removesuffix(".scales") for name in tensors if name.endswith(".scales")):
        words = tensors.get(f"{layer}.weight")
        if words is None or words.dtype != mx.uint32:
            continue
        scales, biases = expanded.pop(f"{layer}.scales"), expanded.pop(f"{layer}.biases", None)
        bits, group = _precision(layer, words, scales, quantization, widths.get(f"{layer}.weight"))
        expanded[f"{layer}.weight"] = unpacked(layer, words, scales, biases, bits, group)
        precisions[layer] = bits, group
    return expanded, precisions


def unpacked(
    layer: str,
    words: LazyTensor,
    scales: LazyTensor,
    biases: LazyTensor | None,
    bits: int,
    group: int,
) -> LazyTensor:
    """One layer's weight, [..., outputs, inputs], once its parts are seen to fit each other."""
    mode = _FLOAT_MODES.get((bits, group)) if scales.dtype == mx.uint8 else "affine"
    affine = (
        bits in packing.BITS
        and group in packing.GROUP_SIZES
        and biases is not None
        and biases.shape == scales.shape
        and all(mx.issubdtype(part.dtype, mx.floating) for part in (scales, biases))
    )
    if not (
        (affine if mode == "affine" else mode and biases is None)
        and len(words.shape) >= 2
        and words.size
        and scales.shape == (*words.shape[:-1], words.shape[-1] * 32 / bits / group)
    ):
        raise MlxqError(
            f"{words.file}: the weight, scales and biases of {layer} do not make a layer of "
            f"{bits} bits in groups of {group}. Is the config this model's?"
        )

    def read(rows: slice) -> mx.array:
        codes, steps = words.read(rows), scales.read(rows)
        if biases is None:
            return mx.dequantize(codes, steps, mode=str(mode), dtype=mx.float32)
        return dequantized(codes, steps, biases.read(rows), bits, group)

    shape = (*words.shape[:-1], scales.shape[-1] * group)
    return LazyTensor(
        shape, mx.float32, read, words.file, f"{bits}-bit {mode}", words.read_ahead, words.divisible
    )


def _precision(
    layer: str, words: LazyTensor, scales: LazyTensor, quantization: Any, width: int | None
) -> tuple[int, int]:
    stated = quantization.get(layer) if isinstance(quantization, dict) else None
    if not isinstance(stated, dict) and width and words.shape and scales.shape and scales.size:
        return words.shape[-1] * 32 // width, width // scales.shape[-1]
    match stated if isinstance(stated, dict) else quantization:
        case {"bits": int(bits), "group_size": int(group)}:
            return bits, group
    raise MlxqError(f"{words.file}: {layer} is packed, but the config lacks its bits and group.")
