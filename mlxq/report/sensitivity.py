"""How much KL an error in each weight would cause, known before anything is quantized."""

import math
from dataclasses import dataclass
from typing import Any

import mlx.core as mx
import numpy as np
from numpy.typing import NDArray

from mlxq.corpus.windows import Windows
from mlxq.cpu.arrays import Floats, view
from mlxq.errors import MlxqError
from mlxq.listener import Listener
from mlxq.network.layers import Call
from mlxq.network.streaming import StreamedNetwork
from mlxq.report.derivatives import product
from mlxq.report.layer_losses import loss_of
from mlxq.report.probe import by_window, probe

_ROW_FLOOR = 0.1  # of the mean: a row that this text left unused is used by other text


@dataclass(frozen=True)
class Use:
    """The sums of a layer's Fisher diagonal along each axis; their outer product stands for it."""

    rows: NDArray[np.float64]  # [matrices, outputs], with a matrix for each expert
    columns: NDArray[np.float64]  # [matrices, inputs]

    def kl(self, squares: Floats, picked: NDArray[np.intp]) -> float:
        if not (total := self.rows.sum()):
            return 0.0
        columns = self.columns + 1e-3 * self.columns.mean(axis=0)  # for an expert that is unused
        columns = (columns / columns.sum(axis=1, keepdims=True)).astype(np.float32)
        mine = columns[picked // self.rows.shape[1]] if len(columns) > 1 else columns
        weights = self.rows.ravel()[picked] + _ROW_FLOOR * self.rows.mean()
        return float(total * np.average(np.einsum("rc,rc->r", squares, mine), weights=weights))


@dataclass(frozen=True)
class Sensitivity:
    uses: tuple[Use, ...]  # two for an embedding that is also the head

    def kl(self, error: Floats, rows: NDArray[np.intp] | None = None) -> float:
        """The model's KL in nats per token if this layer alone were off by `error`.

        `error` has the weight's shape, or holds just the sample `rows` of the weight taken as
        [rows, inputs]. Errors are taken as independent, so error feedback loses less than this.
        """
        squares = np.square(error.reshape(-1, error.shape[-1]))
        picked = np.arange(len(squares)) if rows is None else rows
        return sum(use.kl(squares, picked) for use in self.uses)


def measure_sensitivities(
    streamed: StreamedNetwork, windows: Windows, listener: Listener
) -> dict[str, Sensitivity]:
    """Of each layer that a gradient reaches. Keep the windows short: the cost is quadratic."""
    uses: dict[str, dict[str, Use]] = {}

    def use_of(name: str, role: str) -> Use:
        *matrices, outputs, inputs = streamed.layers[name].shape
        count = math.prod(matrices)
        empty = Use(np.zeros((count, outputs)), np.zeros((count, inputs)))
        return uses.setdefault(name, {}).setdefault(role, empty)

    def visit(call: Call, weight: mx.array, gradient: mx.array) -> None:
        add = {"embedding": _add_lookups, "other": _add_evenly}.get(call.role, _add_products)
        add(use_of(call.layer.name, call.role), call, gradient)

    def visit_head(states: Floats, gradient: Floats) -> None:
        use = use_of(str(streamed.head), "head")
        inputs, outputs = np.square(states), np.square(gradient)
        use.rows[0] += inputs.sum(axis=1) @ outputs
        use.columns[0] += outputs.sum(axis=1) @ inputs

    probe(streamed, windows, visit, listener, visit_head)
    if not all(np.isfinite(use.rows).all() for found in uses.values() for use in found.values()):
        raise MlxqError("The model's gradients overflow.")
    return {
        name: Sensitivity(
            tuple(Use(u.rows / (2 * windows.size), u.columns) for u in found.values())
        )
        for name, found in uses.items()
    }


def _add_products(use: Use, call: Call, gradient: mx.array) -> None:
    """Each window's weight gradient gᵀx, squared and summed along an axis, without forming it."""
    inputs, outputs = by_window(call, call.inputs), by_window(call, gradient)
    experts = np.zeros(inputs.shape[:2], int) if call.experts is None else view(call.experts)
    for xs, gs, routes in zip(inputs, outputs, experts.reshape(len(inputs), -1), strict=True):
        for expert in np.unique(routes):
            x, g = xs[routes == expert], gs[routes == expert]
            use.rows[expert] += np.einsum("tc,tc->c", x @ x.T @ g, g)
            use.columns[expert] += np.einsum("tc,tc->c", g @ g.T @ x, x)


def _add_lookups(use: Use, call: Call, gradient: mx.array) -> None:
    outputs = by_window(call, gradient)
    ids: NDArray[Any] = view(call.inputs).reshape(len(outputs), -1)
    for tokens, g in zip(ids, outputs, strict=True):
        rows, places = np.unique(tokens, return_inverse=True)
        summed = np.zeros((len(rows), g.shape[1]))
        np.add.at(summed, places, g)
        use.rows[0, rows] += np.square(summed).sum(axis=1)
        use.columns[0] += np.square(summed).sum(axis=0)


def _add_evenly(use: Use, call: Call, gradient: mx.array) -> None:
    """For a layer whose arithmetic is unknown: the cost of unit noise, spread over its weights."""
    noise = mx.random.normal(call.layer.shape, key=mx.random.key(0))
    total = 2 * loss_of(call, product(call, noise), gradient)
    use.rows[:] += total / use.rows.size
    use.columns[:] += total / use.columns.size
