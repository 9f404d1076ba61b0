"""Layers that AutoAWQ and AutoGPTQ packed: value = (code - zero) x scale, by groups of inputs.

Both store `qweight`, `qzeros` [groups, outputs x bits / 32] and `scales` [groups, outputs]. GPTQ
packs `qweight` along the inputs and may give each input's group in `g_idx`; AWQ packs it along
the outputs, in an order of its own.
"""

from collections.abc import Callable, Mapping
from typing import Any

import mlx.core as mx
import numpy as np
from numpy.typing import NDArray

from mlxq.converters.checkpoint import LazyTensor
from mlxq.cpu.arrays import floats, view
from mlxq.errors import MlxqError
from mlxq.quantize.packing import unpack

Tensors = dict[str, LazyTensor]
Codes = NDArray[np.uint8]

_AWQ_ORDER = [0, 4, 1, 5, 2, 6, 3, 7]  # where each of eight outputs lies in its word


def expand_awq(tensors: Tensors, settings: Mapping[str, Any]) -> Tensors:
    expanded = dict(tensors)
    for layer in _layers(tensors):
        expanded[f"{layer}.weight"] = _awq_layer(expanded, layer)
    return expanded


def expand_gptq(tensors: Tensors, settings: Mapping[str, Any]) -> Tensors:
    expanded = dict(tensors)
    for layer in _layers(tensors):
        expanded[f"{layer}.weight"] = _gptq_layer(expanded, layer, settings)
    return expanded


def _awq_layer(tensors: Tensors, layer: str) -> LazyTensor:
    weight, zeros, scales, bits = _take(tensors, layer)
    inputs, count = weight.shape[0], zeros.shape[0]
    if bits != 4 or weight.shape[1] != zeros.shape[1] or inputs % count:
        raise _misfit(layer, weight)

    def codes(tensor: LazyTensor) -> Codes:
        packed = unpack(_words(tensor), 4)
        return packed.reshape(len(packed), -1, 8)[..., _AWQ_ORDER].reshape(packed.shape)

    def parts() -> tuple[Codes, Codes, NDArray[Any]]:
        return codes(weight), codes(zeros), np.arange(inputs) // (inputs // count)

    return _expanded(parts, scales, inputs, "4-bit AWQ")


def _gptq_layer(tensors: Tensors, layer: str, settings: Mapping[str, Any]) -> LazyTensor:
    weight, zeros, scales, bits = _take(tensors, layer)
    order, (count, outputs) = tensors.pop(f"{layer}.g_idx", None), scales.shape
    if bits not in (2, 3, 4, 8) or weight.shape[1] != outputs or weight.shape[0] * 32 % bits:
        raise _misfit(layer, weight)
    inputs = weight.shape[0] * 32 // bits
    if order is None and ((settings.get("desc_act") and count > 1) or inputs % count):
        raise MlxqError(f"{weight.file} lacks {layer}.g_idx, which gives each input's group.")
    if order and (order.shape != (inputs,) or not mx.issubdtype(order.dtype, mx.integer)):
        raise _misfit(layer, weight)
    # The first format stores each zero less one.
    first = str(settings.get("checkpoint_format") or settings.get("format")).lower() != "gptq_v2"

    def parts() -> tuple[Codes, Codes, NDArray[Any]]:
        groups = view(order.load()) if order else np.arange(inputs) // (inputs // count)
        if groups.min() < 0 or groups.max() >= count:
            raise _misfit(layer, weight)
        starts = (unpack(_words(zeros), bits) + np.uint8(first)) & np.uint8(2**bits - 1)
        return unpack(_words(weight).T, bits).T, starts, groups

    return _expanded(parts, scales, inputs, f"{bits}-bit GPTQ")


def _layers(tensors: Tensors) -> list[str]:
    return [name.removesuffix(".qweight") for name in tensors if name.endswith(".qweight")]


def _take(tensors: Tensors, layer: str) -> tuple[LazyTensor, LazyTensor, LazyTensor, int]:
    """Remove a layer's qweight, qzeros and scales from `tensors`; they tell its bits."""
    weight = tensors.pop(f"{layer}.qweight")
    zeros, scales = tensors.pop(f"{layer}.qzeros", None), tensors.pop(f"{layer}.scales", None)
    if zeros is None or scales is None:
        raise MlxqError(f"{weight.file} lacks {layer}.{'scales' if zeros else 'qzeros'}.")
    if not (
        all(len(part.shape) == 2 and part.size for part in (weight, zeros, scales))
        and weight.dtype == zeros.dtype == mx.int32
        and mx.issubdtype(scales.dtype, mx.floating)
        and zeros.shape[0] == scales.shape[0]
        and zeros.shape[1] * 32 % scales.shape[1] == 0
    ):
        raise _misfit(layer, weight)
    return weight, zeros, scales, zeros.shape[1] * 32 // scales.shape[1]


def _words(tensor: LazyTensor) -> NDArray[np.uint32]:
    return view(tensor.load()).view(np.uint32)


def _expanded(
    parts: Callable[[], tuple[Codes, Codes, NDArray[Any]]],
    scales: LazyTensor,
    inputs: int,
    stored_as: str,
) -> LazyTensor:
    """`parts` gives the codes [inputs, outputs], zeros [groups, outputs] and each input's group."""

    def load() -> mx.array:
        codes, zeros, groups = parts()
        values = codes.astype(np.float32)
        values -= zeros[groups]
        with np.errstate(all="ignore"):  # NaN and infinity are refused later, by name
            values *= floats(scales.load())[groups]
        return mx.array(values).astype(scales.dtype).T

    return LazyTensor.whole((scales.shape[1], inputs), scales.dtype, load, scales.file, stored_as)


def _misfit(layer: str, weight: LazyTensor) -> MlxqError:
    return MlxqError(
        f"{weight.file}: the packed tensors of {layer} do not fit each other, or the method that "
        "the config's quantization_config names."
    )
