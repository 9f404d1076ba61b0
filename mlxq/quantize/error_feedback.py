"""Error feedback: round one column at a time, and let the columns after it make up for its error.

Everything here lowers (q - w) H (q - w)' for each row w of a weight and its quantized row q,
where H is the inputs' second moment. Rows do not interact.
"""

import numpy as np

from mlxq.arrays import Floats
from mlxq.device import product
from mlxq.quantize import native
from mlxq.quantize.float_scales import nearest_scale
from mlxq.quantize.formats import AFFINE, WeightFormat
from mlxq.quantize.hessian import Hessian, panels
from mlxq.quantize.imatrix import search
from mlxq.quantize.packing import Quantized
from mlxq.quantize.storage import Storage, stored


def quantize_with_feedback(
    weight: Floats, hessian: Hessian, weight_format: WeightFormat, storage: Storage, sweeps: int
) -> Quantized:
    """The groups' grids are fixed first, so columns can go in any order with no index table.

    Each of `sweeps` then tunes every scale, bias and code once more.
    """
    rows = len(weight)
    padded = np.pad(weight, ((0, -rows % native.ROWS), (0, 0)))
    left_after_feedback = np.empty(weight.shape[1], np.float32)
    left_after_feedback[hessian.order] = hessian.pivots
    grids = search(padded, left_after_feedback, weight_format, storage)

    values, scales, biases = (
        np.ascontiguousarray(a.T) for a in (padded, grids.scales, grids.biases)
    )
    codes, errors = _round_in_order(values, scales, biases, hessian, weight_format)
    for _ in range(sweeps):
        _improve_groups(values, codes, scales, biases, errors, hessian, weight_format, storage)
    return Quantized(
        np.ascontiguousarray(codes.astype(weight_format.code_type).T[:rows]),
        np.ascontiguousarray(scales.T[:rows]),
        np.ascontiguousarray(biases.T[:rows]),
    )


def _round_in_order(
    values: Floats, scales: Floats, biases: Floats, hessian: Hessian, weight_format: WeightFormat
) -> tuple[Floats, Floats]:
    """Return the codes and their errors, [columns, rows]. The strongest column goes first."""
    columns, rows = values.shape
    order, upper = hessian.order, hessian.upper
    codes = np.empty_like(values)
    residuals = np.empty_like(values)  # in the factor's order
    for panel in reversed(panels(columns)):
        carried = product(upper[panel, panel.stop :], residuals[panel.stop :])
        for inner in reversed(panels(len(carried), native.MAX_BLOCK)):
            block = slice(panel.start + inner.start, panel.start + inner.stop)
            done = slice(block.stop, panel.stop)
            chosen = order[block][::-1]
            own, groups = values[chosen], chosen // weight_format.group_size
            targets = own + (carried[inner] + product(upper[block, done], residuals[done]))[::-1]
            found, steps, starts = np.empty_like(own), scales[groups], biases[groups]
            spread = np.ascontiguousarray(upper[block, block][::-1, ::-1])
            native.loops.round_with_feedback(
                own, targets, steps, starts, spread, found, len(own), rows, weight_format.levels
            )
            codes[chosen] = found
            residuals[block] = (own - found * steps - starts)[::-1]
    errors = residuals[np.argsort(order)]
    return codes, np.negative(errors, out=errors)


def _improve_groups(
    values: Floats,
    codes: Floats,
    scales: Floats,
    biases: Floats,
    errors: Floats,
    hessian: Hessian,
    weight_format: WeightFormat,
    storage: Storage,
) -> None:
    """With all else fixed, refit each group's scale and bias and then revisit its codes."""
    size, levels = weight_format.group_size, weight_format.levels
    for panel in panels(len(values)):
        gradients = (
            product(hessian.gram[panel], errors) + hessian.added[panel, None] * errors[panel]
        )
        corner = hessian.gram[panel, panel] + np.diag(hessian.added[panel])
        changes = np.empty_like(gradients)  # to the errors, since the gradients were taken
        for inner in panels(len(corner), size):
            part = slice(panel.start + inner.start, panel.start + inner.stop)
            group, local = part.start // size, np.ascontiguousarray(corner[inner, inner])
            done = slice(0, inner.start)
            gradient = gradients[inner] + product(corner[inner, done], changes[done])
            state = (codes[part], scales[group], biases[group], gradient, local)
            refit = (
                _refit(*state, storage)
                if weight_format.mode == AFFINE
                else _rescale(*state, weight_format)
            )
            _improve_group(*state, *refit)
            native.loops.descend_codes(
                gradient, scales[group], local, codes[part], size, values.shape[1], levels
            )
            left = codes[part] * scales[group] + biases[group] - values[part]
            changes[inner], errors[part] = left - errors[part], left


def _improve_group(
    codes: Floats,
    scales: Floats,
    biases: Floats,
    gradient: Floats,
    local: Floats,
    scale: Floats,
    bias: Floats,
) -> None:
    """Give each row its new `scale` and `bias` where that helps, and keep `gradient` true."""
    move = codes * (scale - scales) + (bias - biases)
    response = local @ move
    better = np.einsum("cr,cr->r", move, 2 * gradient + response) < 0
    scales[better], biases[better] = scale[better], bias[better]
    gradient += np.where(better, response, 0)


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


def _rescale(
    codes: Floats,
    scale: Floats,
    bias: Floats,
    gradient: Floats,
    local: Floats,
    weight_format: WeightFormat,
) -> tuple[Floats, Floats]:
    """As `_refit`, for a mode that has no bias."""
    curvature = np.einsum("cr,cr->r", codes, local @ codes)
    slope = np.einsum("cr,cr->r", codes, gradient)
    step = np.divide(slope, curvature, out=np.zeros_like(slope), where=curvature > 0)
    return nearest_scale(scale - step, weight_format), bias
