"""Products with a weight that is read, and widened to float32, a chunk at a time.

A chunk is read while the device multiplies the one before it, and no more are in memory.
"""

import mlx.core as mx
import numpy as np

from mlxq.arrays import in_mlx, view
from mlxq.cpu.matmul import route
from mlxq.device import matmul
from mlxq.tensors.checkpoint import LazyTensor
from mlxq.tensors.chunks import spans, take_rows


def look_up(table: LazyTensor, ids: mx.array) -> mx.array:
    """Return table[ids], [..., width]."""
    return in_mlx(take_rows(table, view(ids).ravel())).reshape(*ids.shape, table.shape[1])


def linear(x: mx.array, weight: LazyTensor) -> mx.array:
    """Return x [..., in] @ weight [out, in].T."""
    inputs = x.reshape(-1, x.shape[-1])
    parts: list[mx.array] = []
    for span in spans(weight):
        parts.append(matmul(inputs, _chunk(weight, span).T))
        mx.eval(parts[-2:-1])
    return mx.concatenate(parts, axis=1).reshape(*x.shape[:-1], weight.shape[0])


def linear_vjp(gradient: mx.array, weight: LazyTensor) -> mx.array:
    """Return gradient [..., out] @ weight [out, in]."""
    outputs, total = gradient.reshape(-1, gradient.shape[-1]), None
    for span in spans(weight):
        part = matmul(outputs[:, span], _chunk(weight, span))
        mx.eval(total)
        total = part if total is None else total + part
    assert total is not None
    return total.reshape(*gradient.shape[:-1], weight.shape[1])


def expert_products(
    x: mx.array, weight: LazyTensor, experts: mx.array, transpose: bool = True
) -> mx.array:
    """Return each row of x [..., 1, in] times the matrix that `experts` [...] names for it.

    `weight` is [experts, out, in], or without `transpose` [experts, in, out].
    """
    shape, sources, routes = route(x, experts)
    inputs, order = x.reshape(-1, x.shape[-1]), np.argsort(routes, kind="stable")
    starts = np.searchsorted(routes[order], np.arange(weight.shape[0] + 1))
    products: list[mx.array] = []
    for span in spans(weight):
        first, stop, _ = span.indices(weight.shape[0])
        if starts[first] == starts[stop]:
            continue
        stored = weight.read(span)
        mx.eval(products[-1:])
        for expert in range(first, stop):
            if len(rows := sources[order[starts[expert] : starts[expert + 1]]]):
                matrix = stored[expert - first].astype(mx.float32)
                products.append(matmul(inputs[mx.array(rows)], matrix.T if transpose else matrix))
    return mx.concatenate(products)[mx.array(np.argsort(order))].reshape(*shape, -1)


def _chunk(weight: LazyTensor, span: slice) -> mx.array:
    return weight.read(span).astype(mx.float32)
