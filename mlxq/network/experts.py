"""Each token's product with the matrix of its own expert."""

import mlx.core as mx
import numpy as np

from mlxq.cpu import matmul
from mlxq.cpu.backend import on_cpu


def expert_products(x: mx.array, matrices: mx.array, experts: mx.array) -> mx.array:
    """x [..., 1, in] by matrices [experts, in, out], chosen by `experts` [...].

    On a GPU, `mx.gather_mm` would read a matrix once for each token, all in one long command.
    """
    if on_cpu() and (fast := matmul.gather_mm(x, matrices, rhs_indices=experts)) is not None:
        return fast
    shape, sources, routes = matmul.route(x, experts)
    inputs, order = x.reshape(-1, x.shape[-1]), np.argsort(routes, kind="stable")
    products = []
    for expert in np.unique(routes).tolist():
        products.append(inputs[mx.array(sources[routes == expert])] @ matrices[expert])
        mx.eval(products[-1])
    return mx.concatenate(products)[mx.array(np.argsort(order))].reshape(*shape, -1)
