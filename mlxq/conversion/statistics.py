"""Calibration statistics: what the text shows of one layer's inputs, summed batch by batch."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from mlxq.cpu.arrays import Floats
from mlxq.device import product
from mlxq.files.scratch import Scratch, Stored
from mlxq.quantize.gptq import FitInputs
from mlxq.quantize.moments import Moments, Tokens

_CHUNK_VALUES = 2**22  # at a time, to keep temporaries small
_JOINED_ROWS = 2048  # adding fewer to the moments would take nearly as long
_POOLED_ROWS = 16  # how many rows' worth of all experts' statistics each expert starts with
_EXAMPLES = 128  # tokens on which a layer's output error is measured


@dataclass(frozen=True)
class Activations:
    """One batch at a layer: a row for each token that reached it, window after window."""

    inputs: Floats  # [n, columns]
    routes: NDArray[Any] | None = None  # [n]: the expert or head of each row
    stream: Floats | None = None  # [n, outputs]: what the layer's output is added to
    output: Floats | None = None  # [n, outputs], less any bias; given with the clean `stream`


class Statistics:
    """Of a layer with `matrices` experts or heads, or of one matrix.

    One matrix's moments are summed as the batches come. Those of hundreds of experts would not fit
    in memory, so their tokens wait on disk, as the validation tokens always do.
    """

    def __init__(self, matrices: int, columns: int, batches: int, scratch: Scratch) -> None:
        self.matrices, self._columns, self._scratch = matrices, columns, scratch
        self.has_moments = False
        self._examples_per_batch = -(-_EXAMPLES // batches)
        self._squares, self._weights = np.zeros((matrices, columns)), np.zeros(matrices)
        self._examples: list[list[Floats]] = [[] for _ in range(matrices)]
        self._fitted: list[list[tuple[Stored, Stored]]] = [[] for _ in range(matrices)]
        self._validation: list[list[tuple[Stored, Stored]]] = [[] for _ in range(matrices)]
        self._outputs: int | None = None  # the width of the layer's own target, if it has one
        self._moments: Moments | None = None

    def add(
        self, clean: Activations, actual: Activations | None = None, fitted_share: float = 1
    ) -> None:
        """Take in a batch from the original model, and for `gptq` from the quantized one.

        The rows after the first `fitted_share` of them are to validate on.
        """
        inputs, routes = clean.inputs, (actual or clean).routes
        if actual and routes is not None:  # a token sent elsewhere has no original at this expert
            inputs = np.where(np.asarray(routes == clean.routes)[:, None], inputs, actual.inputs)
        summed = None
        if clean.stream is not None and clean.output is not None:
            summed = clean.stream + clean.output
        weights = token_weights(inputs if summed is None else summed)
        examples = np.linspace(0, len(inputs) - 1, self._examples_per_batch + 2)[1:-1].astype(int)
        for example in examples:
            self._examples[0 if routes is None else routes[example]].append(inputs[example].copy())
        fitted = round(len(inputs) * fitted_share)
        for matrix, rows in self._rows_of_each(routes, len(inputs)):
            self._squares[matrix] += weighted_squares(inputs, weights, rows)
            self._weights[matrix] += weights[rows].sum()
            for is_fitted in (True, False) if actual else ():
                assert actual is not None
                if len(some := rows[(rows < fitted) == is_fitted]):
                    z, root = actual.inputs[some], np.sqrt(weights[some, None])
                    if summed is None or actual.stream is None:
                        target = inputs[some]
                        target -= z
                    else:  # the layer also makes up for how far the stream has strayed
                        target, self._outputs = summed[some] - actual.stream[some], summed.shape[1]
                    z *= root
                    target *= root
                    self._keep(matrix, Tokens(z, target), is_fitted)

    @property
    def is_finite(self) -> bool:
        return bool(np.isfinite(self._weights).all())

    def was_reached(self, matrix: int) -> bool:
        return bool(self._weights[matrix])

    def importance(self, matrix: int) -> Floats:
        """Return each column's mean square. An expert's is drawn toward that of them all."""
        total, count = self._squares[matrix], self._weights[matrix]
        if self.matrices > 1:
            pooled = self._squares.sum(axis=0) / max(self._weights.sum(), 1e-30)
            total, count = total + _POOLED_ROWS * pooled, count + _POOLED_ROWS
        importance: Floats = (total / max(count, 1e-30)).astype(np.float32)
        return importance

    def examples(self, matrix: int) -> Floats:
        """Return a few of the matrix's inputs in the original model, [n, columns]."""
        return np.array(self._examples[matrix], np.float32).reshape(-1, self._columns)

    def fit_inputs(self, matrix: int, looked_up: bool) -> FitInputs:
        moments = self._moments or Moments(self._columns, self._outputs)
        for tokens in self._read(self._fitted[matrix]):
            moments.add(tokens)
        kept = self._validation[matrix]
        count = sum(inputs.shape[0] for inputs, _ in kept)
        return FitInputs(
            moments, lambda: self._read(kept), count, self.importance(matrix), looked_up
        )

    def _rows_of_each(
        self, routes: NDArray[Any] | None, count: int
    ) -> Iterator[tuple[int, NDArray[np.intp]]]:
        if routes is None:
            yield 0, np.arange(count)
            return
        order = np.argsort(routes, kind="stable")
        matrices, starts = np.unique(routes[order], return_index=True)
        yield from zip(matrices.tolist(), np.split(order, starts[1:]), strict=True)

    def _keep(self, matrix: int, tokens: Tokens, is_fitted: bool) -> None:
        self.has_moments = True
        if is_fitted and self.matrices == 1:
            self._moments = self._moments or Moments(self._columns, self._outputs)
            self._moments.add(tokens)
        else:
            stored = self._scratch.put(tokens.inputs), self._scratch.put(tokens.target)
            (self._fitted if is_fitted else self._validation)[matrix].append(stored)

    def _read(self, stored: list[tuple[Stored, Stored]]) -> Iterator[Tokens]:
        most = min(_JOINED_ROWS, 4 * _CHUNK_VALUES // self._columns)
        waiting: list[tuple[Stored, Stored]] = []
        for pair in stored:
            waiting.append(pair)
            if pair is stored[-1] or sum(inputs.shape[0] for inputs, _ in waiting) >= most:
                sides = zip(*waiting, strict=True)
                yield Tokens(*(np.concatenate([*map(self._scratch.get, side)]) for side in sides))
                waiting = []


def weighted_squares(
    inputs: Floats, weights: Floats, rows: NDArray[np.intp]
) -> NDArray[np.float64]:
    """Return the sum over `rows` of weight x input², for each column."""
    total = np.zeros(inputs.shape[1])
    with np.errstate(all="ignore"):
        for some in np.array_split(rows, -(-len(rows) * inputs.shape[1] // _CHUNK_VALUES)):
            total += product(weights[None, some], np.square(inputs[some]))[0]
    return total


def token_weights(magnitudes: Floats) -> Floats:
    """Return [n] from [n, width]: an error counts in proportion to what it is added to.

    A few tokens, the first above all, carry values hundreds of times the others'. Unweighted,
    they would be all that the fit sees.
    """
    with np.errstate(all="ignore"):
        squares: Floats = np.einsum("nc,nc->n", magnitudes, magnitudes)
        typical = max(np.median(squares), np.float32(1e-30))
        return 2 * typical / (squares + typical)
