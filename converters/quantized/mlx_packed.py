"""Layers in MLX's own packed formats, expanded to float32 as they are loaded."""

from collections.abc import Mapping
from typing import Any

import mlx.core as mx

from mlxq.arrays import view
from mlxq.converters.quantized.grids import with_grid
from mlxq.errors import MlxqError
from mlxq.quantize.formats import GLOBAL_SCALE, PARTS, WeightFormat, format_of
from mlxq.quantize.packing import Quantized
from mlxq.tensors.checkpoint import LazyTensor, Packing
from mlxq.tensors.ops import extents_of


def expand_mlx(
    tensors: Mapping[str, LazyTensor], quantization: Any, widths: Mapping[str, int]
) -> tuple[dict[str, LazyTensor], dict[str, WeightFormat]]:
    """`tensors` with no packed layer left, and the format that each layer had.

    `widths` has the last axis of each of the model's parameters. As in stock mlx-lm, it settles
    the precision of a layer that the config's `quantization` does not name.
    """
    expanded, formats = dict(tensors), {}
    for layer in (name.removesuffix(".scales") for name in tensors if name.endswith(".scales")):
        words = tensors.get(f"{layer}.weight")
        if words is None or words.dtype != mx.uint32:
            continue
        names = {part: f"{layer}.{part}" for part in (*PARTS, GLOBAL_SCALE)}
        parts = {part: expanded.pop(name) for part, name in names.items() if name in tensors}
        width = widths.get(f"{layer}.weight")
        bits, group = _format_text(layer, words, parts["scales"], quantization, width)
        expanded[f"{layer}.weight"] = weight = unpacked(layer, parts, bits, group)
        assert weight.packing is not None
        formats[layer] = weight.packing.format
    return expanded, formats


def unpacked(layer: str, parts: Mapping[str, LazyTensor], bits: int, group: int) -> LazyTensor:
    """Return a layer's weight, [..., outputs, inputs], once its parts are seen to fit together."""
    words, scales = parts["weight"], parts["scales"]
    format_ = format_of(bits, group, scales.dtype)
    shape = (*words.shape[:-1], scales.shape[-1] * group if scales.shape else 0)
    wanted = {part: s.shape for part, s in format_.specs(shape).items()} if format_ else {}
    if format_ and format_.mode == "nvfp4" and GLOBAL_SCALE in parts and len(shape) == 3:
        wanted[GLOBAL_SCALE] = shape[:1]
    grids = (scales, parts["biases"]) if "biases" in parts else ()
    if not (
        format_
        and wanted == {part: tensor.shape for part, tensor in parts.items()}
        and len(shape) >= 2
        and words.size
        and all(mx.issubdtype(grid.dtype, mx.floating) for grid in grids)
    ):
        raise MlxqError(
            f"{words.file}: the weight, scales and biases of {layer} do not make a layer of "
            f"{bits} bits in groups of {group}. Is the config this model's?"
        )

    def read(rows: slice) -> mx.array:
        return format_.decode(**{part: tensor.read(rows) for part, tensor in parts.items()})

    def grid(rows: slice) -> Quantized:
        return format_.unpacked([view(parts[part].read(rows)) for part in wanted])

    stored_as = f"{bits}-bit {format_.mode}"
    weight = LazyTensor(
        shape, mx.float32, read, words.file, stored_as, extents_of(parts.values()), words.divisible
    )
    if GLOBAL_SCALE in parts:
        return weight.packed_as(Packing(format_, None))
    return with_grid(weight, format_, grid)


def _format_text(
    layer: str, words: LazyTensor, scales: LazyTensor, quantization: Any, width: int | None
) -> tuple[int, int]:
    stated = quantization.get(layer) if isinstance(quantization, dict) else None
    if not isinstance(stated, dict) and width and words.shape and scales.shape and scales.size:
        return words.shape[-1] * 32 // width, width // scales.shape[-1]
    match stated if isinstance(stated, dict) else quantization:
        case {"bits": int(bits), "group_size": int(group)}:
            return bits, group
    raise MlxqError(f"{words.file}: {layer} is packed, but the config lacks its bits and group.")
