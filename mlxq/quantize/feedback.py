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
    """A positive definite H, with its Cholesky factor over the weakest columns first."""

    matrix: Floats  # [columns, columns]
    order: NDArray[np.intp]  # [columns]
    factor: Floats  # lower triangular, in that order

    @classmethod
    def of(cls, matrix: Floats) -> "Hessian":
        """Raises LinAlgError unless `matrix` is positive definite."""
        from scipy.linalg import cholesky

        order = np.argsort(matrix.diagonal(), kind="stable")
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
    """The groups' grids are fixed first, so columns can go in any order with no index table.

    Each of `sweeps` then tunes every scale, bias and code once more.
    """
    rows = len(weight)
    padded = np.pad(weight, ((0, -rows % native.ROWS), (0, 0)))
    left_after_feedback = np.empty(weight.shape[1], np.float32)
    left_after_feedback[hessian.order] = hessian.factor.diagonal() ** 2
    grids = search(padded, left_after_feedback, precision, storage)

    values, scales, biases = (
        np.ascontiguousarray(a.T) for a in (padded, grids.scales, grids.biases)
    )
    codes, errors = _round_in_order(values, scales, biases, hessian, precision)
    for _ in range(sweeps):
        _improve_groups(values, codes, scales, biases, errors, hessian.matrix, precision, storage)
    return Quantized(
        np.ascontiguousarray(codes.astype(np.uint8).T[:rows]),
        np.ascontiguousarray(scales.T[:rows]),
        np.ascontiguousarray(biases.T[:rows]),
    )


def _round_in_order(
    values: Floats, scales: Floats, biases: Floats, hessian: Hessian, precision: Precision
) -> tuple[Floats, Floats]:
    """The codes and their errors, [columns, rows]. The strongest column goes first."""
    columns, rows = values.shape
    order, factor = hessian.order, hessian.factor
    codes = np.empty_like(values)
    misses = np.empty_like(values)  # in the factor's order
    for stop in range(columns, 0, -native.MAX_BLOCK):
        block = slice(max(0, stop - native.MAX_BLOCK), stop)
        spread = (factor[block.start :, block] / factor.diagonal()[block]).T
        count = len(spread)
        chosen = order[block][::-1]
        groups = chosen // precision.group_size
        aims = values[chosen] + (spread[:, count:] @ misses[stop:])[::-1]
        found = np.empty_like(aims)
        native.loops.round_with_feedback(
            values[chosen], aims, scales[groups], biases[groups],
            np.ascontiguousarray(spread[::-1, :count][:, ::-1]), found, count, rows, precision.bits,
        )  # fmt: skip
        codes[chosen] = found
        misses[block] = (values[chosen] - found * scales[groups] - biases[groups])[::-1]
    errors = np.empty_like(values)
    errors[order] = -misses
    return codes, errors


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
        scale, bias = _refit(codes[part], scales[group], biases[group], gradient, local, storage)
        move = codes[part] * (scale - scales[group]) + (bias - biases[group])
        response = local @ move
        better = np.einsum("cr,cr->r", move, 2 * gradient + response) < 0
        scales[group, better], biases[group, better] = scale[better], bias[better]
        gradient += np.where(better, response, 0)
        native.loops.descend_codes(
            gradient, scales[group], local, codes[part], size, values.shape[1], precision.bits
        )
        errors[part] = codes[part] * scales[group] + biases[group] - values[part]


def _refit(
    codes: Floats, scale: Floats, bias: Floats, gradient: Floats, local: Floats, storage: Storage
) -> tuple[Floats, Floats]:
    """The best stored scale and bias for one group's codes, [size, rows]."""
    column_sums = local.sum(axis=0)
    total = column_sums.sum()
    mean_code = column_sums @ codes / total
    centred = codes - mean_code
    curvature = np.einsum("cr,cr->r", centred, local @ centred)
    slope = np.einsum("cr,cr->r", centred, gradient)
    step = np.divide(slope, curvature, out=np.zeros_like(slope), where=curvature > 1e-6 * total)
    new_scale = stored(scale - step, storage)
    new_bias = bias - gradient.sum(axis=0) / total - (new_scale - scale) * mean_code
    return new_scale, stored(new_bias, storage)
