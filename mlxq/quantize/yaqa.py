"""Error feedback across rows: later rows make up for earlier ones, as later columns do.

The loss is tr(G E H E') for the error E, where G is the second moment of the loss's gradient at the
layer's output. G is kept only within bands of rows, which are so solved apart.
"""

from collections.abc import Callable

import numpy as np

from mlxq.arrays import Floats
from mlxq.device import product
from mlxq.quantize import native
from mlxq.quantize.hessian import Hessian, panels
from mlxq.quantize.packing import Quantized

BAND = 1024
_STEPS = 8  # the rows of one step are rounded together, and so cannot make up for each other
_DAMPING = 0.3  # of the diagonal
_FLOOR = 0.01  # of its mean, for rows that no gradient reached


def quantize_across_rows(
    weight: Floats, fisher: Floats, quantize: Callable[[Floats], Quantized]
) -> Quantized:
    """Return `weight` quantized some rows at a time, the strongest first. `fisher` is its G."""
    from scipy.linalg import solve_triangular

    diagonal = fisher.diagonal()
    with np.errstate(all="ignore"):
        factor = Hessian.of(fisher, _DAMPING * diagonal + _FLOOR * diagonal.mean())
    if factor is None:
        return quantize(weight)
    size = len(weight) // _STEPS // native.ROWS * native.ROWS or native.ROWS // 2
    errors, found = np.empty_like(weight), list[Quantized]()  # both in the factor's order
    for step in reversed(panels(len(weight), size)):
        own, done = weight[factor.order[step]], slice(step.stop, None)
        gains = solve_triangular(
            factor.upper[step, step], factor.upper[step, done], unit_diagonal=True
        )
        found.insert(0, quantize(own + product(gains, errors[done])))
        errors[step] = own - found[0].dense()
    places = np.argsort(factor.order)
    parts = zip(*((each.codes, each.scales, each.biases) for each in found), strict=True)
    return Quantized(*(np.concatenate(part)[places] for part in parts))
