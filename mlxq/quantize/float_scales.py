"""The scale of each group in mxfp4, nvfp4 and mxfp8, whose scales are small floats themselves."""

import ml_dtypes
import numpy as np

from mlxq.arrays import Floats
from mlxq.quantize.formats import WeightFormat
from mlxq.quantize.packing import Quantized

# The stored scales to try, counted from the one nearest to the largest weight over the top level.
# Four-bit floats are far apart at the top, so a larger scale that leaves 6 unused often wins.
_NEIGHBOURS = {
    np.dtype(ml_dtypes.float8_e8m0fnu): range(-2, 2),
    np.dtype(ml_dtypes.float8_e4m3fn): range(-4, 9),
}


def scales_to_try(weight_format: WeightFormat) -> tuple[Floats, range]:
    """Return every scale that `nearest_scale` gives, in order, and how far around it to look."""
    every = np.arange(256, dtype=np.uint8).view(weight_format.scale_type).astype(np.float32)
    usable = nearest_scale(every[every > 0], weight_format)
    return np.unique(usable), _NEIGHBOURS[weight_format.scale_type]


def nearest_scale(values: Floats, weight_format: WeightFormat, further: int = 0) -> Floats:
    """Return the nearest positive finite scale that can be stored, or the `further`th after it."""
    facts = ml_dtypes.finfo(weight_format.scale_type)
    ends = np.array([facts.smallest_subnormal, facts.max], facts.dtype)
    # Nothing is as small as 2^-100, and a GPU takes a subnormal for zero.
    least, most = np.maximum(ends.astype(np.float32), np.float32(2**-100))
    ends = np.array([least, most]).astype(facts.dtype).view(np.uint8)
    patterns = values.clip(least, most).astype(facts.dtype).view(np.uint8).astype(np.int16)
    moved = (patterns + further).clip(*ends).astype(np.uint8)
    scales: Floats = moved.view(facts.dtype).astype(np.float32)
    return scales


def search_scales(weight: Floats, importance: Floats, weight_format: WeightFormat) -> Quantized:
    """Quantize [rows, columns] to the least sum of importance[column] x error^2."""
    levels, size = weight_format.levels, weight_format.group_size
    groups, share = weight.reshape(len(weight), -1, size), importance.reshape(-1, size)
    fitting = np.abs(groups).max(-1) / np.float32(levels.top)
    unit = np.maximum(fitting, np.float32(2**-100))  # so that squares stay within float32
    best, least = nearest_scale(fitting, weight_format), np.full(fitting.shape, np.inf, np.float32)
    for further in _NEIGHBOURS[weight_format.scale_type]:
        scales = nearest_scale(fitting, weight_format, further)
        misses = groups / scales[..., None]
        misses -= levels.nearest(misses)
        misses *= (scales / unit)[..., None]
        errors = np.einsum("rgi,rgi,gi->rg", misses, misses, share)
        best, least = np.where(errors < least, scales, best), np.fmin(errors, least)
    codes = levels.nearest(groups / best[..., None]).astype(weight_format.code_type)
    return Quantized(codes.reshape(weight.shape), best, np.zeros_like(best))
