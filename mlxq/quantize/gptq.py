"""The `gptq` method: aim a layer at the original's output, then round it with error feedback.

X is a layer's inputs in the original model, and Z those that it gets in the quantized one.
"""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from mlxq.quantize.feedback import Hessian, quantize_with_feedback
from mlxq.quantize.packing import Floats, Precision, Quantized
from mlxq.quantize.search import search
from mlxq.quantize.storage import Storage

# Each adds that fraction of the Hessian's diagonal to it: trust in the text, from much to little.
DAMPINGS = (0.01, 0.05, 0.25, 1.5)
_FLOOR = 0.01  # of the median diagonal entry, for channels that the text never woke
_TRIAL_ROWS = 96

RowSolver = Callable[[slice], Quantized]


@dataclass(frozen=True)
class Moments:
    """Sums over tokens."""

    inputs: Floats  # Z'Z, [columns, columns]
    shift: Floats  # Z'(X - Z), [columns, columns]
    drift: Floats | None = None  # Z'(how far the residual stream has strayed), [columns, rows]

    def __add__(self, other: "Moments") -> "Moments":
        drift = None if self.drift is None or other.drift is None else self.drift + other.drift
        return Moments(self.inputs + other.inputs, self.shift + other.shift, drift)

    def pull(self, weight: Floats, rows: slice) -> Floats:
        """Z'(wanted output - Z W') for these rows of the weight, [columns, rows]."""
        pull = self.shift @ weight[rows].T
        return pull if self.drift is None else pull + self.drift[:, rows]

    def loss(self, weight: Floats, rows: slice, quantized: Quantized) -> float:
        """The squared output error of these rows, less that of the unquantized ones."""
        change = quantized.dense() - weight[rows]
        slope = change @ self.inputs - 2 * self.pull(weight, rows).T
        return float(np.einsum("rc,rc->r", slope, change).sum(dtype=np.float64))


def gptq_solver(
    weight: Floats,
    fit: Moments,
    check: Moments,
    importance: Floats,
    precision: Precision,
    storage: Storage,
) -> RowSolver | None:
    """A function that quantizes rows of `weight`, or None where `imatrix` does as well.

    Some rows are fitted to `fit` at each damping and scored on `check`, which that fit has not
    seen. The best damping is then used with all the text. `importance` is imatrix's.
    """
    sample = slice(0, None, max(1, len(weight) // _TRIAL_ROWS))
    losses: dict[float, float] = {}
    for damping in DAMPINGS:
        if solver := _solver(weight, fit, damping, precision, storage):
            loss = check.loss(weight, sample, solver(sample))
            if losses and loss > min(losses.values()):
                break
            if np.isfinite(loss):
                losses[damping] = loss
    plain = check.loss(weight, sample, search(weight[sample], importance, precision, storage))
    if not losses or not min(losses.values()) < plain:
        return None
    return _solver(weight, fit + check, min(losses, key=losses.__getitem__), precision, storage)


def _solver(
    weight: Floats, moments: Moments, damping: float, precision: Precision, storage: Storage
) -> RowSolver | None:
    diagonal = moments.inputs.diagonal()
    if not (diagonal > 0).any():
        return None
    unit = np.median(diagonal[diagonal > 0])
    damped = moments.inputs / unit
    np.fill_diagonal(damped, damped.diagonal() * (1 + damping) + _FLOOR)
    try:
        hessian = Hessian.of(damped)
    except ValueError:  # not finite, or not positive definite within float32
        return None

    def solve(rows: slice) -> Quantized:
        aim = weight[rows] + hessian.solve(moments.pull(weight, rows) / unit).T
        return quantize_with_feedback(aim, hessian, precision, storage)

    return solve
