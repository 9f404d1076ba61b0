"""Layers and attention with derivatives that keep no weight and, on a CPU, run on BLAS."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from functools import partial
from typing import Any, cast

import mlx.core as mx

from mlxq.arrays import in_mlx, view
from mlxq.cpu import matmul
from mlxq.cpu.backend import on_cpu
from mlxq.cpu.fast_ops import no_compiler
from mlxq.models.mlx_lm_bridge import delta_rule_replaced
from mlxq.network.delta_rule import chunked_delta_rule
from mlxq.network.layers import Call
from mlxq.network.products import expert_products, linear_vjp
from mlxq.patches import patched
from mlxq.tensors.chunks import held_if_small

Visit = Callable[[Call, mx.array], None]  # shown a call of a layer, and the gradient at its output


def with_derivative(call: Call, anchor: mx.array, visit: Visit) -> mx.array:
    """Return the layer's output. On the way back it reads its weight again, and calls `visit`.

    An embedding's inputs have no gradient, so it hangs on `anchor`, which has.
    """
    untraced = replace(call, inputs=_untraced(call.inputs))
    if call.experts is not None:
        untraced = replace(untraced, experts=_untraced(call.experts))

    def backward(x: mx.array, gradient: mx.array, _: mx.array) -> mx.array:
        gradient = _untraced(gradient)
        if call.role == "embedding":
            visit(untraced, gradient)
            return mx.zeros_like(x)
        held = held_if_small(call.weight)
        visit(replace(untraced, weight=held), gradient)
        if call.role == "linear":
            return linear_vjp(gradient, held)
        if untraced.experts is not None:
            return expert_products(gradient, held, untraced.experts, transpose=False)
        weight = held.load()
        return mx.vjp(lambda x: replace(call, inputs=x).run_with(weight), [x], [gradient])[1][0]

    layer = _custom(lambda _: untraced.apply(), backward)
    return layer(anchor if call.role == "embedding" else call.inputs)


def _untraced(array: mx.array) -> mx.array:
    """Return a copy. MLX keeps all that is computed from a traced array, and so every weight."""
    return in_mlx(view(array))


@contextmanager
def differentiable_ops() -> Iterator[None]:
    """What `fast_ops` is to a forward pass. Its own stand-ins have no derivatives."""
    times = _custom(_times, _times_backward) if on_cpu() else mx.matmul
    attention = _attention_on_blas() if on_cpu() else nullcontext()
    waits = patched((mx, "async_eval", _evaluate_now))
    with delta_rule_replaced(partial(chunked_delta_rule, times)), attention, waits:
        yield


def _evaluate_now(*arrays: mx.array) -> bool:
    """Stand in for `mx.async_eval`, which MLX refuses while it takes gradients."""
    mx.eval(arrays)
    return True


@contextmanager
def _attention_on_blas() -> Iterator[None]:
    def attention(q: mx.array, k: mx.array, v: mx.array, **options: Any) -> mx.array | None:
        if options.get("sinks") is not None or not q.ndim == k.ndim == v.ndim == 4:
            return None
        return _attention(q * options["scale"], k, v, options.get("mask"))

    with no_compiler, patched((mx.fast, "scaled_dot_product_attention", attention)):
        yield


def _attention(q: mx.array, k: mx.array, v: mx.array, mask: mx.array | str | None) -> mx.array:
    """Return attention for q [batch, heads, length, width]. k and v may have fewer heads."""
    batch, heads, length, _ = q.shape
    shared, keys = k.shape[1:3]
    times = _custom(_times, _times_backward)
    scores = times(q.reshape(batch, shared, -1, q.shape[3]), k.swapaxes(2, 3))
    scores = scores.reshape(batch, heads, length, keys)
    if isinstance(mask, str):
        mask = mx.arange(keys - length, keys)[:, None] >= mx.arange(keys)
    if mask is not None:
        scores += mx.where(mask, 0.0, -1e30) if mask.dtype == mx.bool_ else mask
    shares = mx.softmax(scores, axis=-1).reshape(batch, shared, -1, keys)
    return times(shares, v).reshape(batch, heads, length, -1)


def _times(a: mx.array, b: mx.array) -> mx.array:
    fast = matmul.matmul(a, b)
    return a @ b if fast is None else fast


def _times_backward(
    factors: tuple[mx.array, mx.array], gradient: mx.array, _: mx.array
) -> tuple[mx.array, mx.array]:
    a, b = factors
    return _times(gradient, b.swapaxes(-1, -2)), _times(a.swapaxes(-1, -2), gradient)


def _custom(forward: Callable[..., mx.array], backward: Any) -> Callable[..., mx.array]:
    function = mx.custom_function(forward)
    function.vjp(backward)
    return cast(Callable[..., mx.array], function)
