"""A layer's damped Hessian, factored for error feedback."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from mlxq.arrays import Floats
from mlxq.device import product

PANEL = 512  # columns whose work is done in one product


@dataclass(frozen=True)
class Hessian:
    """H = gram + diag(added). In `order`, the weakest column first, it is U' diag(pivots) U."""

    gram: Floats  # [columns, columns], shared with the caller
    added: Floats  # [columns]
    order: NDArray[np.intp]  # [columns]
    upper: Floats  # U, with a unit diagonal. What lies below the diagonal means nothing.
    pivots: Floats  # [columns]

    @classmethod
    def of(cls, gram: Floats, added: Floats) -> "Hessian | None":
        """Return None if H is not finite, or not positive definite within float32."""
        from scipy.linalg.lapack import spotrf

        diagonal = gram.diagonal() + added
        if not np.isfinite(diagonal).all():
            return None
        order = np.argsort(diagonal, kind="stable")
        upper = np.zeros(gram.shape, np.float32)  # its lower half is never touched, so never made
        for place, column in enumerate(order):
            gram[column].take(order[place:], out=upper[place, place:], mode="clip")
        np.fill_diagonal(upper, diagonal[order])
        _, failed = spotrf(upper.T, lower=True, clean=False, overwrite_a=True)
        roots = upper.diagonal().copy()
        if failed or not np.isfinite(roots).all():
            return None
        for place, root in enumerate(roots):
            upper[place, place:] /= root
        return cls(gram, added, order, upper, roots * roots)

    def solve(self, right: Floats) -> Floats:
        """Return x in H x = right, for [columns, n]."""
        from scipy.linalg import solve_triangular

        def within(panel: slice, values: Floats, transposed: bool) -> Floats:
            corner = self.upper[panel, panel]
            found: Floats = solve_triangular(
                corner, values, trans=int(transposed), unit_diagonal=True, check_finite=False
            )
            return found

        x, every = right[self.order], panels(len(right))
        for panel in every:
            known = slice(0, panel.start)
            x[panel] = within(panel, x[panel] - product(self.upper[known, panel].T, x[known]), True)
        x /= self.pivots[:, None]
        for panel in reversed(every):
            known = slice(panel.stop, None)
            x[panel] = within(panel, x[panel] - product(self.upper[panel, known], x[known]), False)
        return x[np.argsort(self.order)]


def panels(columns: int, size: int = PANEL) -> list[slice]:
    return [slice(start, min(start + size, columns)) for start in range(0, columns, size)]
