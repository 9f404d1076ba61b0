"""The values that a code can stand for: whole numbers, or a small float type."""

from typing import NamedTuple

import ml_dtypes
import numpy as np
from numpy.typing import DTypeLike

from mlxq.arrays import Floats

_EXPONENT = np.uint32(0x7F80_0000)


class Levels(NamedTuple):
    """From `low` to `top`. The step is `precision` of the power of two below, or `least_step`."""

    low: float
    top: float
    precision: float
    least_step: float

    @classmethod
    def of_integers(cls, bits: int) -> "Levels":
        return cls(0, 2**bits - 1, 0, 1)

    @classmethod
    def of_floats(cls, kind: DTypeLike) -> "Levels":
        facts = ml_dtypes.finfo(kind)
        top = float(facts.max)
        return cls(-top, top, 2.0**-facts.nmant, float(facts.smallest_subnormal))

    def nearest(self, values: Floats) -> Floats:
        """Return the nearest level to each value. NaN gives the lowest."""
        values = np.fmin(np.fmax(values, np.float32(self.low)), np.float32(self.top))
        steps = (values.view(np.uint32) & _EXPONENT).view(np.float32)
        steps *= self.precision
        np.maximum(steps, self.least_step, out=steps)
        values /= steps
        np.rint(values, out=values)
        values *= steps
        return values
