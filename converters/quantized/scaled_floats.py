"""Weights kept as 8-bit or 4-bit floats with scales beside them."""

import math
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import mlx.core as mx
import numpy as np

from mlxq.arrays import floats
from mlxq.converters.quantized.methods import objects_in
from mlxq.converters.quantized.mlx_packed import unpacked
from mlxq.errors import MlxqError
from mlxq.tensors.checkpoint import LazyTensor
from mlxq.tensors.ops import cast

Tensors = dict[str, LazyTensor]

# Scales for quantizing activations and the KV cache, which stay float here.
_ACTIVATION_SCALES = (
    ".input_scale",
    ".input_scale_ub",
    ".input_global_scale",
    ".k_proj.k_bias",
    ".v_proj.v_bias",
    ".activation_scale",
    ".output_scale",
    *(f".{kind}_scale" for kind in ("q", "k", "v", "kv", "prob")),
)


def is_fp8(tensor: LazyTensor) -> bool:
    return (tensor.stored_as or "").startswith("float8")


def _without_activation_scales(tensors: Tensors) -> Tensors:
    return {
        name: tensor for name, tensor in tensors.items() if not name.endswith(_ACTIVATION_SCALES)
    }


def weight_schemes(settings: Mapping[str, Any]) -> list[dict[str, Any]]:
    """Return how compressed-tensors says that each group of layers stores its weights."""
    return objects_in([group.get("weights") for group in objects_in(settings.get("config_groups"))])


def expand_fp8(tensors: Tensors, settings: Mapping[str, Any]) -> Tensors:
    """Each 8-bit weight times its scale, which may be one number, one a row or one a block.

    Despite its name, `weight_scale_inv` is multiplied by too.
    """
    expanded = _without_activation_scales(tensors)
    for name, weight in tensors.items():
        if not is_fp8(weight) or name not in expanded or len(weight.shape) < 2:
            continue
        names = (f"{name}_scale_inv", f"{name}_scale", name.removesuffix("weight") + "scale")
        if scale_name := next((n for n in names if n in expanded), None):
            expanded[name] = _scaled(name, weight, expanded.pop(scale_name), settings)
        elif settings and "scale" not in name.rpartition(".")[2]:
            raise MlxqError(f"{weight.file} lacks the scale of {name}, which is stored as FP8.")
    return expanded


def expand_mxfp4(tensors: Tensors, settings: Mapping[str, Any]) -> Tensors:
    """Expand gpt-oss's experts: `_blocks` of 32 values in 16 bytes, each with a power of two."""
    expanded = dict(tensors)
    for layer in (name.removesuffix("_blocks") for name in tensors if name.endswith("_blocks")):
        blocks, scales = expanded.pop(f"{layer}_blocks"), expanded.pop(f"{layer}_scales", None)
        if scales is None or blocks.dtype != mx.uint8 or blocks.shape != (*scales.shape, 16):
            raise MlxqError(f"{blocks.file}: {layer}_blocks has no scales that fit it.")
        shape = (*blocks.shape[:-2], math.prod(blocks.shape[-2:]) // 4)
        words = blocks.rowwise(lambda array: array.view(mx.uint32).flatten(-2), shape, mx.uint32)
        weight = unpacked(layer, {"weight": words, "scales": scales}, 4, 32)
        narrow = cast(weight, mx.bfloat16)  # exact
        expanded[f"{layer}.weight"] = replace(narrow, stored_as=weight.stored_as).packed_as(
            weight.packing
        )
    return expanded


def _scaled(
    name: str, weight: LazyTensor, scale: LazyTensor, settings: Mapping[str, Any]
) -> LazyTensor:
    *stack, rows, columns = weight.shape
    grid: tuple[int, ...] = scale.shape
    if scale.size == 1:
        grid = (1,) * len(weight.shape)
    elif scale.shape == (*stack, rows):
        grid = (*stack, rows, 1)
    block = None
    if len(grid) == len(weight.shape) and grid[:-2] in (tuple(stack), (1,) * len(stack)):
        block = _block_size((rows, columns), grid[-2:], settings)
    if block is None or not mx.issubdtype(scale.dtype, mx.floating):
        raise MlxqError(
            f"{weight.file}: the scale of {name}, {list(scale.shape)}, does not fit its shape "
            f"{list(weight.shape)} in a way that mlxq knows."
        )
    height, width = block

    def read(span: slice) -> mx.array:
        down, across = np.arange(rows) // height, np.arange(columns) // width
        scales = floats(scale.load()).reshape(grid)
        if stack:
            scales = np.broadcast_to(scales, (*stack, *grid[-2:]))[span]
        factors = scales[..., down if stack else down[span], :][..., across]
        return (weight.read(span).astype(mx.float32) * mx.array(factors)).astype(mx.bfloat16)

    return replace(weight, read=read)


def _block_size(
    shape: tuple[int, ...], grid: tuple[int, ...], settings: Mapping[str, Any]
) -> list[int] | None:
    """The rows and columns that share a scale: as the settings say, or else an even split."""
    stated = [scheme.get("block_structure") for scheme in weight_schemes(settings)]
    for block in (settings.get("weight_block_size"), *stated):
        match block:
            case [int(down), int(across)] if 0 < down < 2**31 and 0 < across < 2**31:
                if grid == (-(-shape[0] // down), -(-shape[1] // across)):
                    return [down, across]
    if all(size and count and size % count == 0 for size, count in zip(shape, grid, strict=True)):
        return [size // count for size, count in zip(shape, grid, strict=True)]
    return None
