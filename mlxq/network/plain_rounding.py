"""The model that `mlx_lm.convert -q` would make of a source, against which ours are measured."""

from collections.abc import Mapping

import mlx.core as mx

from mlxq.network.layers import Layer, Weights
from mlxq.network.streaming import StreamedNetwork, Subject
from mlxq.quantize.formats import AFFINE, WeightFormat
from mlxq.quantize.packing import BITS
from mlxq.tensors.checkpoint import LazyTensor


def class_rules(
    model: object, layers: Mapping[str, Layer], usual: WeightFormat
) -> dict[str, WeightFormat | None]:
    """Return the formats that the model's class asks for in place of `usual`. None is float."""
    predicate = getattr(model, "quant_predicate", None) or (lambda name, module: True)
    rules: dict[str, WeightFormat | None] = {}
    for name, layer in layers.items():
        if isinstance(answer := predicate(name, layer.module), dict):
            group = usual.group_size if usual.mode == AFFINE else 64
            rules[name] = WeightFormat(
                answer.get("bits", usual.bits), answer.get("group_size", group)
            )
        elif not answer:
            rules[name] = None
    return rules


def nearest_stock_format(bits_per_weight: float) -> WeightFormat:
    """Return mlx-lm's usual format of about this size. Its scales and biases take half a bit."""
    return WeightFormat(min(reversed(BITS), key=lambda n: abs(n + 0.5 - bits_per_weight)), 64)


def stock_formats(source: StreamedNetwork, usual: WeightFormat) -> dict[str, WeightFormat]:
    """Return the format that mlx-lm gives each layer that it quantizes."""
    rules = class_rules(source.network.model, source.layers, usual)
    return {
        name: chosen
        for name, layer in source.layers.items()
        if (chosen := rules.get(name, usual)) and name not in source.wiring.float_only
        if layer.shape[-1] % usual.group_size == layer.shape[-1] % chosen.group_size == 0
    }


def plainly_rounded(
    source: StreamedNetwork,
    formats: Mapping[str, WeightFormat],
    dtype: mx.Dtype,
    weights: Weights | None = None,
) -> Subject | None:
    """Return the source as mlx-lm would quantize these layers, if there are any."""
    weight, names = weights or source.weight, formats.keys() & source.layers.keys()
    changed = {name: rounded(weight(name), formats[name], dtype) for name in names}
    return Subject(source, changed) if changed else None


def rounded(tensor: LazyTensor, weight_format: WeightFormat, dtype: mx.Dtype) -> LazyTensor:
    def change(rows: mx.array) -> mx.array:
        return weight_format.decode(*weight_format.encode(rows.astype(dtype)))

    return tensor.rowwise(change, dtype=mx.float32)
