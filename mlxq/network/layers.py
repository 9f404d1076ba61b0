"""The layers of a model that can be quantized, and a way to intercept their calls."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, Literal

import mlx.core as mx
import mlx.nn as nn
import numpy as np

from mlxq.cpu.matmul import linear
from mlxq.errors import MlxqError
from mlxq.network.experts import expert_products

Kind = Literal["linear", "embedding", "experts", "other"]
ALL = slice(None)


@dataclass(frozen=True)
class Layer:
    name: str
    kind: Kind
    shape: tuple[int, ...]  # [outputs, inputs], after a leading axis for experts or heads
    module: nn.Module


def quantizable_layers(model: nn.Module) -> dict[str, Layer]:
    from mlx_lm.models.switch_layers import SwitchLinear

    kinds: dict[object, Kind] = {
        nn.Linear.__call__: "linear",
        nn.Embedding.__call__: "embedding",
        SwitchLinear.__call__: "experts",
    }
    return {
        name: Layer(name, kinds.get(type(module).__call__, "other"), module["weight"].shape, module)
        for name, module in sorted(model.named_modules(), key=lambda named: named[0])
        if hasattr(module, "to_quantized") and "weight" in module
    }


@dataclass(frozen=True)
class Call:
    """One call of a layer, with the inputs of every window along the first axis."""

    layer: Layer
    role: Kind  # the layer's kind, but "linear" for an embedding used as the head
    inputs: mx.array  # token ids for an embedding
    experts: mx.array | None  # the expert of each row
    windows: int
    by_window: bool  # whether the first axis divides into the windows
    weight: Callable[[], mx.array]  # reads the layer's own weight, as float32
    run: Callable[[mx.array], mx.array]  # the module's own code, on other inputs

    def rows(self, array: mx.array, windows: slice) -> mx.array:
        """The part of `array`, laid out as the inputs are, that belongs to `windows`."""
        if windows == ALL:
            return array
        start, stop, _ = windows.indices(self.windows)
        each = len(array) // self.windows
        return array[start * each : stop * each]

    def apply(self, weight: mx.array, windows: slice = ALL) -> mx.array:
        """The layer's output for `windows`, had it `weight`."""
        module, inputs = self.layer.module, self.rows(self.inputs, windows)
        if self.role == "embedding":
            _check_rows(self.layer, inputs)
            return weight[inputs]
        if self.role == "linear":
            output = linear(inputs, weight)
            return output + module["bias"] if "bias" in module else output
        if self.experts is not None:
            experts = self.rows(self.experts, windows)
            output = expert_products(inputs, weight.swapaxes(-1, -2), experts)
            return output + module["bias"][experts][..., None, :] if "bias" in module else output
        skeleton, module["weight"] = module["weight"], weight
        try:
            return self.run(inputs)
        finally:
            module["weight"] = skeleton

    def zeros(self) -> mx.array:
        """An output of the right shape, made without reading the weight."""
        if self.role == "embedding":
            return mx.zeros((*self.inputs.shape, self.layer.shape[1]))
        if self.role == "linear":
            return mx.zeros((*self.inputs.shape[:-1], self.layer.shape[0]))
        if self.experts is not None:
            return mx.zeros((*self.experts.shape, 1, self.layer.shape[1]))
        return self.apply(mx.zeros(self.layer.shape))


def _check_rows(table: Layer, indices: mx.array) -> None:
    """MLX does not check an index: past the end of a table it would read other memory."""
    if indices.size and (last := int(np.asarray(indices).max())) >= table.shape[0]:
        raise MlxqError(
            f"{table.name} has {table.shape[0]:,} rows, and the text needs row {last:,}: "
            "the tokenizer is not this model's, or the windows are longer than its context."
        )


Tap = Callable[[Call], mx.array]


@contextmanager
def overridden(
    modules: Mapping[str, nn.Module], members: Callable[[type], dict[str, Any]]
) -> Iterator[None]:
    """Give each module a subclass with `members(its class)` while the block runs."""
    classes = [(module, type(module)) for module in modules.values()]
    subclasses = {
        base: type(base.__name__, (base,), members(base)) for base in {cls for _, cls in classes}
    }
    for module, base in classes:
        module.__class__ = subclasses[base]
    try:
        yield
    finally:
        for module, base in classes:
            module.__class__ = base


@contextmanager
def tapped(
    layers: Mapping[str, Layer], tokens: mx.array, read: Callable[[Layer], mx.array], tap: Tap
) -> Iterator[None]:
    """Send every call of `layers` to `tap` while the model runs on `tokens`, [windows, length]."""
    windows, length = tokens.shape
    layer_of = {id(layer.module): layer for layer in layers.values()}
    looped: dict[str, mx.array] = {}  # weights of layers that are called token by token

    def send(
        layer: Layer, role: Kind, x: mx.array, experts: mx.array | None, run: Callable[..., Any]
    ) -> mx.array:
        if role == "embedding" and x.shape in ((length,), (1, length)):
            x = mx.broadcast_to(x, tokens.shape)  # positions, the same for every window
        if experts is not None:
            x = mx.broadcast_to(x, (*experts.shape, *x.shape[-2:]))
        batched = x.ndim >= (2 if role == "embedding" else 3) and len(x) == windows
        by_window = batched or (x.ndim > 1 and len(x) > 0 and len(x) % tokens.size == 0)

        def weight() -> mx.array:
            if by_window:
                looped.clear()
                return read(layer)
            if layer.name not in looped:
                looped[layer.name] = read(layer)
            return looped[layer.name]

        return tap(Call(layer, role, x, experts, windows, by_window, weight, run))

    def members(base: Any) -> dict[str, Any]:
        def call(module: nn.Module, x: mx.array, *args: Any, **options: Any) -> mx.array:
            layer = layer_of[id(module)]
            experts = args[0] if layer.kind == "experts" else None
            return send(
                layer, layer.kind, x, experts, lambda x: base.__call__(module, x, *args, **options)
            )

        def as_linear(module: nn.Module, x: mx.array) -> mx.array:
            return send(layer_of[id(module)], "linear", x, None, lambda x: x)

        def weight(module: nn.Module) -> mx.array:
            """Some models reach for the weight itself; the skeleton's is random."""
            layer = layer_of[id(module)]
            return module["weight"] if layer.kind == "other" else read(layer)

        return {"__call__": call, "as_linear": as_linear, "weight": property(weight)}

    with overridden({name: layer.module for name, layer in layers.items()}, members):
        yield
