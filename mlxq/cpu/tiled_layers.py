"""Linear layers, embeddings and experts that keep their weights in tiles and run the kernels."""

from dataclasses import dataclass
from typing import Any

import mlx.core as mx
import mlx.nn as nn
import numpy as np
from mlx_lm.models.switch_layers import QuantizedSwitchLinear, SwitchLinear

from mlxq.arrays import FLOAT_TYPES, floats, output, rows, view
from mlxq.cpu import backend
from mlxq.cpu.matmul import route
from mlxq.cpu.tiles import Arena, Matrix, is_affine, is_fp4, look_up, stored_rows, tile

_STORED = ("weight", "scales", "biases")
_NVFP4_LARGEST = np.float32(6 * 448)  # what a global scale is the value of


@dataclass(frozen=True)
class _Tiles:
    matrix: Matrix
    stock_class: type[nn.Module]


class TiledLayer(nn.Module):
    """A stock layer whose class has been changed in place.

    A few architectures reach for a layer's arrays. That turns it back into the stock layer.
    """

    tiles: _Tiles
    skipped = False  # while only the cache is wanted, the head does no work

    @property
    def matrix(self) -> Matrix:
        return self.tiles.matrix

    def __getattr__(self, key: str) -> Any:
        if key in _STORED or isinstance(getattr(self.tiles.stock_class, key, None), property):
            return getattr(self._restored(), key)
        return super().__getattr__(key)

    def __missing__(self, key: str) -> Any:
        if key not in _STORED:
            raise KeyError(key)
        return self._restored()[key]

    def _restored(self) -> nn.Module:
        tiles, matrix = self.tiles, self.matrix
        stack = [matrix.experts] if isinstance(self, TiledExperts) else []
        parts = stored_rows(matrix, np.arange(matrix.experts * matrix.rows))
        for name, part in zip(_STORED, parts, strict=False):
            array = mx.array(part.reshape(*stack, matrix.rows, -1))
            self[name] = array.view(mx.bfloat16) if array.dtype == mx.uint16 else array
        object.__setattr__(self, "__class__", tiles.stock_class)
        del self.__dict__["tiles"]
        return self

    def _multiply(self, x: mx.array) -> mx.array:
        shape = (*x.shape[:-1], self.matrix.rows)
        if self.skipped or x.size == 0:
            return mx.zeros(shape)
        inputs = rows(x)
        result, out = output(shape)
        backend.kernels.multiply(self.matrix, inputs, out)
        return result


class TiledLinear(TiledLayer):
    def __call__(self, x: mx.array) -> mx.array:
        return self._multiply(x)


class TiledEmbedding(TiledLayer):
    def __call__(self, x: mx.array) -> mx.array:
        indices = mx.asarray(x)
        result, out = output((*indices.shape, self.matrix.columns))
        if indices.size:
            look_up(self.matrix, view(indices), out.reshape(indices.size, -1))
        return result

    def as_linear(self, x: mx.array) -> mx.array:
        return self._multiply(x)


class TiledExperts(TiledLayer):
    @property
    def num_experts(self) -> int:
        return self.matrix.experts

    def __call__(self, x: mx.array, indices: mx.array, sorted_indices: bool = False) -> mx.array:
        mx.eval(x, indices)
        shape, sources, experts = route(x, indices)
        result, out = output((*shape, self.matrix.rows))
        if experts.size:
            backend.kernels.multiply(self.matrix, rows(x), out, (sources, experts.astype(np.int64)))
        return result


# By exact class: a subclass may compute something else.
_TILED_CLASSES: dict[type[nn.Module], type[TiledLayer]] = {
    nn.Linear: TiledLinear,
    nn.QuantizedLinear: TiledLinear,
    nn.Embedding: TiledEmbedding,
    nn.QuantizedEmbedding: TiledEmbedding,
    SwitchLinear: TiledExperts,
    QuantizedSwitchLinear: TiledExperts,
}


def swap_layers(model: nn.Module) -> None:
    """Move every weight that the kernels can take into tiles, freeing each original in turn."""
    arena = Arena()
    for module in model.modules():
        tiled_class = _TILED_CLASSES.get(type(module))
        if tiled_class and _can_tile(module, 3 if tiled_class is TiledExperts else 2):
            module.tiles = _Tiles(_take_matrix(module, arena), type(module))
            object.__setattr__(module, "__class__", tiled_class)
    mx.clear_cache()


def _can_tile(module: nn.Module, ndim: int) -> bool:
    weight = module.get("weight")
    if weight is None or weight.ndim != ndim or weight.size == 0:
        return False
    if "bias" in module and module["bias"].shape != weight.shape[:-1]:
        return False
    if "scales" not in module:
        return weight.dtype in FLOAT_TYPES
    packing = module.bits, module.group_size
    if module.mode == "affine":
        return is_affine(weight, module["scales"], module.get("biases"), *packing)
    return "biases" not in module and is_fp4(weight, module["scales"], module.mode, *packing)


def _take_matrix(module: nn.Module, arena: Arena) -> Matrix:
    is_packed = "scales" in module
    bits, group_size = (module.bits, module.group_size) if is_packed else (0, 0)
    mode = module.mode if is_packed else "affine"
    arrays = [module.pop(name) for name in _STORED if name in module]
    mx.eval(arrays)
    matrix = tile([view(array) for array in arrays], bits, group_size, mode, arena)
    if "bias" in module:
        matrix = matrix._replace(bias=np.array(floats(module["bias"]), order="C"))
    if "global_scale" in module:
        matrix = matrix._replace(factors=floats(module["global_scale"]) / _NVFP4_LARGEST)
    return matrix
