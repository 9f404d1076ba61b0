"""One layer's record, from its weight before and after quantizing."""

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

from mlxq.arrays import Floats, ends, floats, view, widen
from mlxq.cpu import backend
from mlxq.errors import DamagedModel, MlxqError
from mlxq.quantize.formats import AFFINE, WeightFormat
from mlxq.report.record import Histogram, LayerRecord
from mlxq.tensors.checkpoint import LazyTensor
from mlxq.tensors.chunks import spans
from mlxq.tensors.ops import shared_spans

OUTLIER_DEVIATIONS = 6  # standard deviations from the mean; a normal layer has no weight so far
_SAMPLE = 2**15
_BINS = 40
_EXTREMES = 12


class LayerMeter:
    """Reads a weight once for its range. Then `add` all of it, in pieces, and take the `record`."""

    def __init__(self, name: str, weight: LazyTensor) -> None:
        self._name, self._shape, self._size = name, weight.shape, weight.size
        stride = max(1, weight.size // _SAMPLE)
        while math.gcd(stride, weight.shape[-1]) != 1:  # so that it visits every column
            stride += 1
        ranges, samples, passed = [], [], 0
        for piece in (view(weight.read(span)) for span in spans(weight)):
            ranges.append(ends(piece))
            samples.append(widen(piece.flat[-passed % stride :: stride]))
            passed += piece.size
        self._min, self._max = float(np.min(ranges)), float(np.max(ranges))
        if not math.isfinite(self._max - self._min):
            raise DamagedModel(f"{name} holds NaN or infinite weights.")
        self._scale = (self._max - self._min) / 255
        self._sample = np.concatenate(samples).astype(np.float64)
        self._mean, reach = float(self._sample.mean()), OUTLIER_DEVIATIONS * self._sample.std()
        self._low = float(np.float32(max(self._min, self._mean - reach)))
        self._high = float(np.float32(min(self._max, self._mean + reach)))
        # Sums of squares are taken in units of the largest weight, so float32 cannot overflow.
        self._unit = max(-self._min, self._max, 1e-30)
        self._squares = np.zeros(3)
        self._outliers, self._extremes = 0, np.empty(0, np.float32)

    def add(self, weight: NDArray[Any], stored: Floats | None) -> None:
        """Take in a `view` of some rows, and what they became, or None if that is the same."""
        ours, theirs = weight.ravel(), None if stored is None else stored.ravel()
        outside = np.zeros(len(ours), np.bool_)
        backend.kernels.weight_losses(
            ours, theirs, self._unit, self._min, self._scale, self._low, self._high,
            self._squares, outside,
        )  # fmt: skip
        self._add_outliers(widen(ours[outside]))

    def record(self, format_: WeightFormat | None, stored_bytes: int) -> LayerRecord:
        squares, error, rounding = self._squares.tolist()
        if not math.isfinite(error):
            raise MlxqError(f"{self._name} holds NaN or infinite weights once quantized.")
        norm = math.sqrt(squares) * self._unit or 1.0
        return LayerRecord(
            name=self._name,
            shape=self._shape,
            bits=format_.bits if format_ else None,
            group_size=format_.group_size if format_ else None,
            mode=format_.mode if format_ else AFFINE,
            method=None,
            bytes=stored_bytes,
            min=self._min,
            max=self._max,
            scale=self._scale,
            weight_error=math.sqrt(error) * self._unit / norm,
            one_scale_error=math.sqrt(rounding) * self._scale / norm,
            histogram=self._histogram(),
        )

    def _add_outliers(self, outside: Floats) -> None:
        self._outliers += outside.size
        found = np.concatenate([self._extremes, outside])
        if found.size > _EXTREMES:
            found = found[np.argpartition(abs(found - self._mean), -_EXTREMES)[-_EXTREMES:]]
        self._extremes = found

    def _histogram(self) -> Histogram:
        low, high = self._low, self._high
        inside = self._sample[(self._sample >= low) & (self._sample <= high)]
        bins = ((inside - low) * (_BINS / ((high - low) or 1.0))).astype(np.intp)
        each = (self._size - self._outliers) / max(inside.size, 1)
        counts = np.bincount(bins.clip(max=_BINS - 1), minlength=_BINS) * each
        return Histogram(
            low=low,
            high=high,
            counts=tuple(round(count) for count in counts.tolist()),
            outliers=self._outliers,
            extremes=tuple(float(f"{value:.5g}") for value in sorted(self._extremes.tolist())),
        )


def measure_layer(
    name: str,
    weight: LazyTensor,
    stored: LazyTensor | None,
    format_: WeightFormat | None,
    stored_bytes: int,
) -> LayerRecord:
    """Compare a layer's `weight` with what was `stored` for it. None means the same values."""
    meter = LayerMeter(name, weight)
    for span in shared_spans(weight, stored or weight):
        meter.add(view(weight.read(span)), None if stored is None else floats(stored.read(span)))
    return meter.record(format_, stored_bytes)
