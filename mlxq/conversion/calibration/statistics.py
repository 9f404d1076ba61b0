"""Calibration statistics: what the text shows of one layer's inputs, summed batch by batch."""

from collections.abc import Iterator
from dataclasses import dataclass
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
_EXAMPLES = 128  # tokens on which a layer's output error is measured

_Kept = tuple[Stored, ...]  # some tokens' inputs, and for gptq their targets


@dataclass(frozen=True)
class Activations:
    """One batch at a layer: a row for each token that reached it, window after window."""

    inputs: Floats  # [n, columns]
    routes: NDArray[Any] | None = None  # [n]: the expert or head of each row
    stream: Floats | None = None  # [n, outputs]: what the layer's output is added to
    output: Floats | None = None  # [n, outputs], less any bias; given with the clean `stream`
    windows: int = 0  # among which the rows divide evenly, where each is one token's


class Statistics:
    """Of a layer with `matrices` experts or heads, or of one matrix.

    One matrix's moments are summed as the batches come. Those of hundreds of experts would not fit
    in memory, so their tokens wait on disk, as the validation tokens always do. So do all
    tokens for a `low_rank` Hessian, which takes several passes over them.
    """

    def __init__(
        self, matrices: int, columns: int, batches: int, scratch: Scratch, low_rank: bool = False
    ) -> None:
        self._low_rank = low_rank
        self.matrices, self._columns, self._scratch = matrices, columns, scratch
        self.has_moments = False
        self._rows_at_once = min(_JOINED_ROWS, _CHUNK_VALUES // columns)
        self._examples_per_batch = -(-_EXAMPLES // batches)
        self._squares, self._weights = np.zeros((matrices, columns)), np.zeros(matrices)
        self._examples: list[list[Floats]] = [[] for _ in range(matrices)]
        self._fitted: list[list[_Kept]] = [[] for _ in range(matrices)]
        self._validation: list[list[_Kept]] = [[] for _ in range(matrices)]
        self._outputs: int | None = None  # the width of the layer's own target, if it has one
        self._moments: Moments | None = None
        self._openings = np.empty((0, columns), np.float32)
        self._hessians: dict[int, tuple[Stored, ...]] = {}

    def add(
        self,
        clean: Activations,
        actual: Activations | None = None,
        fitted_share: float = 1,
        opening_weight: float = 1,
    ) -> None:
        """Take in a batch from the original model, and for `gptq` from the quantized one.

        The rows after the first `fitted_share` of them are to validate on. In the moments, a
        window's first token counts for `opening_weight` tokens.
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
        firsts = np.linspace(0, len(inputs), clean.windows, endpoint=False, dtype=int)
        roots = np.sqrt(weights[:, None])
        roots[firsts] *= opening_weight**0.5
        if self._low_rank:
            openings = inputs[firsts] * roots[firsts]
            self._openings = np.concatenate([self._openings, openings])[:OPENINGS]
        fitted = round(len(inputs) * fitted_share)
        for matrix, rows in self._rows_of_each(routes, len(inputs)):
            self._squares[matrix] += weighted_squares(inputs, weights, rows)
            self._weights[matrix] += weights[rows].sum()
            if self._low_rank:
                z = inputs[rows]
                z *= roots[rows]
                self._fitted[matrix].append((self._scratch.put(z),))
            for is_fitted in (True, False) if actual else ():
                assert actual is not None
                if len(some := rows[(rows < fitted) == is_fitted]):
                    z, root = actual.inputs[some], roots[some]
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
            moments.add(Tokens(*tokens))
        kept = self._validation[matrix]

        def validation() -> Iterator[Tokens]:
            return starmap(Tokens, self._read(kept))

        return FitInputs(moments, validation, _count(kept), self.importance(matrix), looked_up)

    def low_rank_hessian(self, matrix: int, looked_up: bool) -> LowRankHessian | None:
        """Return None if no tokens were kept for one. It is found once, and then waits on disk."""
        if matrix not in self._hessians and (kept := self._fitted[matrix]) and self._low_rank:
            held = list(self._read(kept)) if _count(kept) <= self._rows_at_once else None
            inputs = HessianInputs(
                lambda: (tokens for (tokens,) in held or self._read(kept)),
                _count(kept), self.importance(matrix), self._openings, looked_up,
            )  # fmt: skip
            found = LowRankHessian.of(inputs)
            self._hessians[matrix] = tuple(map(self._scratch.put, found.arrays if found else ()))
        stored = self._hessians.get(matrix)
        return LowRankHessian(*map(self._scratch.get, stored)) if stored else None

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

    def _read(self, stored: list[_Kept]) -> Iterator[list[Floats]]:
        waiting: list[_Kept] = []
        for some in stored:
            waiting.append(some)
            if some is stored[-1] or _count(waiting) >= self._rows_at_once:
                sides = ([*map(self._scratch.get, side)] for side in zip(*waiting, strict=True))
                yield [np.concatenate(side) if side[1:] else side[0] for side in sides]
                waiting = []


def _count(kept: list[_Kept]) -> int:
    return sum(inputs.shape[0] for inputs, *_ in kept)
