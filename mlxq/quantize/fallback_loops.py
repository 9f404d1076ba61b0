"""The C module in NumPy, for machines with no compiler. See csrc/ for the reasoning."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from mlxq.arrays import Floats
from mlxq.quantize.levels import Levels
from mlxq.quantize.packing import Codes
from mlxq.quantize.storage import STORAGES, Storage, stored

Grid = Floats  # [3, rows, groups, 1]: scale, bias and error


class Factor(NamedTuple):
    """How errors are fed back. Each array has a row for each column, in the order of rounding."""

    order: NDArray[np.int32]  # the columns, with those of a group together
    pivots: Floats  # the cost of a column's error, once all later ones have made up for it
    spread: Floats  # [columns, group]: how much of its error each later column of its group takes
    gains: Floats  # [columns, rank]: how far it moves for earlier groups' error in each direction
    directions: Floats  # [columns, rank]


class Grids(NamedTuple):
    """The grids that each group tries."""

    trims: Floats  # as for `search_groups`
    scales: Floats  # all that a mode of small floats can store; empty for affine
    below: int  # the range of those to try, counted from the one that fits the largest weight
    above: int
    refits: int
    storage: int
    levels: Levels


def _reciprocal(x: Floats) -> Floats:
    return np.divide(1, x, out=np.zeros_like(x), where=abs(x) > 1e-30)


def _nearest_code(x: Floats, top: int) -> Floats:
    codes: Floats = np.rint(np.nan_to_num(x).clip(0, top))
    return codes


def _mean(share: Floats, values: Floats) -> Floats:
    mean: Floats = np.einsum("gi,rgi->rg", share, values)[..., None]
    return mean


def _refit(groups: Floats, share: Floats, scale: Floats, bias: Floats, top: int) -> Grid:
    codes = _nearest_code((groups - bias) * _reciprocal(scale), top)
    mean, mean_code = _mean(share, groups), _mean(share, codes)
    codes -= mean_code
    variance, covariance = _mean(share, codes * codes), _mean(share, codes * (groups - mean))
    scale = np.where(variance > 1e-6, covariance * _reciprocal(variance), scale)
    error = _mean(share, (codes * scale + mean - groups) ** 2)
    return np.stack([scale, mean - scale * mean_code, error])


def _store(groups: Floats, share: Floats, grid: Grid, top: int, storage: Storage) -> Grid:
    scale, bias = stored(grid[0], storage), stored(grid[1], storage)
    codes = _nearest_code((groups - bias) * _reciprocal(scale), top)
    return np.stack([scale, bias, _mean(share, (codes * scale + bias - groups) ** 2)])


def _better(best: Grid, other: Grid) -> Grid:
    return np.where(other[2] < best[2], other, best)


def _plain_grid(low: Floats, high: Floats, top: int) -> Grid:
    from_low = abs(low) > abs(high)
    edge, step = np.where(from_low, low, high), np.maximum((high - low) / top, 1e-7)
    step = np.where(from_low, step, -step)
    steps = np.rint(edge / step)
    return np.stack([np.where(steps != 0, edge * _reciprocal(steps), step), edge * (steps != 0)])


def search_groups(
    weight: Floats, importance: Floats, trims: Floats, codes: Codes, scales: Floats, biases: Floats,
    rows: int, columns: int, group: int, bits: int, storage: int, refits: int,
) -> None:  # fmt: skip
    top = 2**bits - 1
    groups, share = weight.reshape(rows, columns // group, group), importance.reshape(-1, group)
    share = share / share.sum(-1, keepdims=True)
    low, high = groups.min(-1, keepdims=True), groups.max(-1, keepdims=True)
    found = np.full((3, *low.shape), np.inf, np.float32)
    with np.errstate(over="ignore", invalid="ignore"):
        for below, above in trims:
            step = (high - low) * (1 - below - above) / top
            found = _better(found, _refit(groups, share, step, low + below * (high - low), top))
        for _ in range(refits):
            found = _refit(groups, share, found[0], found[1], top)
        mirrored = np.stack([-found[0], found[1] + top * found[0]])
        plain, found, mirrored = (
            _store(groups, share, grid, top, STORAGES[storage])
            for grid in (_plain_grid(low, high, top), found, mirrored)
        )
    scale, bias, _ = _better(_better(plain, found), mirrored)
    codes[:] = _nearest_code((groups - bias) * _reciprocal(scale), top).reshape(rows, columns)
    scales[:], biases[:] = scale[..., 0], bias[..., 0]


def _feed(
    targets: Floats, pivots: Floats, spread: Floats, grid: Grid, levels: Levels
) -> tuple[Floats, Floats]:
    """Return the codes of one group's targets, [size, rows], and each row's loss."""
    values, codes, inverse = targets.copy(), np.empty_like(targets), _reciprocal(grid[0])
    for i in range(len(targets)):
        values[i] += spread[:i, i] @ (targets[:i] - (codes[:i] * grid[0] + grid[1]))
        codes[i] = levels.nearest((values[i] - grid[1]) * inverse)
    return codes, pivots @ np.square(values - (codes * grid[0] + grid[1]))


def _candidates(targets: Floats, pivots: Floats, grids: Grids) -> Iterator[Grid]:
    (size, rows), top = targets.shape, grids.levels.top
    if len(table := grids.scales):
        fitting = abs(targets).max(axis=0) / np.float32(top)
        nearest = np.searchsorted((table[:-1] + table[1:]) / 2, fitting)
        for further in range(grids.below, grids.above):
            scale = table.take(nearest + further, mode="clip")
            yield np.stack([scale, np.zeros_like(scale)])
        return
    found = np.empty((2, rows, 1), np.float32)
    search_groups(
        targets.T, pivots, grids.trims, np.empty((rows, size), np.uint8), found[0], found[1],
        rows, size, size, int(top).bit_length(), grids.storage, grids.refits,
    )  # fmt: skip
    yield found[..., 0]


def round_groups(
    weight: Floats, factor: Factor, grids: Grids, codes: Floats, scales: Floats, biases: Floats,
    rows: int, group: int,
) -> None:  # fmt: skip
    state = np.zeros((factor.gains.shape[1], rows), np.float32)
    for start in range(0, len(factor.order), group):
        part = slice(start, start + group)
        chosen, pivots = factor.order[part], factor.pivots[part]
        own = weight[:, chosen].T
        targets = own + factor.gains[part] @ state
        best, least = np.zeros((2 + group, rows), np.float32), np.full(rows, np.nan)
        with np.errstate(over="ignore", invalid="ignore"):
            for grid in _candidates(targets, pivots, grids):
                found, loss = _feed(targets, pivots, factor.spread[part], grid, grids.levels)
                best = np.where(least <= loss, best, np.concatenate([grid, found]))
                least = np.fmin(least, loss)
        scales[:, chosen[0] // group], biases[:, chosen[0] // group] = best[:2]
        codes[:, chosen] = best[2:].T
        state += factor.directions[part].T @ (own - (best[2:] * best[0] + best[1]))


def round_with_feedback(
    values: Floats, targets: Floats, scales: Floats, biases: Floats, spread: Floats, codes: Floats,
    count: int, rows: int, levels: Levels,
) -> None:  # fmt: skip
    errors = np.empty((count, rows), np.float32)
    for i in range(count):
        value = targets[i] + spread[i, :i] @ errors[:i]
        codes[i] = levels.nearest((value - biases[i]) * _reciprocal(scales[i]))
        errors[i] = values[i] - (codes[i] * scales[i] + biases[i])


def descend_codes(
    gradient: Floats, scales: Floats, hessian: Floats, codes: Floats,
    count: int, rows: int, levels: Levels,
) -> None:  # fmt: skip
    moves = np.empty((count, rows), np.float32)
    for i in range(count):
        slope = gradient[i] + hessian[i, :i] @ moves[:i]
        code = levels.nearest(codes[i] - slope * _reciprocal(hessian[i, i] * scales))
        moves[i] = (code - codes[i]) * scales
        codes[i] = code
