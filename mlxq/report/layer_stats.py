"""One layer's record, from its weight before and after quantizing.

This runs on every layer of every conversion, so it reads the weights in pieces that stay in cache.
"""

import math
from collections.abc import Iterator

import numpy as np
from numpy.typing import NDArray

from mlxq.errors import MlxqError
from mlxq.report.record import Histogram, LayerRecord

Floats = NDArray[np.float32]

OUTLIER_DEVIATIONS = 6  # standard deviations from the mean; a normal layer has no weight so far
_PIECE = 2**16
_SAMPLE = 2**15
_BINS = 40
_EXTREMES = 12


def measure_layer(
    name: str,
    weight: Floats,
    dequantized: Floats | None,
    *,
    bits: int | None,
    group_size: int | None,
    method: str | None,
    stored_bytes: int,
    output_error: float | None = None,
) -> LayerRecord:
    """`weight` and `dequantized` are [out, in] or [experts, out, in]; None means stored exactly."""
    low, high = float(weight.min()), float(weight.max())
    if not math.isfinite(high - low):
        raise MlxqError(f"{name} holds NaN or infinite weights.")
    # Sums of squares are taken in units of the largest weight, so float32 cannot overflow.
    unit = max(-low, high, 1e-30)
    norm = math.sqrt(sum(_squares(piece / unit) for piece in _pieces(weight))) * unit or 1.0
    error = 0.0 if dequantized is None else _distance(weight, dequantized, unit)
    if not math.isfinite(error):
        raise MlxqError(f"{name} holds NaN or infinite weights once quantized.")
    scale = (high - low) / 255
    return LayerRecord(
        name=name,
        shape=weight.shape,
        bits=bits,
        group_size=group_size,
        method=method,
        bytes=stored_bytes,
        min=low,
        max=high,
        scale=scale,
        weight_error=error / norm,
        one_scale_error=_rounding_distance(weight, low, scale) / norm,
        output_error=output_error,
        histogram=_histogram(weight, low, high),
    )


def _pieces(array: Floats) -> Iterator[Floats]:
    """All the values in order, a few rows at a time."""
    for matrix in array if array.ndim == 3 else [array]:
        rows = max(1, _PIECE // matrix.shape[-1])
        for start in range(0, len(matrix), rows):
            yield matrix[start : start + rows].ravel()


def _squares(values: Floats) -> float:
    # Not np.dot: BLAS would wake its threads for each piece.
    return float(np.einsum("i,i->", values, values))


def _distance(weight: Floats, other: Floats, unit: float) -> float:
    """‖weight − other‖."""
    total = 0.0
    for ours, theirs in zip(_pieces(weight), _pieces(other), strict=True):
        difference = ours - theirs
        difference /= unit
        total += _squares(difference)
    return math.sqrt(total) * unit


def _rounding_distance(weight: Floats, low: float, scale: float) -> float:
    """‖weight − rounded‖, where each rounded value is `low` plus a whole number of `scale`."""
    if np.float32(scale) == 0:
        return 0.0
    total = 0.0
    for piece in _pieces(weight):
        steps = piece - low
        steps /= scale
        steps -= np.rint(steps)
        total += _squares(steps)
    return math.sqrt(total) * scale


def _histogram(weight: Floats, smallest: float, largest: float) -> Histogram:
    sample = _sample(weight).astype(np.float64)
    mean, reach = float(sample.mean()), OUTLIER_DEVIATIONS * float(sample.std())
    low = float(np.float32(max(smallest, mean - reach)))
    high = float(np.float32(min(largest, mean + reach)))
    outliers, extremes = 0, np.empty(0, np.float32)
    if smallest < low or largest > high:
        for piece in _pieces(weight):
            outside = piece[(piece < low) | (piece > high)]
            outliers += outside.size
            extremes = np.concatenate([extremes, outside])
            if extremes.size > _EXTREMES:
                extremes = extremes[np.argpartition(abs(extremes - mean), -_EXTREMES)[-_EXTREMES:]]
    inside = sample[(sample >= low) & (sample <= high)]
    bins = ((inside - low) * (_BINS / ((high - low) or 1.0))).astype(np.intp).clip(max=_BINS - 1)
    counts = np.bincount(bins, minlength=_BINS) * ((weight.size - outliers) / max(inside.size, 1))
    return Histogram(
        low=low,
        high=high,
        counts=tuple(round(count) for count in counts.tolist()),
        outliers=outliers,
        extremes=tuple(float(f"{value:.5g}") for value in sorted(extremes.tolist())),
    )


def _sample(weight: Floats) -> Floats:
    """Evenly spaced values, at a stride that visits every column."""
    stride = max(1, weight.size // _SAMPLE)
    while math.gcd(stride, weight.shape[-1]) != 1:
        stride += 1
    return weight.flat[::stride]
