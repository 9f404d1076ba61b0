"""Float weights that were trained onto Q4_0's grid: in groups of 32, -8 to 7 times a step."""

from collections.abc import Mapping

import numpy as np

from mlxq.arrays import Floats, floats
from mlxq.converters.quantized.grids import with_grid
from mlxq.quantize.formats import WeightFormat
from mlxq.quantize.packing import Quantized
from mlxq.tensors.checkpoint import LazyTensor
from mlxq.tensors.chunks import take_rows

_FORMAT = WeightFormat(4, 32)
_ZERO = 8
_TOLERANCE = 2**-7  # of a group's largest weight: bfloat16 rounds the step, and then each weight
_ROWS = 4  # to look at in each layer
_FIRST_LAYERS = 4  # where none of so many is on the grid, the rest are not read


def on_trained_grid(weights: Mapping[str, LazyTensor]) -> dict[str, LazyTensor]:
    """Return those of the layers' `weights` that lie on the grid, each with its packing."""
    plain = {
        name: weight
        for name, weight in weights.items()
        if not weight.packing and weight.size and weight.shape[-1] % _FORMAT.group_size == 0
    }
    cheapest = sorted(plain.values(), key=lambda weight: not weight.divisible)
    if not any(map(_is_on_grid, cheapest[:_FIRST_LAYERS])):
        return {}
    return {name: _packed(weight) for name, weight in plain.items() if _is_on_grid(weight)}


def _is_on_grid(weight: LazyTensor) -> bool:
    height = weight.size // weight.shape[-1]
    sample = take_rows(weight, np.linspace(0, height - 1, _ROWS).astype(np.intp))
    groups = sample.reshape(-1, _FORMAT.group_size)
    misses = np.abs(_recovered(sample).dense() - sample).reshape(groups.shape)
    # Constant and two-valued groups lie on any grid, and so tell nothing.
    varied = (np.diff(np.sort(groups)) > 0).sum(-1) > 2
    return bool(varied.any() and (misses.max(-1) <= _TOLERANCE * np.abs(groups).max(-1)).all())


def _packed(weight: LazyTensor) -> LazyTensor:
    def read(rows: slice) -> Quantized:
        return _recovered(floats(weight.read(rows)).reshape(-1, weight.shape[-1]))

    return with_grid(weight, _FORMAT, read)


def _recovered(weight: Floats) -> Quantized:
    """Find each group's step. Its largest weight is some number of steps, and mostly -8."""
    groups = weight.reshape(-1, _FORMAT.group_size)
    extreme = np.take_along_axis(groups, np.abs(groups).argmax(-1)[:, None], -1)
    relative = np.divide(groups, extreme, out=np.zeros_like(groups), where=extreme != 0)
    codes, least = np.zeros_like(groups), np.full(len(groups), np.inf, np.float32)
    unsolved = np.arange(len(groups))
    for count in range(-_ZERO, 0):
        some = relative[unsolved]
        tried = np.rint(some * count).clip(-_ZERO, _ZERO - 1)
        misses = np.abs(tried / count - some).max(-1)
        better = misses < least[unsolved]
        codes[unsolved[better]], least[unsolved[better]] = tried[better], misses[better]
        unsolved = unsolved[misses > _TOLERANCE]
    steps = np.einsum("gi,gi->g", codes, groups) / np.einsum("gi,gi->g", codes, codes).clip(1)
    scales = steps.reshape(len(weight), -1)
    return Quantized(
        (codes + _ZERO).astype(np.uint8).reshape(weight.shape), scales, -_ZERO * scales
    )
