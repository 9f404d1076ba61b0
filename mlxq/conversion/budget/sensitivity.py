"""How much KL an error in each weight would cause, known before anything is quantized."""

import math
from dataclasses import dataclass, replace
from typing import Any

import mlx.core as mx
import numpy as np
from numpy.typing import NDArray

from mlxq.arrays import Floats, view
from mlxq.conversion.budget.gains import FeedbackGain
from mlxq.device import product
from mlxq.evaluation.layer_losses import loss_of, varying
from mlxq.evaluation.probe import BACKWARD_TOKENS, by_window, probe
from mlxq.files.scratch import Scratch
from mlxq.listener import WEIGHING, Listener
from mlxq.network.gradients import NoGradients
from mlxq.network.layers import Call
from mlxq.network.streaming import StreamedNetwork
from mlxq.quantize.importance import token_weights, weighted_squares
from mlxq.quantize.methods import IMATRIX, Method
from mlxq.text.windows import Windows

_ROW_FLOOR = 0.1  # of the mean: a row that this text left unused is used by other text


@dataclass(frozen=True)
class Use:
    """The sums of a layer's Fisher diagonal along each axis; their outer product stands for it."""

    rows: NDArray[np.float64]  # [matrices, outputs], with a matrix for each expert
    columns: NDArray[np.float64]  # [matrices, inputs]
    left_by_feedback: float = 1  # of the loss

    @property
    def row_weights(self) -> NDArray[np.float64]:
        return self.rows.ravel() + _ROW_FLOOR * float(self.rows.mean())

    def kl(self, squares: Floats, picked: NDArray[np.intp], chances: NDArray[np.float64]) -> float:
        if not (total := self.rows.sum()):
            return 0.0
        columns = self.columns + 1e-3 * self.columns.mean(axis=0)  # for an expert that is unused
        columns = (columns / columns.sum(axis=1, keepdims=True)).astype(np.float32)
        mine = columns[picked // self.rows.shape[1]] if len(columns) > 1 else columns
        weights = self.row_weights[picked] / chances
        total *= self.left_by_feedback
        return float(total * np.average(np.einsum("rc,rc->r", squares, mine), weights=weights))


@dataclass(frozen=True)
class Sensitivity:
    uses: tuple[Use, ...]  # two for an embedding that is also the head
    importance: Floats | None  # of each column, as imatrix will find it

    def sample(self, count: int) -> NDArray[np.intp]:
        """Rows of the weight taken as [rows, inputs], the more often the more they matter."""
        ends = self._chances.cumsum()
        return np.searchsorted(ends, (np.arange(count) + 0.5) * float(ends[-1]) / count)

    def kl(self, error: Floats, rows: NDArray[np.intp]) -> float:
        """The model's KL in nats per token if this layer alone were off, as its `sample` is."""
        return sum(use.kl(np.square(error), rows, self._chances[rows]) for use in self.uses)

    @property
    def _chances(self) -> NDArray[np.float64]:
        weights: NDArray[np.float64] = np.sum([use.row_weights for use in self.uses], axis=0)
        return weights if weights.any() else np.ones_like(weights)


def measure_sensitivities(
    streamed: StreamedNetwork, windows: Windows, listener: Listener, method: Method = IMATRIX
) -> dict[str, Sensitivity]:
    """Return each reached layer's sensitivity. The time is quadratic in a window's length.

    What the method's feedback takes away does not count, nor under gptq what is the same for every
    token, which later layers correct.
    """
    corrected, feeds_back = method.feedback, method.feedback or method.low_rank
    uses: dict[str, dict[str, Use]] = {}
    importances: dict[str, Floats] = {}
    gains: dict[tuple[str, str, str], FeedbackGain] = {}

    def use_of(name: str, role: str) -> Use:
        *matrices, outputs, inputs = streamed.layers[name].shape
        count = math.prod(matrices)
        empty = Use(np.zeros((count, outputs)), np.zeros((count, inputs)))
        return uses.setdefault(name, {}).setdefault(role, empty)

    def add_gain(name: str, role: str, across: str, values: Floats) -> None:
        if (name, role, across) not in gains:
            gains[name, role, across] = FeedbackGain(values.shape[-1], scratch)
        gains[name, role, across].add(values)

    def add_importance(name: str, inputs: Floats) -> None:
        weights = token_weights(inputs)
        found = weighted_squares(inputs, weights, np.arange(len(inputs))) / weights.sum()
        importances[name] = (importances.get(name, 0) + found).astype(np.float32)

    def visit(call: Call, gradient: mx.array) -> None:
        use = use_of(call.layer.name, call.role)
        if call.role == "embedding":
            _add_lookups(use, call, gradient)
        elif call.role in ("heads", "other"):
            _add_evenly(use, call, gradient)
        else:
            inputs = by_window(call, call.inputs)
            add_importance(call.layer.name, inputs.reshape(-1, inputs.shape[-1]))
            if corrected:
                inputs = varying(inputs, inputs.shape[1] // windows.shape[1])
            _add_products(use, call, inputs, outputs := by_window(call, gradient))
            if feeds_back:
                add_gain(call.layer.name, call.role, "columns", inputs)
            if method.gradients and call.role == "linear":
                add_gain(call.layer.name, call.role, "rows", outputs)

    def visit_head(states: Floats, gradient: Floats) -> None:
        use = use_of(str(streamed.head), "head")
        add_importance(str(streamed.head), states)
        states = varying(states[None], 0)[0] if corrected else states
        if feeds_back:
            add_gain(str(streamed.head), "head", "columns", states)
        inputs, outputs = np.square(states), np.square(gradient)
        use.rows[0] += product(inputs.sum(axis=1)[None], outputs)[0]
        use.columns[0] += outputs.sum(axis=1) @ inputs

    batches = streamed.batches(windows, BACKWARD_TOKENS)
    with Scratch() as scratch:
        try:
            for done, batch in enumerate(batches):
                listener.progress(WEIGHING, done, len(batches))
                probe(streamed, batch, visit, visit_head)
        finally:
            listener.progress(WEIGHING, len(batches), len(batches))
        for (name, role, _), gain in gains.items():
            use = uses[name][role]
            uses[name][role] = replace(use, left_by_feedback=use.left_by_feedback * gain.left)
    if not all(np.isfinite(use.rows).all() for found in uses.values() for use in found.values()):
        raise NoGradients("The model's gradients overflow.")
    for use in (use for found in uses.values() for use in found.values()):
        use.rows[:] /= 2 * windows.size
    return {
        name: Sensitivity(tuple(found.values()), importances.get(name))
        for name, found in uses.items()
    }


def _add_products(use: Use, call: Call, inputs: Floats, outputs: Floats) -> None:
    """Each window's weight gradient gᵀx, squared and summed along an axis, without forming it."""
    experts = np.zeros(inputs.shape[:2], int) if call.experts is None else view(call.experts)
    for xs, gs, routes in zip(inputs, outputs, experts.reshape(len(inputs), -1), strict=True):
        for expert in np.unique(routes):
            x, g = xs[routes == expert], gs[routes == expert]
            use.rows[expert] += np.einsum("tc,tc->c", product(product(x, x.T), g), g)
            use.columns[expert] += np.einsum("tc,tc->c", product(product(g, g.T), x), x)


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
    """Add the cost of unit noise, spread evenly over a layer whose arithmetic is unknown."""
    noise = mx.random.normal(call.layer.shape, key=mx.random.key(0))
    error = call.product(call.weight.holding(noise))
    total = 2 * loss_of(by_window(call, error), by_window(call, gradient))
    use.rows[:] += total / use.rows.size
    use.columns[:] += total / use.columns.size
