"""One pass over the calibration text, in which each layer is quantized as it is reached."""

from collections.abc import Callable
from typing import Any

import mlx.core as mx
import numpy as np
from numpy.typing import NDArray

from mlxq.conversion.evidence import Inputs, token_weights
from mlxq.conversion.layer_writer import WeightFiles
from mlxq.conversion.plan import Plan
from mlxq.conversion.solving import Solver
from mlxq.cpu.arrays import floats, rows, view
from mlxq.errors import MlxqError
from mlxq.network.layers import ALL, Call
from mlxq.network.streaming import StreamedNetwork
from mlxq.quantize.gptq import Moments
from mlxq.quantize.packing import Floats
from mlxq.text.validation import check_windows

_ERROR_ROWS = 128  # tokens on which a layer's output error is measured


class CalibrationPass:
    """With `feedback`, the batch holds each window twice: first through the original layers, then
    through the quantized ones. A layer so sees both the inputs it had and those it will get.
    """

    def __init__(
        self,
        streamed: StreamedNetwork,
        plan: Plan,
        files: WeightFiles,
        solver: Solver,
        feedback: bool,
        advance: Callable[[], None],
    ) -> None:
        self._streamed, self._plan, self._files = streamed, plan, files
        self._solver, self._feedback, self._advance = solver, feedback, advance
        self._shared: tuple[mx.array, tuple[Moments, Moments]] | None = None

    def run(self, windows: NDArray[np.int32]) -> None:
        count = len(windows)
        checks = check_windows(count)
        self._fitted_share = (count - int(checks.sum()), count) if count > 1 else (7, 8)
        self._clean = slice(0, count) if self._feedback else ALL
        self._actual = slice(count, None) if self._feedback else ALL
        if self._feedback:
            windows = np.tile(windows[np.argsort(checks, kind="stable")], (2, 1))
        hidden = self._streamed.forward(windows, self._tap)
        self._shared = None
        if (head := self._streamed.head) and self._is_due(head):
            self._quantize(head, self._streamed.weight(head), self._inputs(head, hidden))

    def _tap(self, call: Call) -> mx.array:
        name, weight = call.layer.name, call.weight()
        clean = call.apply(weight, self._clean if call.by_window else ALL)
        mx.eval(clean)
        # A tied embedding waits for its inputs as the head.
        if name != self._streamed.head and self._is_due(name):
            self._quantize(name, weight, self._evidence(call, clean), call.inputs)
        if not (self._feedback and call.by_window):
            return clean
        if name in self._files.written:
            weight = mx.array(self._files.read_dense(name))
        return mx.concatenate([clean, call.apply(weight, self._actual)])

    def _is_due(self, name: str) -> bool:
        return self._plan.precisions[name] is not None and name not in self._files.written

    def _evidence(self, call: Call, output: mx.array) -> Inputs | None:
        name = call.layer.name
        if name not in self._streamed.wiring.called_once or call.role not in ("linear", "experts"):
            return None
        return self._inputs(name, call.inputs, call.experts, self._streamed.stream_of(call), output)

    def _inputs(
        self,
        name: str,
        x: mx.array,
        experts: mx.array | None = None,
        stream: mx.array | None = None,
        output: mx.array | None = None,
    ) -> Inputs:
        clean, actual = self._halves(rows(x))
        routes, target, magnitudes = None, None, clean
        if experts is not None:
            clean_routes, routes = self._halves(view(experts).reshape(-1))
            if self._feedback:  # a token sent elsewhere has no clean twin at this expert
                magnitudes = clean = np.where((clean_routes == routes)[:, None], clean, actual)
        if stream is not None and output is not None:
            clean_stream, actual_stream = self._halves(rows(stream))
            magnitudes = clean_stream + rows(output)
            if self._feedback:  # the layer also makes up for how far the stream has strayed
                target = magnitudes - actual_stream
                if "bias" in (module := self._streamed.layers[name].module):
                    target -= floats(module["bias"])
        weights = token_weights(magnitudes)
        if not np.isfinite(weights).all():
            raise MlxqError(f"The model's values overflow at {name}: its weights are damaged.")
        fitted = len(clean) * self._fitted_share[0] // self._fitted_share[1]
        looked_up = self._streamed.layers[name].kind == "embedding"
        return Inputs(clean, actual, weights, target, routes, fitted, looked_up)

    def _halves(self, array: NDArray[Any]) -> tuple[NDArray[Any], NDArray[Any]]:
        half = len(array) // 2
        return (array[:half], array[half:]) if self._feedback else (array, array)

    def _quantize(
        self, name: str, source: mx.array, inputs: Inputs | None, x: mx.array | None = None
    ) -> None:
        precision, weight = self._plan.precisions[name], floats(source)
        assert precision is not None

        def moments(seen: Inputs) -> tuple[Moments, Moments]:
            """Layers that read the same array, as q, k and v do, share its sums."""
            if x is None or seen is not inputs or seen.target is not None:
                self._shared = None
                return seen.moments()
            if self._shared is None or self._shared[0] is not x:
                self._shared = x, seen.moments()
            return self._shared[1]

        solved = self._solver.solve(weight, precision, inputs, moments if self._feedback else None)
        error = _output_error(solved.aims, inputs) if inputs else None
        # Every row of a table is read alike, so there the unweighted search is no fallback.
        is_table = inputs is None and self._streamed.layers[name].kind == "embedding"
        method = "imatrix" if is_table else solved.method
        self._files.add_quantized(name, weight, solved.packed, method, error)
        self._advance()


def _output_error(aims: list[tuple[slice, Floats]], inputs: Inputs) -> Callable[[Floats], float]:
    """|Y - Y'| / |Y| from this layer's rounding alone, on tokens spread through the text.

    What gptq adds to a weight to correct earlier layers is no error of this one.
    """
    sample = np.linspace(0, len(inputs.clean) - 1, _ERROR_ROWS + 2)[1:-1].astype(int)
    routes = np.zeros_like(sample) if inputs.experts is None else inputs.experts[sample]
    tokens = inputs.clean[sample]

    def measure(dense: Floats) -> float:
        matrices = dense.reshape(len(aims), -1, dense.shape[-1])
        error = norm = 0.0
        for expert in np.unique(routes):
            x, (some, aim) = tokens[routes == expert], aims[expert]
            output = x @ aim.T
            error += float(np.square(x @ matrices[expert, some].T - output, dtype=np.float64).sum())
            norm += float(np.square(output, dtype=np.float64).sum())
        return (error / norm) ** 0.5 if norm else 0.0

    return measure
