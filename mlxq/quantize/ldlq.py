"""The `ldlq` method: error feedback under a Hessian that is a diagonal plus a few directions.

That needs no square matrix, and few tokens are enough to find the strongest directions.
"""

from collections.abc import Callable, Iterable
from dataclasses import dataclass

import numpy as np

from mlxq.arrays import Floats
from mlxq.device import product
from mlxq.quantize.fallback_loops import Factor
from mlxq.quantize.formats import WeightFormat
from mlxq.quantize.packing import Quantized
from mlxq.quantize.rounding import round_groups, weakest_first
from mlxq.quantize.storage import Storage

RANK = 128
OPENINGS = 8  # windows whose first token is a direction of its own
_ITERATIONS = 2
_TILE = 8  # the loops take directions in multiples of this
_DAMPING = 0.5  # of the diagonal
_FLOOR = 0.15  # of the median diagonal entry, or errors are heaped on a channel that is never used
_LOOKUP_FLOOR = 0.4  # the same, for a tied head, which is also read row by row
# An error that is the same for every token adds up in attention, where others average out. So does
# one on a window's first token, on which all the others' attention rests.
_MEAN_WEIGHT = 8


@dataclass(frozen=True)
class HessianInputs:
    """What a matrix was given. Each token is scaled by the root of how much it matters."""

    tokens: Callable[[], Iterable[Floats]]  # [n, columns] at a time
    count: int
    importance: Floats  # each column's mean square
    openings: Floats  # [windows, columns]: some first tokens
    looked_up: bool = False  # the matrix is also an embedding


class LowRankHessian:
    """H = diag(diagonal) + directions directions'. Columns are put in order by `strengths`."""

    def __init__(self, diagonal: Floats, directions: Floats, strengths: Floats) -> None:
        self.diagonal, self.directions, self.strengths = diagonal, directions, strengths
        self.arrays = diagonal, directions, strengths
        self._factors: dict[int, Factor] = {}  # by the size of a group

    @classmethod
    def of(cls, inputs: HessianInputs) -> "LowRankHessian | None":
        """Return None if the inputs are all zero, or overflow."""
        importance = inputs.importance.astype(np.float64)
        if not (np.isfinite(importance).all() and importance.any()):
            return None
        typical = np.median(importance[importance > 0])
        strengths = importance / typical + (_LOOKUP_FLOOR if inputs.looked_up else _FLOOR)
        units = (1 / np.sqrt(strengths * typical)).astype(np.float32)[:, None]
        strongest, mean = _strongest(inputs, units)
        left = np.maximum(1 - np.square(strongest).sum(axis=1), 0)
        openings = inputs.openings.T * units / max(1, len(inputs.openings)) ** 0.5
        directions = np.hstack([strongest, _MEAN_WEIGHT**0.5 * mean, openings])
        directions = np.pad(directions, ((0, 0), (0, -directions.shape[1] % _TILE)))
        parts = (left + _DAMPING) * strengths, directions * np.sqrt(strengths)[:, None], strengths
        return cls(*(part.astype(np.float32) for part in parts))

    def quantize(self, weight: Floats, weight_format: WeightFormat, storage: Storage) -> Quantized:
        if (group := weight_format.group_size) not in self._factors:
            self._factors[group] = self._factor(group)
        return round_groups(weight, self._factors[group], weight_format, storage)

    def _factor(self, group: int) -> Factor:
        """Eliminate a group at a time, the last to be rounded first, as a Kalman filter would."""
        from scipy.linalg.lapack import dposv

        order = weakest_first(self.strengths, group)
        directions, diagonal = self.directions[order], self.diagonal[order]
        pivots, gains = np.empty_like(diagonal), np.empty_like(directions)
        spread = np.empty((len(order), group), np.float32)
        cost = np.eye(directions.shape[1])  # of errors along them, once later groups have made up
        for start in range(0, len(order), group):
            part = slice(start, start + group)
            felt = directions[part] @ cost
            upper, gain, _ = dposv(felt @ directions[part].T + np.diag(diagonal[part]), felt)
            gains[part], upper = gain, np.triu(upper)
            cost -= felt.T @ gain
            roots = upper.diagonal()
            pivots[part], spread[part] = roots * roots, (upper.T / roots)[:, ::-1]
        rest = (np.ascontiguousarray(a[::-1]) for a in (pivots, spread, gains, directions))
        return Factor(order[::-1].astype(np.int32), *rest)


def _strongest(inputs: HessianInputs, units: Floats) -> tuple[Floats, Floats]:
    """Return the top directions of the tokens times `units`, by subspace iteration, and their mean.

    Each direction is shortened by the weakest of them, which stands for what is chance in all.
    """
    columns, count = len(units), np.float32(inputs.count)
    rank = 1 + min(RANK, columns // 4, inputs.count // 4)
    random, reached = np.random.default_rng(0), np.zeros((columns, rank + 1), np.float32)
    for tokens in inputs.tokens():
        mixing = random.standard_normal((len(tokens), rank + 1), np.float32)
        mixing[:, 0] = 1
        reached += product(tokens.T, mixing / count) * units
    mean, reached = reached[:, :1], reached[:, 1:]
    for _ in range(_ITERATIONS):
        basis = reached @ _inverse_root(reached, reached)
        reached = np.zeros_like(basis)
        for tokens in inputs.tokens():
            reached += product(tokens.T, product(tokens, basis * units) / count) * units
    found = reached @ _inverse_root(basis, reached)  # Nyström's approximation
    values, turn = np.linalg.eigh((found.T @ found).astype(np.float64))
    kept = np.sqrt(1 - max(values[0], 0) / np.maximum(values[1:], max(values[0], 1e-30)))
    return found @ (turn[:, 1:] * kept).astype(np.float32), mean


def _inverse_root(a: Floats, b: Floats) -> Floats:
    """Return R with R' a'b R = I, but for zeros where a'b, which is symmetric, has no rank."""
    values, vectors = np.linalg.eigh(a.T.astype(np.float64) @ b)
    usable = values > max(values[-1] * (1e-10 if a is b else 1e-5), 1e-30)
    root: Floats = (vectors * usable / np.sqrt(np.where(usable, values, 1))).astype(np.float32)
    return root
