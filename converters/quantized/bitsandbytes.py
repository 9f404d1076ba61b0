"""Layers that bitsandbytes saved: int8 with a scale for each row, or NF4 and FP4 in blocks."""

import math
from collections.abc import Mapping
from typing import Any

import mlx.core as mx
import numpy as np

from mlxq.arrays import floats, view
from mlxq.converters.containers.byte_ranges import checked_shape
from mlxq.converters.fields import Fields
from mlxq.converters.quantized.awq_gptq import misfit
from mlxq.errors import MlxqError
from mlxq.files.textfiles import decode_text, parse_json
from mlxq.tensors.checkpoint import LazyTensor

Tensors = dict[str, LazyTensor]

_STATE = ".quant_state.bitsandbytes__"
_STATE_BYTES = 2**16
_TYPES = {"float16": mx.float16, "bfloat16": mx.bfloat16, "float32": mx.float32}


def expand_bitsandbytes(tensors: Tensors, settings: Mapping[str, Any]) -> Tensors:
    expanded = dict(tensors)
    for name in tensors:
        if name.endswith(".SCB"):
            layer = name.removesuffix(".SCB")
            expanded[f"{layer}.weight"] = _int8(layer, expanded)
        elif _STATE in name:
            weight = name.partition(_STATE)[0]
            expanded[weight] = _four_bits(weight, expanded.pop(name), expanded)
    return expanded


def _take(tensors: Tensors, name: str, beside: LazyTensor) -> LazyTensor:
    if name not in tensors:
        raise MlxqError(f"{beside.file} lacks {name}.")
    return tensors.pop(name)


def _int8(layer: str, tensors: Tensors) -> LazyTensor:
    peaks, layout = tensors.pop(f"{layer}.SCB"), tensors.pop(f"{layer}.weight_format", None)
    codes = _take(tensors, f"{layer}.weight", peaks)
    if layout and layout.load().any():
        raise MlxqError(
            f"{codes.file}: {layer} is in a GPU's own layout. Save it with a newer bitsandbytes."
        )
    if not (
        codes.dtype == mx.int8
        and len(codes.shape) == 2
        and peaks.shape == codes.shape[:1]
        and mx.issubdtype(peaks.dtype, mx.floating)
    ):
        raise misfit(layer, codes)

    def read(rows: slice) -> mx.array:
        with np.errstate(all="ignore"):  # NaN and infinity are refused later, by name
            return mx.array(view(codes.read(rows)) * (floats(peaks.read(rows))[:, None] / 127))

    return LazyTensor(codes.shape, mx.float32, read, codes.file, "8-bit bitsandbytes")


def _four_bits(name: str, state: LazyTensor, tensors: Tensors) -> LazyTensor:
    """Two codes to a byte, the first in the high half. Blocks run on across the ends of rows."""
    if state.dtype != mx.uint8 or state.size > _STATE_BYTES:
        raise misfit(name, state)
    stated = parse_json(decode_text(view(state.load()).tobytes(), state.file), state.file)
    if not isinstance(stated, dict):
        raise misfit(name, state)
    fields, shape = Fields(stated, state.file), checked_shape(stated.get("shape"), state.file, name)
    packed, peaks, levels = (_take(tensors, name + s, state) for s in ("", ".absmax", ".quant_map"))
    size, block = math.prod(shape), fields.count("blocksize")
    wanted = [(peaks, -(-size // block)), (levels, 16)]
    if is_nested := fields.has("nested_blocksize"):
        nested_peaks, nested_levels = (
            _take(tensors, f"{name}.nested_{part}", state) for part in ("absmax", "quant_map")
        )
        nested_block, offset = fields.count("nested_blocksize"), fields.number("nested_offset")
        wanted += [(nested_peaks, -(-peaks.size // nested_block)), (nested_levels, 256)]
    if not (
        len(shape) >= 2
        and size
        and packed.nbytes == -(-size // 2)
        and packed.shape[1:] == (1,)
        and (peaks.dtype == mx.uint8) == is_nested
        and all(tensor.shape == (count,) for tensor, count in wanted)
    ):
        raise misfit(name, packed)
    dtype, per_item = _TYPES.get(fields.text("dtype"), mx.float32), 2 * packed.dtype.size

    def read(rows: slice) -> mx.array:
        start, stop = (row * (size // shape[0]) for row in rows.indices(shape[0])[:2])
        items = packed.read(slice(start // per_item, -(-stop // per_item)))
        pairs = view(items).view(np.uint8).reshape(-1, 1)
        codes = np.hstack([pairs >> 4, pairs & 15]).reshape(-1)[start % per_item :][: stop - start]
        first, last = start // block, -(-stop // block)
        with np.errstate(all="ignore"):  # NaN and infinity are refused later, by name
            if is_nested:
                scales = floats(nested_levels.load())[view(peaks.read(slice(first, last)))]
                scales *= floats(nested_peaks.load())[np.arange(first, last) // nested_block]
                scales += np.float32(offset)
            else:
                scales = floats(peaks.read(slice(first, last)))
            counts = np.diff((np.arange(first, last + 1) * block).clip(start, stop))
            values = floats(levels.load())[codes] * scales.repeat(counts)
        return mx.array(values.reshape(-1, *shape[1:])).astype(dtype)

    return LazyTensor(shape, dtype, read, packed.file, "4-bit bitsandbytes")
