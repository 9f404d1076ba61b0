"""NVFP4 as NVIDIA's ModelOpt and compressed-tensors store it.

A byte holds two E2M1 codes, the first in its low half. Each 16 inputs share an E4M3 scale, and the
layer has one more in float32, which ModelOpt multiplies by and compressed-tensors divides by.
MLX's nvfp4 has no place for that one in a linear layer, so the codes cannot be carried over.
"""

from dataclasses import replace

import ml_dtypes
import mlx.core as mx
import numpy as np

from mlxq.arrays import floats, view
from mlxq.converters.quantized.awq_gptq import misfit
from mlxq.converters.quantized.grids import roomy_format
from mlxq.errors import MlxqError
from mlxq.tensors.checkpoint import LazyTensor, Packing

Tensors = dict[str, LazyTensor]

_GROUP_SIZE = 16
_LEVELS = np.arange(16, dtype=np.uint8).view(ml_dtypes.float4_e2m1fn).astype(np.float32)
_PAIRS = np.stack([np.tile(_LEVELS, 16), _LEVELS.repeat(16)], axis=-1)  # by their byte
# By the name of the codes: that of the layer's own scale, and what is done with it.
_LAYOUTS = {
    "weight": ("weight_scale_2", np.multiply),
    "weight_packed": ("weight_global_scale", np.divide),
}


def expand_nvfp4(tensors: Tensors) -> Tensors:
    """Return `tensors` with floats in place of each layer that is stored as bytes."""
    expanded = dict(tensors)
    for name, codes in tensors.items():
        layer, _, last = name.rpartition(".")
        if last not in _LAYOUTS or codes.dtype != mx.uint8:
            continue
        overall, combine = _LAYOUTS[last]
        names = [f"{layer}.weight_scale", f"{layer}.{overall}"]
        if lacking := [each for each in names if each not in tensors]:
            raise MlxqError(f"{codes.file} lacks {lacking[0]}, which a layer in NVFP4 needs.")
        parts = [expanded.pop(each) for each in (name, *names)]
        expanded[f"{layer}.weight"] = _layer(layer, combine, *parts)
    return expanded


def _layer(
    layer: str, combine: np.ufunc, codes: LazyTensor, scales: LazyTensor, overall: LazyTensor
) -> LazyTensor:
    if not (
        len(scales.shape) == 2
        and scales.size
        and codes.shape == (scales.shape[0], scales.shape[1] * _GROUP_SIZE // 2)
        and overall.size == 1
        and all(mx.issubdtype(part.dtype, mx.floating) for part in (scales, overall))
    ):
        raise misfit(layer, codes)
    shape = (codes.shape[0], 2 * codes.shape[1])

    def read(rows: slice) -> mx.array:
        values = _PAIRS.take(view(codes.read(rows)), axis=0).reshape(-1, _GROUP_SIZE)
        with np.errstate(all="ignore"):  # NaN and infinity are refused later, by name
            steps = combine(floats(scales.read(rows)), floats(overall.load()).reshape(1))
            values *= steps.reshape(-1, 1)
        return mx.array(values.reshape(-1, shape[1])).astype(mx.bfloat16)

    weight = replace(codes, shape=shape, dtype=mx.bfloat16, read=read, stored_as="NVFP4")
    return weight.packed_as(Packing(roomy_format(4 + 8 / _GROUP_SIZE), None))
