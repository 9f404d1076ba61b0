"""Runs a model's own code on symbolic arrays, and so learns the instructions of its step.

Only the ops below take a symbol. Any other refuses it, which ends the trace.
"""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import mlx.core as mx
import mlx.nn as nn
import numpy as np
from mlx.nn.layers import activations
from mlx_lm.models import gated_delta
from mlx_lm.models.cache import make_prompt_cache

from mlxq.cpu import traced_caches
from mlxq.cpu.fast_ops import no_compiler
from mlxq.cpu.instructions import Activation, Combination, Lookup, Op, Trace, Turns, Weights
from mlxq.cpu.ops import rope_speeds
from mlxq.cpu.symbols import Symbol, Traced, constant, require
from mlxq.cpu.tiled_layers import TiledEmbedding, TiledExperts, TiledLayer, TiledLinear
from mlxq.cpu.tiles import Arena, tile
from mlxq.patches import StandIn, patched

_LARGEST_BARE_MATRIX = 2**23  # weights: a router's may be copied into tiles, but not a head's


class _Token(Traced):
    shape, ndim = (1, 1), 2


def trace_step(model: nn.Module, position: int) -> Trace:
    """Return what `model`, with its layers in tiles, does with one token at `position`."""
    trace = Trace(position)
    caches = [traced_caches.traced_cache(each, trace) for each in make_prompt_cache(model)]
    places = [(owner, name, _for_symbols(op)) for owner, name, op in _ops()]
    with no_compiler, patched(*places, (TiledEmbedding, "__call__", partial(_look_up, trace))):
        logits = model(_Token(), cache=caches)
    recurrent = [each for each in caches if isinstance(each, traced_caches.RecurrentCache)]
    require(all(each.is_updated() for each in recurrent), "a state is not kept as it is read")
    require(logits.shape == (1, 1, logits.size), "the logits have other axes")
    span = logits.span()
    trace.logits = span if span.width == trace.widths[span.value] else logits.gathered().span()
    return trace


def _for_symbols(op: Callable[..., Any]) -> StandIn:
    def stand_in(*arguments: Any, **keywords: Any) -> Any:
        joined = arguments[0] if arguments and isinstance(arguments[0], list | tuple) else ()
        is_traced = any(isinstance(x, Traced) for x in (*arguments, *joined))
        return op(*arguments, **keywords) if is_traced else None

    return stand_in


def _ops() -> list[tuple[object, str, Callable[..., Any]]]:
    in_mx: dict[str, Callable[..., Any]] = {
        "stop_gradient": lambda x: x,
        "contiguous": lambda x: x,
        "unflatten": _unflatten,
        "rsqrt": lambda x: 1 / x.activate(Activation.SQRT),
        "logaddexp": _softplus,
        "clip": _clip,
        "softmax": _softmax,
        "argpartition": _argpartition,
        "take_along_axis": _take_along_axis,
        "matmul": _bare_product,
        "concatenate": _concatenate,
        "conv1d": traced_caches.convolution,
    }
    for name in ("reshape", "transpose", "swapaxes", "flatten", "split", "square", "sum", "mean"):
        in_mx[name] = getattr(Symbol, name)
    for name in ("expand_dims", "squeeze", "moveaxis", "repeat", "broadcast_to"):
        in_mx[name] = partial(_view, getattr(np, name))
    for name in ("sigmoid", "tanh", "exp", "sqrt"):
        in_mx[name] = partial(Symbol.activate, kind=Activation[name.upper()])
    in_mx |= {kind.name.lower(): partial(_combine, kind) for kind in Combination}
    in_nn = {"silu": Activation.SILU, "gelu": Activation.GELU, "gelu_approx": Activation.GELU_TANH}
    return [
        *((mx, name, op) for name, op in in_mx.items()),
        *(
            (owner, name, partial(Symbol.activate, kind=kind))
            for owner in (nn, activations)
            for name, kind in in_nn.items()
        ),
        (mx.array, "__add__", in_mx["add"]),
        (mx.array, "__sub__", in_mx["subtract"]),
        (mx.array, "__mul__", in_mx["multiply"]),
        (mx.array, "__truediv__", in_mx["divide"]),
        (mx.array, "__getitem__", _take_from_table),
        (mx.fast, "rms_norm", lambda x, weight, eps: _norm(x, weight, None, eps, center=False)),
        (mx.fast, "layer_norm", partial(_norm, center=True)),
        (mx.fast, "rope", _rope),
        (mx.fast, "scaled_dot_product_attention", traced_caches.attention),
        (gated_delta, "gated_delta_ops", traced_caches.delta_rule),
        (TiledLinear, "__call__", _product),
        (TiledEmbedding, "as_linear", _product),
        (TiledExperts, "__call__", _experts_product),
    ]


def _weights(layer: TiledLayer) -> Weights:
    return Weights(layer.matrix, id(layer.matrix))


def _look_up(trace: Trace, layer: TiledEmbedding, index: Any) -> Symbol:
    """An index that is not the token is taken for its position; a second trace tests that."""
    shift = None if isinstance(index, _Token) else index.item() - trace.position
    span = trace.input(Lookup(_weights(layer), shift), layer.matrix.columns)
    return Symbol.of(trace, span, (*index.shape, span.width))


def _product(layer: TiledLayer, x: Symbol) -> Symbol:
    return _times(x, _weights(layer))


def _bare_product(x: Symbol, weight: mx.array) -> Symbol:
    require(weight.ndim == 2 and weight.size <= _LARGEST_BARE_MATRIX, "a bare matrix is used")
    rows = constant(weight).T
    matrix = tile([rows], 0, 0, "affine", Arena(chunk=0))
    return _times(x, Weights(matrix, hash(rows.tobytes())))


def _times(x: Symbol, weights: Weights) -> Symbol:
    require(x.shape[-1] == weights.matrix.columns, "an input does not fit its layer")
    return x.emit(Op.PRODUCT, [x], shape=(*x.shape[:-1], weights.matrix.rows), weights=weights)


def _experts_product(
    layer: TiledExperts, x: Symbol, indices: Symbol, sorted_indices: bool = False
) -> Symbol:
    routes = np.broadcast_shapes(x.shape[:-2], indices.shape)
    fits = x.shape[-2:] == (1, layer.matrix.columns) and math.prod(routes) == indices.size
    require(fits, "experts are given several rows")
    shape = (*routes, 1, layer.matrix.rows)
    return x.emit(Op.PRODUCT, [x, indices], shape=shape, weights=_weights(layer))


def _view(move: Callable[..., Any], x: Symbol, *arguments: Any, **keywords: Any) -> Symbol:
    return x.view(move, *arguments, **keywords)


def _unflatten(x: Symbol, axis: int, shape: tuple[int, ...]) -> Symbol:
    return x.reshape(*x.shape[:axis], *shape, *x.shape[axis:][1:])


def _concatenate(arrays: list[Any], axis: int = 0) -> Traced:
    if not all(isinstance(x, Symbol) for x in arrays):
        return traced_caches.history(arrays, axis)
    joined: Symbol = arrays[0]
    for x in arrays[1:]:
        first = np.arange(joined.size).reshape(joined.shape)
        places = np.concatenate([first, joined.size + np.arange(x.size).reshape(x.shape)], axis)
        flat = x.emit(Op.JOIN, [joined, x], shape=[places.size], dtype=x.dtype)
        joined = flat.view(np.take, places)
    return joined


def _combine(kind: Combination, a: Any, b: Any) -> Symbol:
    is_second = not isinstance(a, Symbol)
    return Symbol.combine(b if is_second else a, kind, a if is_second else b, is_second)


def _clip(x: Symbol, a_min: Any, a_max: Any) -> Symbol:
    x = x if a_min is None else x.combine(Combination.MAXIMUM, a_min)
    return x if a_max is None else x.combine(Combination.MINIMUM, a_max)


def _softplus(x: Symbol, zero: float) -> Symbol:
    require(isinstance(zero, int | float) and zero == 0, "logaddexp is not a softplus")
    return x.activate(Activation.SOFTPLUS)


def _last_width(x: Symbol, axis: int) -> int:
    require(axis in (-1, x.ndim - 1), "an op is not along the last axis")
    return int(x.shape[-1])


def _softmax(x: Symbol, axis: int, precise: bool = False) -> Symbol:
    return x.emit(Op.SOFTMAX, [x], _last_width(x, axis))


def _argpartition(x: Symbol, kth: int, axis: int = -1) -> Symbol:
    width = _last_width(x, axis)
    return x.emit(Op.PARTITION, [x], width, kth % width, dtype=mx.uint32)


def _take_along_axis(x: Symbol, indices: Symbol, axis: int) -> Symbol:
    require(_last_width(x, axis) == x.size, "values are taken from several rows")
    return indices.emit(Op.TAKE, [x, indices], dtype=x.dtype)


def _take_from_table(table: mx.array, indices: Symbol) -> Symbol:
    require(table.ndim == 1, "rows are taken from a bare matrix")
    return indices.emit(Op.TAKE, [table, indices])


def _norm(x: Symbol, weight: Any, bias: Any, eps: float, center: bool) -> Symbol:
    return x.emit(Op.NORM, [x, weight, bias], x.shape[-1], center, number=eps)


def _rope(
    x: Symbol,
    dims: int,
    *,
    traditional: bool,
    base: float | None,
    scale: float,
    offset: int | mx.array,
    freqs: mx.array | None = None,
) -> Symbol:
    require(x.shape[-2] == 1 and int(offset) == x.trace.position, "a rope has another position")
    turns = x.trace.input(Turns(rope_speeds(dims, base, freqs).tobytes(), scale), dims)
    return x.emit(Op.ROPE, [x, turns], x.shape[-1], traditional)
