"""Error feedback: round one column at a time, and let the columns after it make up for its error.

Everything here lowers (q - w) H (q - w)' for each row w of a weight and its quantized row q,
where H is the inputs' second moment. Rows do not interact.
"""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from mlxq.quantize import native
from mlxq.quantize.packing import Floats, Precision, Quantized
from mlxq.quantize.search import search
from mlxq.quantize.storage import Storage, stored


@dataclass(frozen=True)
class Hessian:
    """A positive definite H, with its Cholesky factor over the weakest groups and columns first."""

    matrix: Floats  # [columns, columns]
    order: NDArray[np.intp]  # [columns]
    factor: Floats  # lower triangular, in that order

    @classmethod
    def of(cls, matrix: Floats, group_size: int) -> "Hessian":
        """Raises LinAlgError unless `matrix` is positive definite."""
        from scipy.linalg import cholesky

        strengths = matrix.diagonal().reshape(-1, group_size)
        groups = np.argsort(strengths.sum(axis=1), kind="stable")
        order = (group_size * groups[:, None] + strengths[groups].argsort(kind="stable")).ravel()
        ordered = matrix[np.ix_(order, order)].T
        return cls(matrix, order, cholesky(ordered, lower=True, overwrite_a=True))

    def solve(self, right: Floats) -> Floats:
        """x in H x = right, for [columns, n]."""
        from scipy.linalg import cho_solve

        solution = np.empty_like(right)
        solution[self.order] = cho_solve((self.factor, True), right[self.order], check_finite=False)
        return solution


def quantize_with_feedback(
    weight: Floats, hessian: Hessian, precision: Precision, storage: Storage, sweeps: int
) -> Quantized:
    """`hessian` is factored for this group size. Each of `sweeps` tunes all values once more."""
    rows = len(weight)
    values = np.ascontiguousarray(np.pad(weight, ((0, -rows % native.ROWS), (0, 0))).T)
    codes, scales, biases, errors = _round_in_order(values, hessian, precision, storage)
    for _ in range(sweeps):
        _improve_groups(values, codes, scales, biases, errors, hessian.matrix, precision, storage)
    return Quantized(
        np.ascontiguousarray(codes.astype(np.uint8).T[:rows]),
        np.ascontiguousarray(scales.T[:rows]),
        np.ascontiguousarray(biases.T[:rows]),
    )


def _round_in_order(
    values: Floats, hessian: Hessian, precision: Precision, storage: Storage
) -> tuple[Floats, Floats, Floats, Floats]:
    """The codes, scales, biases and errors, with rows along the last axis.

    The strongest group goes first. Each grid is thus chosen for the values that it will round,
    after they have made up for the groups before.
    """
    from scipy.linalg import solve_triangular

    (columns, rows), size = values.shape, precision.group_size
    codes, misses = np.empty((2, columns, rows), np.float32)  # misses are in the factor's order
    scales, biases = np.empty((2, columns // size, rows), np.float32)
    for stop in range(columns, 0, -size):
        block = slice(stop - size, stop)
        chosen, factor = hessian.order[block], hessian.factor[block, block]
        push = hessian.factor[stop:, block].T @ misses[stop:]
        aims = values[chosen] + solve_triangular(factor.T, push, check_finite=False)
        found, scale, bias = _round_group(aims, factor, precision, storage)
        codes[chosen], scales[chosen[0] // size], biases[chosen[0] // size] = found, scale, bias
        misses[block] = values[chosen] - found * scale - bias
    errors = np.empty_like(values)
    errors[hessian.order] = -misses
    return codes, scales, biases, errors


def _round_group(
    aims: Floats, factor: Floats, precision: Precision, storage: Storage
) -> tuple[Floats, Floats, Floats]:
    """The codes, scale and bias for `aims`, [size, rows]. The last column goes first."""
    grid = search(aims.T, factor.diagonal() ** 2, precision, storage)
    scale, bias = grid.scales.ravel(), grid.biases.ravel()
    spread = (factor / factor.diagonal()).T[::-1, ::-1]
    codes = np.empty(aims.shape, np.float32)
    native.loops.round_with_feedback(
        np.ascontiguousarray(aims[::-1]), scale, bias, np.ascontiguousarray(spread), codes,
        len(aims), aims.shape[1], precision.bits,
    )  # fmt: skip
    codes, local = codes[::-1].copy(), factor @ factor.T
    gradient = local @ (codes * scale + bias - aims)
    scale, bias, _ = _refit(codes, scale, bias, gradient, local, storage)
    return codes, scale, bias


def _improve_groups(
    values: Floats,
    codes: Floats,
    scales: Floats,
    biases: Floats,
    errors: Floats,
    hessian: Floats,
    precision: Precision,
    storage: Storage,
) -> None:
    """With all else fixed, refit each group's scale and bias and then revisit its codes."""
    size = precision.group_size
    for group in range(len(scales)):
        part = slice(group * size, (group + 1) * size)
        local = np.ascontiguousarray(hessian[part, part])
        gradient = hessian[part] @ errors
        scales[group], biases[group], gradient = _refit(
            codes[part], scales[group], biases[group], gradient, local, storage
        )
        native.loops.descend_codes(
            gradient, scales[group], local, codes[part], size, values.shape[1], precision.bits
        )
        errors[part] = codes[part] * scales[group] + biases[group] - values[part]


def _refit(
    codes: Floats, scale: Floats, bias: Floats, gradient: Floats, local: Floats, storage: Storage
) -> tuple[Floats, Floats, Floats]:
    """The best stored scale and bias for one group's codes, [size, rows], and the new gradient."""
    column_sums = local.sum(axis=0)
    total = column_sums.sum()
    mean_code = column_sums @ codes / total
    centred = codes - mean_code
    curvature = np.einsum("cr,cr->r", centred, local @ centred)
    slope = np.einsum("cr,cr->r", centred, gradient)
    step = np.divide(slope, curvature, out=np.zeros_like(slope), where=curvature > 1e-6 * total)
    new_scale = stored(scale - step, storage)
    new_bias = bias - gradient.sum(axis=0) / total - (new_scale - scale) * mean_code
    new_bias = stored(new_bias, storage)
    move = codes * (new_scale - scale) + (new_bias - bias)
    response = local @ move
    better = np.einsum("cr,cr->r", move, 2 * gradient + response) < 0  # storing can undo the gain
    return (
        np.where(better, new_scale, scale),
        np.where(better, new_bias, bias),
        gradient + np.where(better, response, 0),
    )
