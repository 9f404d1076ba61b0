"""ggml's types. The `gguf` package gives their values, and here are the codes of those that fit."""

from collections.abc import Callable
from dataclasses import replace

import ml_dtypes
import mlx.core as mx
import numpy as np

from mlxq.arrays import Floats, view
from mlxq.converters.containers.gguf_file import StoredTensor
from mlxq.converters.quantized.grids import roomy_format, with_grid
from mlxq.errors import MlxqError
from mlxq.quantize.formats import FLOAT_FORMATS, WeightFormat
from mlxq.quantize.packing import Codes, Quantized
from mlxq.tensors.checkpoint import LazyTensor, Packing

Blocks = Codes  # [blocks, the bytes of one]
Parts = tuple[Codes, Floats, Floats]

_FLOATS = {"F32": mx.float32, "F16": mx.float16, "BF16": mx.bfloat16}


def _half(blocks: Blocks, at: int) -> Floats:
    return np.ascontiguousarray(blocks[:, at : at + 2]).view(np.float16).astype(np.float32)


def _nibbles(data: Codes) -> Codes:
    """Return the low halves of the last axis's bytes, and then the high ones."""
    return np.concatenate([data & 15, data >> 4], axis=-1)


def _small_codes(data: Codes) -> Codes:
    """Return 32 codes from their 16 bytes, after 4 bytes of fifth bits if there are any."""
    codes = _nibbles(data[:, -16:])
    if data.shape[1] > 16:
        codes |= np.unpackbits(data[:, :4], axis=1, bitorder="little") << 4
    return codes


def _centred(blocks: Blocks) -> Parts:
    scales, zero = _half(blocks, 0), 8 if blocks.shape[1] == 18 else 16
    return _small_codes(blocks[:, 2:]), scales, -zero * scales


def _with_minimum(blocks: Blocks) -> Parts:
    return _small_codes(blocks[:, 4:]), _half(blocks, 0), _half(blocks, 2)


def _signed_bytes(blocks: Blocks) -> Parts:
    scales = _half(blocks, 0)
    return blocks[:, 2:] ^ np.uint8(128), scales, -128 * scales


def _super_blocks(blocks: Blocks) -> Parts:
    from gguf.quants import Q4_K

    steps, minima = Q4_K.get_scale_min(np.ascontiguousarray(blocks[:, 4:16]))
    codes = _nibbles(blocks[:, -128:].reshape(-1, 4, 32)).reshape(-1, 8, 32)
    if blocks.shape[1] > 144:
        codes |= np.unpackbits(blocks[:, None, 16:48], axis=1, bitorder="little") << 4
    return codes, _half(blocks, 0) * steps, -_half(blocks, 2) * minima


def _small_floats(blocks: Blocks) -> Parts:
    scales = blocks[:, :1].view(ml_dtypes.float8_e8m0fnu).astype(np.float32)
    return _nibbles(blocks[:, 1:]).view(ml_dtypes.float4_e2m1fn), scales, np.zeros_like(scales)


_FITTING: dict[str, tuple[WeightFormat, Callable[[Blocks], Parts]]] = {
    "Q4_0": (WeightFormat(4, 32), _centred),
    "Q5_0": (WeightFormat(5, 32), _centred),
    "Q4_1": (WeightFormat(4, 32), _with_minimum),
    "Q5_1": (WeightFormat(5, 32), _with_minimum),
    "Q8_0": (WeightFormat(8, 32), _signed_bytes),
    "Q4_K": (WeightFormat(4, 32), _super_blocks),
    "Q5_K": (WeightFormat(5, 32), _super_blocks),
    "MXFP4": (FLOAT_FORMATS["mxfp4"], _small_floats),
}


def expand_ggml(name: str, stored: StoredTensor) -> LazyTensor:
    import gguf

    data, shape, kind = stored.data, stored.shape, gguf.GGMLQuantizationType[stored.kind]
    if len(shape) == 1:  # its bytes are not by rows
        whole = replace(
            stored, shape=(1, *shape), data=data.then(lambda a: a[None], (1, data.size))
        )
        return expand_ggml(name, whole).then(lambda row: row[0], shape)
    if dtype := _FLOATS.get(stored.kind):
        return data.rowwise(lambda array: array.view(dtype), shape, dtype)
    block, block_bytes = gguf.GGML_QUANT_SIZES[kind]
    try:
        gguf.dequantize(np.zeros((1, block_bytes), np.uint8), kind)
    except NotImplementedError:
        raise MlxqError(
            f"{data.file}: {name} is {stored.kind}, which mlxq does not read."
        ) from None

    def values(array: mx.array) -> mx.array:
        with np.errstate(all="ignore"):  # NaN and infinity are refused later, by name
            return mx.array(gguf.dequantize(view(array), kind))

    weight = replace(data.rowwise(values, shape, mx.float32), stored_as=stored.kind)
    if stored.kind not in _FITTING:
        return weight.packed_as(Packing(roomy_format(8 * block_bytes / block), None))
    format_, split = _FITTING[stored.kind]

    def grid(rows: slice) -> Quantized:
        codes, *grids = split(view(data.read(rows)).reshape(-1, block_bytes))
        scales, biases = (each.reshape(-1, shape[-1] // format_.group_size) for each in grids)
        return Quantized(codes.reshape(-1, shape[-1]), scales, biases)

    return with_grid(weight, format_, grid)
