"""The calibrated methods as solvers: what each observes, prepares and does to a matrix's rows."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise

import numpy as np

from mlxq.arrays import Floats
from mlxq.conversion.calibration.statistics import (
    LowRankStatistics,
    MatrixStatistics,
    MomentStatistics,
    Observed,
    Statistics,
)
from mlxq.files.scratch import Scratch
from mlxq.network.layers import Layer
from mlxq.quantize import native
from mlxq.quantize.formats import WeightFormat
from mlxq.quantize.gptq import Candidate, Fit, fit_matrices, sample_rows
from mlxq.quantize.imatrix import search
from mlxq.quantize.methods import BEST, GPTQ, IMATRIX, LDLQ, Method
from mlxq.quantize.packing import Quantized
from mlxq.quantize.storage import Storage
from mlxq.quantize.yaqa import quantize_across_rows
from mlxq.report.record import POOLED, UNWEIGHTED
from mlxq.sensitivity.fisher import Fisher
from mlxq.tensors.checkpoint import LazyTensor
from mlxq.tensors.chunks import take_rows

# Rows are solved in shares that depend on the layer alone, so any number of ranks gives the same.
_SHARE_WEIGHTS = 2**23
_FEWEST_SHARES = 2


@dataclass(frozen=True)
class Matrix:
    """A layer's matrix, or one of its experts or heads."""

    layer: Layer
    weight: LazyTensor
    weight_format: WeightFormat


@dataclass(frozen=True)
class Prepared:
    """How to quantize one matrix. Each function is also told which of its rows it is given."""

    method: str
    quantize: Callable[[Floats, slice], Quantized]
    target: Callable[[Floats, slice], Floats] = lambda weight, rows: weight  # what is rounded


class Solver:
    """`imatrix`: a search under each column's importance. The others fall back to it."""

    statistics = Statistics

    def __init__(self, storage: Storage, fisher: Fisher | None = None) -> None:
        self.storage, self._fisher = storage, fisher

    def observe(
        self, group: Sequence[Layer], matrices: int, batches: int, scratch: Scratch
    ) -> Statistics:
        """Return empty statistics for layers that share their inputs."""
        names, first = [layer.name for layer in group], group[0]
        opening = self._fisher.opening_weight(names) if self._fisher and matrices == 1 else 1
        observed = Observed(matrices, first.shape[-1], first.kind == "embedding", batches, opening)
        return self.statistics(observed, scratch)

    def prepare(
        self, matrices: Sequence[Matrix], seen: MatrixStatistics | None
    ) -> Iterator[tuple[int, Prepared]]:
        """Yield each matrix's place, in any order. Drop each result before taking the next."""
        return enumerate([self._by_search(matrix, seen) for matrix in matrices])

    def shares(self, layer: Layer, rows: slice) -> list[slice]:
        """Split some of a matrix's rows into shares that are solved apart, between its bands."""
        unit = self._fisher.band if self._fisher and layer.kind == "linear" else native.ROWS
        height = rows.stop - rows.start
        count = max(_FEWEST_SHARES, height * layer.shape[-1] // _SHARE_WEIGHTS)
        step = -(-height // (count * unit)) * unit
        edges = (0, *range(step - rows.start % unit, height, step), height)
        return [slice(*ends) for ends in pairwise(edges)]

    def _across_rows(
        self, matrix: Matrix, solve: Callable[[Floats, WeightFormat, Storage], Quantized]
    ) -> Callable[[Floats, slice], Quantized]:
        """Return `solve`, with feedback across the rows too if the layer gains by that."""
        name, fisher = matrix.layer.name, self._fisher

        def apart(weight: Floats) -> Quantized:
            return solve(weight, matrix.weight_format, self.storage)

        if not (fisher and fisher.has_bands(name)):
            return lambda weight, rows: apart(weight)
        return lambda weight, rows: quantize_across_rows(weight, fisher.among(name, rows), apart)

    def _by_search(self, matrix: Matrix, seen: MatrixStatistics | None) -> Prepared:
        def quantize(weight: Floats, rows: slice) -> Quantized:
            return search(weight, seen.importance if seen else None, weight_format, self.storage)

        weight_format = matrix.weight_format
        if seen:
            return Prepared(IMATRIX.name if seen.was_reached else POOLED, quantize)
        # Every row of a table is read alike, so there the unweighted search is no fallback.
        return Prepared(IMATRIX.name if matrix.layer.kind == "embedding" else UNWEIGHTED, quantize)


class LdlqSolver(Solver):
    statistics = LowRankStatistics

    def prepare(
        self, matrices: Sequence[Matrix], seen: MatrixStatistics | None
    ) -> Iterator[tuple[int, Prepared]]:
        if not (seen and (hessian := seen.hessian)):
            return super().prepare(matrices, seen)
        solves = (self._across_rows(matrix, hessian.quantize) for matrix in matrices)
        return enumerate(Prepared(LDLQ.name, solve) for solve in solves)


class GptqSolver(Solver):
    statistics = MomentStatistics
    method = GPTQ

    def prepare(
        self, matrices: Sequence[Matrix], seen: MatrixStatistics | None
    ) -> Iterator[tuple[int, Prepared]]:
        if not (seen and seen.fit_inputs):
            yield from super().prepare(matrices, seen)
            return
        candidates = list(map(_candidate, matrices))
        for places, fit in fit_matrices(candidates, seen.fit_inputs, self.storage):
            for place in places:
                matrix = matrices[place]
                yield (
                    place,
                    self._by_feedback(matrix, fit) if fit else self._by_search(matrix, seen),
                )
            del fit  # it is as large as the next

    def _by_feedback(self, matrix: Matrix, fit: Fit) -> Prepared:
        return Prepared(self.method.name, self._across_rows(matrix, fit.quantize), fit.target)


class BestSolver(GptqSolver):
    """It differs only in how much text it is given, forward and backward."""

    method = BEST


SOLVERS: dict[Method, type[Solver]] = {
    IMATRIX: Solver,
    LDLQ: LdlqSolver,
    GPTQ: GptqSolver,
    BEST: BestSolver,
}


def _candidate(matrix: Matrix) -> Candidate:
    height = matrix.weight.size // matrix.weight.shape[-1]
    sample = take_rows(matrix.weight, np.arange(height)[sample_rows(height)])
    return Candidate(height, sample, matrix.weight_format)
