"""How much each token, and each column of a weight, counts in a fit."""

import numpy as np
from numpy.typing import NDArray

from mlxq.arrays import Floats
from mlxq.device import product

_CACHED_VALUES = 2**17


def weighted_squares(
    inputs: Floats, weights: Floats, rows: NDArray[np.intp]
) -> NDArray[np.float64]:
    """Return the sum over `rows` of weight x input², for each column."""
    total = np.zeros(inputs.shape[1])
    with np.errstate(all="ignore"):
        for some in np.array_split(rows, -(-len(rows) * inputs.shape[1] // _CACHED_VALUES)):
            chunk = inputs[some]
            total += product(weights[None, some], np.square(chunk, out=chunk))[0]
    return total


def token_weights(magnitudes: Floats) -> Floats:
    """Return [n] from [n, width]: an error counts in proportion to what it is added to.

    A few tokens, the first above all, carry values hundreds of times the others'. Unweighted,
    they would be all that the fit sees.
    """
    with np.errstate(all="ignore"):
        squares: Floats = np.einsum("nc,nc->n", magnitudes, magnitudes)
        typical = max(np.median(squares), np.float32(1e-30))
        return 2 * typical / (squares + typical)
