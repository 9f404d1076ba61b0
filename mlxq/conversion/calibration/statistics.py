"""Calibration statistics: what the text shows of one layer's inputs, summed batch by batch."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import starmap
from typing import Any

import numpy as np
from numpy.typing import NDArray

from mlxq.arrays import Floats
from mlxq.files.scratch import Scratch, Stored
from mlxq.quantize.gptq import FitInputs
from mlxq.quantize.importance import token_weights, weighted_squares
from mlxq.quantize.ldlq import OPENINGS, HessianInputs, LowRankHessian
from mlxq.quantize.moments import Moments, Tokens

_CHUNK_VALUES = 2**24  # at a time, to keep temporaries small
_JOINED_ROWS = 2048  # adding fewer to the moments would take nearly as long
_POOLED_ROWS = 16  # how many rows' worth of all experts' statistics each expert starts with
EXAMPLES = 128  # tokens on which a layer's output error is measured

_Kept = tuple[Stored, ...]  # some tokens' inputs, and for gptq their targets


@dataclass(frozen=True)
class Activations:
    """One batch at a layer: a row for each token that reached it, window after window."""

    inputs: Floats  # [n, columns]
    routes: NDArray[Any] | None = None  # [n]: the expert or head of each row
    stream: Floats | None = None  # [n, outputs]: what the layer's output is added to
    output: Floats | None = None  # [n, outputs], less any bias; given with the clean `stream`
    windows: int = 0  # among which the rows divide evenly, where each is one token's


@dataclass(frozen=True)
class MatrixStatistics:
    """What a solver is given of a layer's matrix, or of one of its experts or heads."""

    importance: Floats  # each column's mean square
    examples: Floats  # [n, columns]: a few of its inputs in the source
    was_reached: bool
    hessian: LowRankHessian | None = None
    fit_inputs: FitInputs | None = None


@dataclass(frozen=True)
class Observed:
    """The layers whose inputs are summed."""

    matrices: int  # experts or heads, or 1
    columns: int
    looked_up: bool  # the matrix is also an embedding
    batches: int
    opening_weight: float  # how many tokens a window's first counts for, in a Hessian


@dataclass(frozen=True)
class _Batch:
    inputs: Floats  # in the source
    summed: Floats | None  # the stream after the layer, if it adds to that
    actual: Activations | None
    roots: Floats  # [n, 1]: of how much an error on each token matters
    firsts: NDArray[np.intp]  # the rows that open a window
    fitted: int  # the rows after so many are to validate on


class Statistics:
    """Each column's importance, and a few inputs."""

    def __init__(self, observed: Observed, scratch: Scratch) -> None:
        self.observed, self._scratch = observed, scratch
        matrices, columns = observed.matrices, observed.columns
        self._rows_at_once = min(_JOINED_ROWS, _CHUNK_VALUES // columns)
        self._squares, self._weights = np.zeros((matrices, columns)), np.zeros(matrices)
        self._examples: list[list[Floats]] = [[] for _ in range(matrices)]
        self._fitted: list[list[_Kept]] = [[] for _ in range(matrices)]

    def add(
        self, clean: Activations, actual: Activations | None = None, fitted_share: float = 1
    ) -> None:
        """Take in a batch from the source, and for a sequential method from the quantized model."""
        inputs, routes = clean.inputs, (actual or clean).routes
        if actual and routes is not None:  # a token sent elsewhere has no original at this expert
            inputs = np.where(np.asarray(routes == clean.routes)[:, None], inputs, actual.inputs)
        summed = None
        if clean.stream is not None and clean.output is not None:
            summed = clean.stream + clean.output
        weights = token_weights(inputs if summed is None else summed)
        count = -(-EXAMPLES // self.observed.batches)
        for example in np.linspace(0, len(inputs) - 1, count + 2)[1:-1].astype(int):
            self._examples[0 if routes is None else routes[example]].append(inputs[example].copy())
        firsts = np.linspace(0, len(inputs), clean.windows, endpoint=False, dtype=int)
        roots = np.sqrt(weights[:, None])
        roots[firsts] *= self.observed.opening_weight**0.5
        batch = _Batch(inputs, summed, actual, roots, firsts, round(len(inputs) * fitted_share))
        for matrix, rows in _rows_of_each(routes, len(inputs)):
            self._squares[matrix] += weighted_squares(inputs, weights, rows)
            self._weights[matrix] += weights[rows].sum()
            self._keep(matrix, batch, rows)

    @property
    def is_finite(self) -> bool:
        return bool(np.isfinite(self._weights).all())

    def __len__(self) -> int:
        return self.observed.matrices

    def __getitem__(self, matrix: int) -> MatrixStatistics:
        """An expert's importance is drawn toward that of them all."""
        total, count = self._squares[matrix], self._weights[matrix]
        if len(self) > 1:
            total, count = total + _POOLED_ROWS * self._pooled, count + _POOLED_ROWS
        importance = (total / max(count, 1e-30)).astype(np.float32)
        examples = np.array(self._examples[matrix], np.float32).reshape(-1, len(importance))
        return MatrixStatistics(importance, examples, bool(self._weights[matrix]))

    @cached_property
    def _pooled(self) -> NDArray[np.float64]:
        pooled: NDArray[np.float64] = self._squares.sum(axis=0) / max(self._weights.sum(), 1e-30)
        return pooled

    def _keep(self, matrix: int, batch: _Batch, rows: NDArray[np.intp]) -> None:
        """Keep what a subclass needs of the `rows` that reached `matrix`."""

    def _read(self, stored: list[_Kept]) -> Iterator[list[Floats]]:
        waiting: list[_Kept] = []
        for some in stored:
            waiting.append(some)
            if some is stored[-1] or _count(waiting) >= self._rows_at_once:
                sides = ([*map(self._scratch.get, side)] for side in zip(*waiting, strict=True))
                yield [np.concatenate(side) if side[1:] else side[0] for side in sides]
                waiting = []


class LowRankStatistics(Statistics):
    """With `ldlq`'s Hessian. That takes several passes over the tokens, which wait on disk."""

    def __init__(self, observed: Observed, scratch: Scratch) -> None:
        super().__init__(observed, scratch)
        self._openings = np.empty((0, observed.columns), np.float32)

    def _keep(self, matrix: int, batch: _Batch, rows: NDArray[np.intp]) -> None:
        if len(self._openings) < OPENINGS and len(firsts := np.intersect1d(batch.firsts, rows)):
            openings = batch.inputs[firsts] * batch.roots[firsts]
            self._openings = np.concatenate([self._openings, openings])[:OPENINGS]
        z = batch.inputs[rows]
        z *= batch.roots[rows]
        self._fitted[matrix].append((self._scratch.put(z),))

    def __getitem__(self, matrix: int) -> MatrixStatistics:
        found, kept = super().__getitem__(matrix), self._fitted[matrix]
        if not found.was_reached:
            return found
        held = list(self._read(kept)) if _count(kept) <= self._rows_at_once else None
        inputs = HessianInputs(
            lambda: (tokens for (tokens,) in held or self._read(kept)),
            _count(kept), found.importance, self._openings, self.observed.looked_up,
        )  # fmt: skip
        return replace(found, hessian=LowRankHessian.of(inputs))


class MomentStatistics(Statistics):
    """With `gptq`'s moments. One matrix's are summed as the batches come.

    Those of hundreds of experts would not fit in memory, so their tokens wait on disk, as the
    validation tokens always do.
    """

    def __init__(self, observed: Observed, scratch: Scratch) -> None:
        super().__init__(observed, scratch)
        self._validation: list[list[_Kept]] = [[] for _ in range(observed.matrices)]
        self._outputs: int | None = None  # the width of the layer's own target, if it has one
        self._moments: Moments | None = None

    def _keep(self, matrix: int, batch: _Batch, rows: NDArray[np.intp]) -> None:
        if (actual := batch.actual) is None:
            return
        for is_fitted in (True, False):
            if not len(some := rows[(rows < batch.fitted) == is_fitted]):
                continue
            z, root = actual.inputs[some], batch.roots[some]
            if batch.summed is None or actual.stream is None:
                target = batch.inputs[some]
                target -= z
            else:  # the layer also makes up for how far the stream has strayed
                target = batch.summed[some] - actual.stream[some]
                self._outputs = target.shape[1]
            z *= root
            target *= root
            if is_fitted and len(self) == 1:
                self._moments = self._moments or Moments(z.shape[1], self._outputs)
                self._moments.add(Tokens(z, target))
            else:
                stored = self._scratch.put(z), self._scratch.put(target)
                (self._fitted if is_fitted else self._validation)[matrix].append(stored)

    def __getitem__(self, matrix: int) -> MatrixStatistics:
        found, kept = super().__getitem__(matrix), self._validation[matrix]
        if not (kept or self._moments or self._fitted[matrix]):
            return found
        moments = self._moments or Moments(self.observed.columns, self._outputs)
        for tokens in self._read(self._fitted[matrix]):
            moments.add(Tokens(*tokens))
        inputs = FitInputs(
            moments, lambda: starmap(Tokens, self._read(kept)), _count(kept), found.importance,
            self.observed.looked_up,
        )  # fmt: skip
        return replace(found, fit_inputs=inputs)


def _rows_of_each(
    routes: NDArray[Any] | None, count: int
) -> Iterator[tuple[int, NDArray[np.intp]]]:
    if routes is None:
        yield 0, np.arange(count)
        return
    order = np.argsort(routes, kind="stable")
    matrices, starts = np.unique(routes[order], return_index=True)
    yield from zip(matrices.tolist(), np.split(order, starts[1:]), strict=True)


def _count(kept: list[_Kept]) -> int:
    return sum(inputs.shape[0] for inputs, *_ in kept)
