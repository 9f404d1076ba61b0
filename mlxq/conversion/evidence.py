"""What the calibration text shows of one layer, summed from its inputs."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from mlxq.quantize.gptq import Moments
from mlxq.quantize.packing import Floats

_CHUNK = 2048  # rows at a time, to keep temporaries small
_POOLED_ROWS = 16  # how many rows' worth of all experts' statistics each expert starts with
_LOOKUP_WEIGHT = 0.4  # of the median channel: a tied head is also read row by row, where all count


@dataclass(frozen=True)
class Inputs:
    """One row for each token that reached the layer, window after window."""

    clean: Floats  # [n, columns], in the original model
    actual: Floats  # the same tokens in the quantized model
    weights: Floats  # [n]: how much an error on each row matters
    target: Floats | None = None  # [n, outputs]: what to aim at, if not the clean output
    experts: NDArray[np.integer] | None = None  # [n]
    fitted: int = 0  # rows from here on are kept from the trial fits
    looked_up: bool = False  # the weight is also an embedding

    def of_expert(self, expert: int) -> "Inputs":
        rows = np.flatnonzero(self.experts == expert)
        fitted = int(np.searchsorted(rows, self.fitted))
        return Inputs(self.clean[rows], self.actual[rows], self.weights[rows], fitted=fitted)

    def importance(self, pooled: Floats | None = None) -> Floats:
        """Each column's mean square, drawn toward `pooled` when the rows are few."""
        with np.errstate(over="ignore"):
            total: Floats = np.einsum("n,nc,nc->c", self.weights, self.clean, self.clean)
        count = self.weights.sum()
        if pooled is not None:
            total, count = total + _POOLED_ROWS * pooled, count + _POOLED_ROWS
        return total / max(count, np.float32(1e-30))

    def moments(self) -> tuple[Moments, Moments]:
        """Of the rows to fit, and of the rest."""
        return self._moments(0, self.fitted), self._moments(self.fitted, len(self.clean))

    def _moments(self, start: int, stop: int) -> Moments:
        columns = self.clean.shape[1]
        width = columns if self.target is None else self.target.shape[1]
        inputs, cross = (np.zeros((columns, count), np.float32) for count in (columns, width))
        for first in range(start, stop, _CHUNK):
            rows = slice(first, min(first + _CHUNK, stop))
            root = np.sqrt(self.weights[rows, None])
            actual = self.actual[rows] * root
            inputs += actual.T @ actual
            aim = self.clean[rows] - self.actual[rows] if self.target is None else self.target[rows]
            cross += actual.T @ (aim * root)
        if self.looked_up:
            diagonal = inputs.diagonal()
            np.fill_diagonal(inputs, diagonal + _LOOKUP_WEIGHT * np.median(diagonal))
        shift, target = (cross, None) if self.target is None else (None, cross)
        return Moments(stop - start, inputs, shift, target)


def token_weights(magnitudes: Floats) -> Floats:
    """[n] from [n, width]: an error counts in proportion to what it is added to.

    A few tokens, the first above all, carry values hundreds of times the others'. Unweighted,
    they would be all that the fit sees.
    """
    with np.errstate(over="ignore"):
        squares: Floats = np.einsum("nc,nc->n", magnitudes, magnitudes)
    typical = max(np.median(squares), np.float32(1e-30))
    return 2 * typical / (squares + typical)
