"""Error feedback a group at a time, with each group's grid chosen when the feedback reaches it."""

from functools import cache

import numpy as np
from numpy.typing import NDArray

from mlxq.arrays import Floats
from mlxq.quantize import native
from mlxq.quantize.fallback_loops import Factor, Grids
from mlxq.quantize.float_scales import scales_to_try
from mlxq.quantize.formats import AFFINE, WeightFormat
from mlxq.quantize.imatrix import REFITS, on_every_core, trims_for
from mlxq.quantize.packing import Quantized
from mlxq.quantize.storage import STORAGES, Storage


def weakest_first(diagonal: Floats, group: int) -> NDArray[np.intp]:
    """Return the columns by their strength, with those of a group together."""
    strengths = np.log(diagonal).reshape(-1, group)
    groups = np.argsort(strengths.mean(axis=1), kind="stable")
    return (groups[:, None] * group + np.argsort(strengths[groups], axis=1, kind="stable")).ravel()


@cache
def grids_for(weight_format: WeightFormat, storage: Storage) -> Grids:
    scales, around = np.empty(0, np.float32), range(0)
    if weight_format.mode != AFFINE:
        scales, around = scales_to_try(weight_format)
    trims, kept_as = trims_for(weight_format.bits), STORAGES.index(storage)
    return Grids(trims, scales, around.start, around.stop, REFITS, kept_as, weight_format.levels)


def round_groups(
    weight: Floats, factor: Factor, weight_format: WeightFormat, storage: Storage
) -> Quantized:
    """Quantize [rows, columns] to the least loss under the Hessian that `factor` is of."""
    (rows, columns), group = weight.shape, weight_format.group_size
    codes = np.empty((rows, columns), weight_format.code_type)
    scales, biases = np.empty((2, rows, columns // group), np.float32)
    grids = grids_for(weight_format, storage)

    def round_chunk(part: slice) -> None:
        chunk = np.ascontiguousarray(weight[part], np.float32)
        found = np.empty_like(chunk)
        native.loops.round_groups(
            chunk, factor, grids, found, scales[part], biases[part], len(chunk), group
        )
        codes[part] = found

    on_every_core(round_chunk, rows, columns)
    return Quantized(codes, scales, biases)
