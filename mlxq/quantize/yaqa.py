"""Error feedback across rows: later rows make up for earlier ones, as later columns do.

The loss is tr(G E H E') for the error E, where G is the second moment of the loss's gradient at the
layer's output. G is kept only within bands of rows.
"""

from collections.abc import Callable, Sequence
from itertools import accumulate

import numpy as np
from numpy.typing import NDArray

from mlxq.arrays import Floats
from mlxq.device import product
from mlxq.quantize import native
from mlxq.quantize.packing import Quantized

_WIDEST_BAND, _TOKENS_A_ROW = 1024, 4
_STEPS = 8  # the rows of one step are rounded together, and so cannot make up for each other
_DAMPING = 0.3  # of the diagonal
_FLOOR = 0.01  # of its mean, for rows that no gradient reached


def band_for(tokens: int) -> int:
    """Return the rows of a band whose G so many tokens' gradients can show: a power of two."""
    rows = min(max(tokens // _TOKENS_A_ROW, native.ROWS), _WIDEST_BAND)
    return 1 << rows.bit_length() - 1


def loss_left(bands: Sequence[Floats], tokens: int) -> float:
    """Return the share of a layer's loss that feedback across its rows would leave on other text.

    Chance shows a gain in any G. On other text that part is a loss of the same size. The damping
    makes the share err high.
    """
    factors = list(map(_factor, bands))
    whole = sum(float(np.square(upper).sum()) for _, upper in factors)
    left = sum(float(np.square(upper.diagonal()).sum()) for _, upper in factors)
    return left / whole + len(bands[0]) / tokens / (1 + _DAMPING) ** 2


def quantize_across_rows(
    weight: Floats, bands: Sequence[Floats], quantize: Callable[[Floats], Quantized]
) -> Quantized:
    """Return `weight` quantized in steps, each of which takes some rows of every band.

    `bands` are the G of its rows, in order. The strongest rows go first.
    """
    starts = accumulate(map(len, bands), initial=0)
    plans = [_steps(band, start) for band, start in zip(bands, starts, strict=False)]
    errors, taken, found = np.empty_like(weight), [], []
    for step in zip(*plans, strict=True):
        if not len(rows := np.concatenate([own for own, _, _ in step])):
            continue
        own = weight[rows]
        shifts = np.concatenate([product(gains, errors[done]) for _, done, gains in step])
        found.append(quantize(own + shifts))
        errors[rows] = own - found[-1].dense()
        taken.append(rows)
    places = np.argsort(np.concatenate(taken))
    parts = zip(*((each.codes, each.scales, each.biases) for each in found), strict=True)
    return Quantized(*(np.concatenate(part)[places] for part in parts))


def _steps(band: Floats, start: int) -> list[tuple[NDArray[np.intp], NDArray[np.intp], Floats]]:
    """Return each step's rows, those done before it, and how their errors shift its own."""
    order, upper = _factor(band)
    edges, steps = [len(band) * n // _STEPS for n in range(_STEPS + 1)], []
    for place in reversed(range(_STEPS)):
        own, done = slice(*edges[place : place + 2]), slice(edges[place + 1], None)
        gains = np.linalg.solve(upper[own, own], upper[own, done]).astype(np.float32)
        steps.append((start + order[own], start + order[done], gains))
    return steps


def _factor(band: Floats) -> tuple[NDArray[np.intp], NDArray[np.float64]]:
    """Return the rows, the weakest first, and in that order U of the damped G = U'U."""
    diagonal = band.diagonal().astype(np.float64)
    order = np.argsort(diagonal, kind="stable")
    if not (np.isfinite(band).all() and diagonal.any()):
        return order, np.eye(len(band))
    damped = band[order][:, order] + np.diag(_DAMPING * diagonal[order] + _FLOOR * diagonal.mean())
    return order, np.linalg.cholesky(damped).T
