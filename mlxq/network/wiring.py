"""How a model's layers are connected, found by running it on a few tokens with made-up outputs."""

import math
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import Any

import mlx.core as mx
import mlx.nn as nn
import numpy as np
from numpy.typing import NDArray

from mlxq.network.layers import Call, Layer, LayerKind, Weights, overridden, tapped
from mlxq.patches import patched
from mlxq.tensors.checkpoint import LazyTensor

_TRACE_TOKENS = np.arange(6, dtype=np.int32).reshape(2, 3)


@dataclass(frozen=True)
class Wiring:
    order: tuple[str, ...]  # the layers that are called, by first call
    called_once: frozenset[str]  # on the inputs of all windows; a tied head's lookup aside
    shares_inputs: frozenset[str]  # with the layer before, as k_proj and v_proj do
    head: str | None
    plain_head: bool  # the head's output is the logits, with no scaling or cap after it
    streams: Mapping[str, str]  # a layer whose output is added to a norm's input -> that norm
    float_only: frozenset[str]  # layers that the model's class cannot run when they are packed
    vocabulary: int  # the width of the logits
    widest: int  # the most values that one token has at a layer, in all its experts; head aside
    filling: int  # the tokens that give every matrix, and so each expert, one for each column
    uses: Mapping[str, float]  # the rows that each layer multiplies for a token, in all its experts
    fuses_attention: bool  # so that no array has a value for each head and pair of tokens


def norms_of(model: nn.Module) -> dict[str, nn.Module]:
    return {name: m for name, m in model.named_modules() if "Norm" in type(m).__name__}


@contextmanager
def watching_norms(
    norms: Mapping[str, nn.Module], watch: Callable[[str, mx.array], None]
) -> Iterator[None]:
    """Show `watch` the name and input of each of `norms` as it is called."""
    name_of = {id(module): name for name, module in norms.items()}

    def members(base: Any) -> dict[str, Any]:
        def call(module: nn.Module, x: mx.array, *args: Any, **options: Any) -> Any:
            watch(name_of[id(module)], x)
            return base.__call__(module, x, *args, **options)

        return {"__call__": call}

    with overridden(norms, members):
        yield


@dataclass(frozen=True)
class Sample:
    """What a model is traced on."""

    tokens: NDArray[np.int32] = field(default_factory=lambda: _TRACE_TOKENS)
    inputs: Mapping[str, Any] = field(default_factory=dict)  # such as a picture

    def run(self, model: nn.Module, see_mask: Callable[[Any], None] = lambda mask: None) -> Any:
        """Run the model without attention, whose result only goes to a layer that is made up."""

        def skipped(q: mx.array, _: mx.array, v: mx.array, **options: Any) -> mx.array:
            see_mask(options.get("mask"))
            return mx.zeros((*q.shape[:-1], v.shape[-1]))

        with patched((mx.fast, "scaled_dot_product_attention", skipped)):
            return model(mx.array(self.tokens), **self.inputs)


@dataclass(frozen=True)
class _Traced:
    """A call without its arrays, which for a picture would add up to gigabytes."""

    name: str
    role: LayerKind
    by_window: bool
    shares_inputs: bool
    size: int
    filling: int
    rows: int


def trace(
    model: nn.Module,
    layers: Mapping[str, Layer],
    norms: Mapping[str, nn.Module],
    weights: Weights,
    sample: Sample,
) -> Wiring:
    tokens = mx.array(sample.tokens)
    calls: list[_Traced] = []
    last_output, last_product = mx.zeros(0), list[Call]()
    streams: dict[str, str] = {}
    masks: list[Any] = []
    norm_inputs: dict[tuple[int, ...], tuple[str, mx.array]] = {}  # the latest of each shape

    def made_up(call: Call) -> mx.array:
        nonlocal last_output
        shape = call.zeros().shape
        values = mx.random.uniform(-1, 1, shape[-1:], key=mx.random.key(len(calls)))
        last_output = mx.broadcast_to(values, shape)
        shares = call.role in ("linear", "experts") and any(
            call.given is before.given and call.role == before.role for before in last_product
        )
        if call.role != "embedding":
            last_product[:] = [call]
        size = max(call.inputs.size, last_output.size)
        *matrices, _, filling = call.layer.shape
        if call.experts is not None:
            filling = filling * matrices[0] * tokens.size // max(1, call.experts.size)
        facts = call.layer.name, call.role, call.by_window
        calls.append(_Traced(*facts, shares, size, filling, math.prod(call.inputs.shape[:-1])))
        return last_output

    def watch(norm: str, x: mx.array) -> None:
        if x.shape in norm_inputs and last_output.shape == x.shape:
            earlier, stream = norm_inputs[x.shape]
            if calls[-1].role == "linear" and mx.allclose(stream + last_output, x, atol=1e-4):
                streams[calls[-1].name] = earlier
        norm_inputs[x.shape] = norm, x

    with tapped(layers, tokens, weights, made_up), watching_norms(norms, watch):
        result = sample.run(model, masks.append)

    logits = result if isinstance(result, mx.array) else mx.zeros(1)  # towers give no logits
    is_head = bool(calls) and calls[-1].role == "linear" and last_output.shape == logits.shape
    products = [call for call in calls if call.role != "embedding"]
    counts = Counter(call.name for call in products)
    uses = defaultdict[str, float](float)
    for call in products:
        uses[call.name] += call.rows / tokens.size
    inner = calls[:-1] if is_head else calls
    return Wiring(
        order=tuple(dict.fromkeys(call.name for call in calls)),
        called_once=frozenset(c.name for c in products if c.by_window and counts[c.name] == 1),
        shares_inputs=frozenset(call.name for call in products if call.shares_inputs),
        head=calls[-1].name if is_head else None,
        plain_head=last_output is logits or not calls,
        streams=streams,
        float_only=_float_only(model, layers, weights, sample),
        vocabulary=logits.shape[-1],
        widest=max((call.size for call in inner), default=0) // tokens.size,
        filling=max((call.filling for call in products), default=0),
        uses=dict(uses),
        fuses_attention=bool(masks) and all(getattr(mask, "ndim", 0) < 4 for mask in masks),
    )


def _float_only(
    model: nn.Module, layers: Mapping[str, Layer], weights: Weights, sample: Sample
) -> frozenset[str]:
    """Return the layers that must stay float, as their class multiplies by the weight itself.

    A tower that reaches for a weight casts its pixels to that type, and that raises nothing.
    """
    taken: set[str] = set()

    def packed(name: str) -> LazyTensor:
        *rows, columns = layers[name].shape

        def read(_: slice) -> mx.array:
            taken.add(name)
            if sample.inputs:
                return mx.zeros(layers[name].shape)
            return mx.zeros((*rows, columns // 8), mx.uint32)

        return replace(weights(name), read=read)

    try:
        with tapped(layers, mx.array(sample.tokens), packed, Call.zeros):
            sample.run(model)
    except ValueError:
        return frozenset(taken)
    return frozenset(taken if sample.inputs else ())
