"""The `gptq` method: aim a layer at the original's output, then round it with error feedback.

X is a layer's inputs in the original model, and Z those that it gets in the quantized one.
"""

from dataclasses import dataclass

import numpy as np

from mlxq.quantize import native
from mlxq.quantize.feedback import Hessian, quantize_with_feedback
from mlxq.quantize.packing import Floats, Precision, Quantized
from mlxq.quantize.search import search
from mlxq.quantize.storage import Storage

# Each adds that fraction of the Hessian's diagonal to it: trust in the text, from much to little.
DAMPINGS = (0.01, 0.05, 0.25, 1.5)
_FLOOR = 0.01  # of the median diagonal entry, for channels that the text never woke
_SWEEPS = 2
_FEWEST_CHECKS = 32  # on fewer tokens, the winner is chance


@dataclass(frozen=True)
class Moments:
    """Sums over tokens. Layers that read the same inputs can share those that have no `target`."""

    tokens: int
    inputs: Floats  # Z'Z, [columns, columns]
    shift: Floats | None = None  # Z'(X - Z), to aim at X W'
    target: Floats | None = None  # or Z'Y, [columns, rows], to aim at any Y

    def __add__(self, other: "Moments") -> "Moments":
        pairs = ((self.shift, other.shift), (self.target, other.target))
        sums = (None if a is None or b is None else a + b for a, b in pairs)
        return Moments(self.tokens + other.tokens, self.inputs + other.inputs, *sums)

    def pull(self, weight: Floats, rows: slice) -> Floats:
        """Z'(wanted output - Z W') for these rows of the weight, [columns, rows]."""
        if self.target is not None:
            return self.target[:, rows] - self.inputs @ weight[rows].T
        assert self.shift is not None
        return self.shift @ weight[rows].T

    @property
    def unit(self) -> np.float32:
        diagonal = self.inputs.diagonal()
        return np.float32(np.median(diagonal[diagonal > 0]) if (diagonal > 0).any() else 1)

    def hessian(self, damping: float) -> Hessian | None:
        """In `unit`s. None if it is not finite, or not positive definite within float32."""
        damped = self.inputs / self.unit
        np.fill_diagonal(damped, damped.diagonal() * (1 + damping) + _FLOOR)
        try:
            return Hessian.of(damped)
        except ValueError:
            return None


@dataclass(frozen=True)
class Fit:
    """What the text says of one matrix. Any of its rows can be solved alone."""

    weight: Floats
    moments: Moments
    hessian: Hessian
    aims: bool
    precision: Precision
    storage: Storage

    def aim(self, rows: slice) -> Floats:
        """The float rows whose output from Z is nearest to the wanted one."""
        if not self.aims:
            return self.weight[rows]
        pull = self.moments.pull(self.weight, rows) / self.moments.unit
        return self.weight[rows] + self.hessian.solve(pull).T

    def solve(self, rows: slice) -> Quantized:
        aim = self.aim(rows)
        return quantize_with_feedback(aim, self.hessian, self.precision, self.storage, _SWEEPS)


def fit_layer(
    weight: Floats,
    fit: Moments,
    check: Moments,
    importance: Floats,
    precision: Precision,
    storage: Storage,
) -> Fit | None:
    """None where `imatrix` does as well.

    Some rows are fitted to `fit` at each damping and scored on `check`, which that fit has not
    seen. The best damping is then used with all the text. `importance` is imatrix's.
    """
    if min(fit.tokens, check.tokens) < _FEWEST_CHECKS:
        return None
    sample = slice(0, None, -(-len(weight) // native.ROWS))
    fit_pull, check_pull = fit.pull(weight, sample) / fit.unit, check.pull(weight, sample)

    def loss(quantized: Quantized) -> float:
        """The squared output error, less that of the unquantized rows."""
        change = quantized.dense() - weight[sample]
        slope = change @ check.inputs - 2 * check_pull.T
        return float(np.einsum("rc,rc->r", slope, change).sum(dtype=np.float64))

    def best_damping(aims: bool) -> tuple[float, float]:
        """Its loss, and itself."""
        best = (np.inf, 0.0)
        for damping in DAMPINGS:
            if trial := fit.hessian(damping):
                aim = weight[sample] + trial.solve(fit_pull).T if aims else weight[sample]
                found = loss(quantize_with_feedback(aim, trial, precision, storage, sweeps=0))
                if found > best[0]:
                    break
                best = min(best, (found, damping))
        return best

    plain = loss(search(weight[sample], importance, precision, storage))
    for aims in (True, False):  # aiming can fit the text's noise where feedback alone still pays
        found, damping = best_damping(aims)
        if found < plain and (hessian := (whole := fit + check).hessian(damping)):
            return Fit(weight, whole, hessian, aims, precision, storage)
    return None
