"""Linear layers, embeddings and experts that keep their weights in tiles and run the kernels."""

from dataclasses import dataclass
from typing import Any

import mlx.core as mx
import mlx.nn as nn
import numpy as np
from mlx_lm.models.switch_layers import QuantizedSwitchLinear, SwitchLinear

from mlxq.cpu import backend
from mlxq.cpu.arrays import FLOAT_TYPES, floats, output, rows, view
from mlxq.cpu.matmul import route
from mlxq.cpu.tiles import Arena, Matrix, is_affine, look_up, stored_rows, tile

_STORED = ("weight", "scales", "biases")


@dataclass(frozen=True)
class _Tiles:
    matrices: list[Matrix]  # one, or one for each expert
    stock_class: type[nn.Module]


class TiledLayer(nn.Module):
    """A stock layer whose class has been changed in place.

    A few architectures reach for a layer's arrays. That turns it back into the stock layer.
    """

    tiles: _Tiles
    skipped = False  # while only the cache is wanted, the head does no work

    @property
    def matrix(self) -> Matrix:
        return self.tiles.matrices[0]

    def __getattr__(self, key: str) -> Any:
        if key in _STORED or isinstance(getattr(self.tiles.stock_class, key, None), property):
            return getattr(self._restored(), key)
        return super().__getattr__(key)

    def __missing__(self, key: str) -> Any:
        if key not in _STORED:
            raise KeyError(key)
        return self._restored()[key]

    def _restored(self) -> nn.Module:
        tiles, is_stack = self.tiles, isinstance(self, TiledExperts)
        every_row = np.arange(self.matrix.rows)
        parts = zip(*(stored_rows(matrix, every_row) for matrix in tiles.matrices), strict=True)
        for name, part in zip(_STORED, parts, strict=False):
            array = mx.array(np.stack(part) if is_stack else part[0])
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
            look_up(self.matrix, indices, out.reshape(indices.size, -1))
        return result

    def as_linear(self, x: mx.array) -> mx.array:
        return self._multiply(x)


class TiledExperts(TiledLayer):
    @property
    def num_experts(self) -> int:
        return len(self.tiles.matrices)

    def __call__(self, x: mx.array, indices: mx.array, sorted_indices: bool = False) -> mx.array:
        mx.eval(x, indices)
        shape, sources, experts = route(x, indices)
        result, out = output((*shape, self.matrix.rows))
        inputs, out = rows(x), out.reshape(-1, self.matrix.rows)
        for expert in np.unique(experts).tolist():
            chosen = np.flatnonzero(experts == expert)
            product = np.empty((len(chosen), self.matrix.rows), np.float32)
            backend.kernels.multiply(self.tiles.matrices[expert], inputs[sources[chosen]], product)
            out[chosen] = product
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
            module.tiles = _Tiles(_take_matrices(module, arena), type(module))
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
    return module.mode == "affine" and is_affine(
        weight, module["scales"], module.get("biases"), module.bits, module.group_size
    )


def _take_matrices(module: nn.Module, arena: Arena) -> list[Matrix]:
    bits, group_size = (module.bits, module.group_size) if "scales" in module else (0, 0)
    arrays = [module.pop(name) for name in _STORED if name in module]
    mx.eval(arrays)
    stored = [view(array) for array in arrays]
    bias = np.array(floats(module["bias"]), order="C") if "bias" in module else None
    return [
        tile(
            [array[index] for array in stored],
            bits,
            group_size,
            None if bias is None else bias[index],
            arena,
        )
        for index in np.ndindex(stored[0].shape[:-2])
    ]
