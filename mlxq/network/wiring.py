"""How a model's layers are connected, found by running it on a few tokens with made-up outputs."""

from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Any

import mlx.core as mx
import mlx.nn as nn
import numpy as np

from mlxq.converters.checkpoint import LazyTensor
from mlxq.network.layers import Call, Layer, Weights, overridden, tapped

TRACE_TOKENS = np.arange(6, dtype=np.int32).reshape(2, 3)


@dataclass(frozen=True)
class Wiring:
    order: tuple[str, ...]  # the layers that are called, by first call
    called_once: frozenset[str]  # on the inputs of all windows; a tied head's lookup aside
    shares_inputs: frozenset[str]  # with the layer before, as k_proj and v_proj do
    transposed: frozenset[str]  # called with inputs that meet the weight's rows
    head: str | None
    plain_head: bool  # the head's output is the logits, with no scaling or cap after it
    streams: Mapping[str, str]  # a layer whose output is added to a norm's input -> that norm
    float_only: frozenset[str]  # layers that the model's class cannot run when they are packed
    vocabulary: int  # the width of the logits
    widest: int  # the most values that one token has at a layer, in all its experts; head aside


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


def trace(
    model: nn.Module, layers: Mapping[str, Layer], norms: Mapping[str, nn.Module], weights: Weights
) -> Wiring:
    tokens = mx.array(TRACE_TOKENS)
    calls: list[tuple[Call, mx.array]] = []
    streams: dict[str, str] = {}
    norm_inputs: dict[tuple[int, ...], tuple[str, mx.array]] = {}  # the latest of each shape

    def made_up(call: Call) -> mx.array:
        output = mx.random.uniform(-1, 1, call.zeros().shape, key=mx.random.key(len(calls)))
        calls.append((call, output))
        return output

    def watch(norm: str, x: mx.array) -> None:
        if calls and x.shape in norm_inputs and calls[-1][1].shape == x.shape:
            (call, output), (earlier, stream) = calls[-1], norm_inputs[x.shape]
            if call.role == "linear" and mx.allclose(stream + output, x, atol=1e-4):
                streams[call.layer.name] = earlier
        norm_inputs[x.shape] = norm, x

    with tapped(layers, tokens, weights, made_up), watching_norms(norms, watch):
        logits = model(tokens)

    last, last_output = calls[-1] if calls else (None, logits)
    is_head = last is not None and last.role == "linear" and last_output.shape == logits.shape
    products = [call for call, _ in calls if call.role != "embedding"]
    counts = Counter(call.layer.name for call in products)
    inner = calls[:-1] if is_head else calls
    sizes = [array.size for call, output in inner for array in (call.inputs, output)]
    return Wiring(
        order=tuple(dict.fromkeys(call.layer.name for call, _ in calls)),
        called_once=frozenset(
            call.layer.name for call in products if call.by_window and counts[call.layer.name] == 1
        ),
        shares_inputs=frozenset(
            call.layer.name
            for before, call in pairwise(products)
            if call.given is before.given and call.role == before.role in ("linear", "experts")
        ),
        transposed=frozenset(call.layer.name for call in products if call.transposed),
        head=last.layer.name if last is not None and is_head else None,
        plain_head=last_output is logits,
        streams=streams,
        float_only=_float_only(model, layers, weights),
        vocabulary=logits.shape[-1],
        widest=max(sizes, default=0) // tokens.size,
    )


def _float_only(model: nn.Module, layers: Mapping[str, Layer], weights: Weights) -> frozenset[str]:
    """Return the layers that must stay float, as their class multiplies by the weight itself."""
    tokens = mx.array(TRACE_TOKENS)
    taken: set[str] = set()

    def packed(name: str) -> LazyTensor:
        *rows, columns = layers[name].shape

        def read(_: slice) -> mx.array:
            taken.add(name)
            return mx.zeros((*rows, columns // 8), mx.uint32)

        return replace(weights(name), read=read)

    try:
        with tapped(layers, tokens, packed, Call.zeros):
            model(tokens)
    except ValueError:
        return frozenset(taken)
    return frozenset()
