"""The layers of a model that can be quantized, and a way to intercept their calls."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache
from typing import Any, Literal

import mlx.core as mx
import mlx.nn as nn
from mlx_lm.models.mla import MultiLinear
from mlx_lm.models.switch_layers import SwitchLinear

from mlxq.arrays import view
from mlxq.errors import MlxqError
from mlxq.network.products import expert_products, linear, look_up
from mlxq.tensors.checkpoint import LazyTensor

LayerKind = Literal["linear", "embedding", "experts", "heads", "other"]
Weights = Callable[[str], LazyTensor]  # by a layer's name


@dataclass(frozen=True)
class Layer:
    name: str
    kind: LayerKind
    shape: tuple[int, ...]  # [outputs, inputs], after a leading axis for experts or heads
    module: nn.Module


def quantizable_layers(model: nn.Module) -> dict[str, Layer]:
    kinds: dict[object, LayerKind] = {
        nn.Linear.__call__: "linear",
        nn.Embedding.__call__: "embedding",
        SwitchLinear.__call__: "experts",
        MultiLinear.__call__: "heads",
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
    role: LayerKind  # the layer's kind, but "linear" for an embedding used as the head
    inputs: mx.array  # token ids for an embedding
    given: mx.array  # the very array that the model passed, which layers may share
    experts: mx.array | None  # the expert of each row
    windows: int
    by_window: bool  # whether the first axis divides into the windows
    weight: LazyTensor
    run: Callable[[mx.array], mx.array]  # the module's own code, on other inputs
    transposed: bool = False  # the inputs meet the weight's rows, as in latent attention's keys

    def apply(self) -> mx.array:
        """Return the layer's output."""
        module, output = self.layer.module, self.product(self.weight)
        if "bias" not in module or self.role == "embedding":
            return output
        bias: mx.array = module["bias"]
        if self.experts is not None:
            return output + bias[self.experts][..., None, :]
        return output + (bias if self.role == "linear" else self.zeros())

    def product(self, weight: LazyTensor) -> mx.array:
        """Return the layer's output less its bias, had it `weight`."""
        if self.role == "embedding":
            _check_rows(self.layer, self.inputs)
            return look_up(weight, self.inputs)
        if self.role == "linear":
            return linear(self.inputs, weight)
        if self.experts is not None:
            return expert_products(self.inputs, weight, self.experts)
        output = self.run_with(weight.load())
        return output - self.zeros() if "bias" in self.layer.module else output

    def zeros(self) -> mx.array:
        """Return an output of the right shape, made without reading the weight."""
        if self.role == "embedding":
            return mx.zeros((*self.inputs.shape, self.layer.shape[1]))
        if self.role == "linear":
            return mx.zeros((*self.inputs.shape[:-1], self.layer.shape[0]))
        if self.experts is not None:
            return mx.zeros((*self.experts.shape, 1, self.layer.shape[1]))
        if self.role == "heads" and "bias" not in self.layer.module:
            heads, rows, columns = self.layer.shape
            *batch, length, given = self.inputs.shape
            width = columns if self.transposed or given != columns else rows
            return mx.zeros((*mx.broadcast_shapes(tuple(batch), (heads,)), length, width))
        return self.run_with(mx.zeros(self.layer.shape))

    def run_with(self, weight: mx.array) -> mx.array:
        """Run the module's own code on a whole weight."""
        module = self.layer.module
        skeleton, module["weight"] = module["weight"], weight.astype(mx.float32)
        try:
            return self.run(self.inputs)
        finally:
            module["weight"] = skeleton


def _check_width(layer: Layer, x: mx.array) -> None:
    if x.shape[-1:] != layer.shape[-1:]:
        raise MlxqError(
            f"The config's sizes do not fit each other: {layer.name} takes {layer.shape[-1]} "
            f"values for each token, and is given {list(x.shape)}."
        )


def _check_rows(table: Layer, indices: mx.array) -> None:
    """Refuse ids past the end of a table, where MLX would read other memory."""
    if indices.size and (last := int(view(indices).max())) >= table.shape[0]:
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
    added = {base: members(base) for base in {cls for _, cls in classes}}
    subclasses = {base: type(base.__name__, (base,), added[base]) for base in added}
    for module, base in classes:
        module.__class__ = subclasses[base]
    try:
        yield
    finally:
        for module, base in classes:
            module.__class__ = base
        # A class lives until a full garbage collection, and with it the arrays that these hold.
        for base, subclass in subclasses.items():
            for name in added[base]:
                delattr(subclass, name)


@contextmanager
def tapped(
    layers: Mapping[str, Layer], tokens: mx.array, weights: Weights, tap: Tap
) -> Iterator[None]:
    """Send every call of `layers` to `tap` while the model runs on `tokens`, [windows, length]."""
    windows, length = tokens.shape
    layer_of = {id(layer.module): layer for layer in layers.values()}
    looped: dict[str, LazyTensor] = {}  # in memory, for layers that are called token by token

    def send(
        layer: Layer,
        role: LayerKind,
        x: mx.array,
        experts: mx.array | None,
        run: Callable[..., Any],
        transposed: bool = False,
    ) -> mx.array:
        if role == "embedding" and x.shape in ((length,), (1, length)):
            x = mx.broadcast_to(x, tokens.shape)  # positions, the same for every window
        given = x
        if experts is not None:
            experts = mx.broadcast_to(experts, mx.broadcast_shapes(experts.shape, x.shape[:-2]))
            x = mx.broadcast_to(x, (*experts.shape, *x.shape[-2:]))
        if role in ("linear", "experts"):
            _check_width(layer, x)
        batched = x.ndim >= (2 if role == "embedding" else 3) and len(x) == windows
        by_window = batched or (x.ndim > 1 and len(x) > 0 and len(x) % tokens.size == 0)
        by_window |= windows == 1 and x.ndim > 1 and len(x) > 1  # a picture's patches
        weight = weights(layer.name)
        if by_window:
            looped.clear()
        elif role == "linear":
            if layer.name not in looped:
                load = cache(weight.load)
                looped[layer.name] = LazyTensor.whole(weight.shape, weight.dtype, load, weight.file)
            weight = looped[layer.name]
        return tap(
            Call(layer, role, x, given, experts, windows, by_window, weight, run, transposed)
        )

    def members(base: Any) -> dict[str, Any]:
        def call(module: nn.Module, x: mx.array, *args: Any, **options: Any) -> mx.array:
            def run(x: mx.array) -> mx.array:
                output: mx.array = base.__call__(module, x, *args, **options)
                return output

            layer = layer_of[id(module)]
            experts = args[0] if layer.kind == "experts" else None
            return send(layer, layer.kind, x, experts, run, options.get("transpose") is False)

        def as_linear(module: nn.Module, x: mx.array) -> mx.array:
            return send(layer_of[id(module)], "linear", x, None, lambda x: x)

        def weight(module: nn.Module) -> mx.array:
            """Return the real weight to a model that reaches for it. The skeleton's is random."""
            layer = layer_of[id(module)]
            if layer.kind in ("heads", "other"):
                own: mx.array = module["weight"]
                return own
            whole = weights(layer.name).load()
            return whole.astype(mx.float32) if mx.issubdtype(whole.dtype, mx.floating) else whole

        return {"__call__": call, "as_linear": as_linear, "weight": property(weight)}

    with overridden({name: layer.module for name, layer in layers.items()}, members):
        yield
