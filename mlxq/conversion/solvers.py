"""The calibrated methods as solvers: what each observes, prepares and does to a matrix's rows."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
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
from mlxq.quantize.hessian import panels
from mlxq.quantize.methods import BEST, GPTQ, IMATRIX, LDLQ, Method
from mlxq.quantize.packing import Quantized
from mlxq.quantize.search import search
from mlxq.quantize.storage import Storage
from mlxq.quantize.yaqa import BAND, quantize_across_rows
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


def _even_shares(rows: slice, columns: int) -> list[slice]:
    height = rows.stop - rows.start
    count = max(_FEWEST_SHARES, height * columns // _SHARE_WEIGHTS)
    return panels(height, -(-height // (count * native.ROWS)) * native.ROWS)


@dataclass(frozen=True)
class Prepared:
    """How to quantize one matrix. Each function is also told which of its rows it is given."""

    method: str
    quantize: Callable[[Floats, slice], Quantized]
    target: Callable[[Floats, slice], Floats] = lambda weight, rows: weight  # what is rounded
    shares: Callable[[slice, int], list[slice]] = _even_shares  # of some rows, to solve apart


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
        opening = self._fisher.opening_weight(names) if self._fisher else 1
        observed = Observed(matrices, first.shape[-1], first.kind == "embedding", batches, opening)
        return self.statistics(observed, scratch)

    def prepare(
        self, matrices: Sequence[Matrix], seen: MatrixStatistics | None
    ) -> Iterator[tuple[int, Prepared]]:
        """Yield each matrix's place, in any order. Drop each result before taking the next."""
        return enumerate([self._by_search(matrix, seen) for matrix in matrices])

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

        def quantize(weight_format: WeightFormat, weight: Floats, rows: slice) -> Quantized:
            return hessian.quantize(weight, weight_format, self.storage)

        return enumerate(Prepared(LDLQ.name, partial(quantize, m.weight_format)) for m in matrices)


class GptqSolver(Solver):
    """With the bands of a `Fisher`, it is `best`."""

    statistics = MomentStatistics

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
        name, fisher = matrix.layer.name, self._fisher
        solve = partial(fit.quantize, weight_format=matrix.weight_format, storage=self.storage)
        if not (fisher and fisher.has_bands(name)):
            return Prepared(GPTQ.name, lambda target, rows: solve(target), fit.target)

        def quantize(target: Floats, rows: slice) -> Quantized:
            return quantize_across_rows(target, fisher.among(name, rows), solve)

        return Prepared(BEST.name, quantize, fit.target, _band_shares)


SOLVERS: dict[Method, type[Solver]] = {
    IMATRIX: Solver,
    LDLQ: LdlqSolver,
    GPTQ: GptqSolver,
    BEST: GptqSolver,
}


def _candidate(matrix: Matrix) -> Candidate:
    height = matrix.weight.size // matrix.weight.shape[-1]
    sample = take_rows(matrix.weight, np.arange(height)[sample_rows(height)])
    return Candidate(height, sample, matrix.weight_format)


def _band_shares(rows: slice, columns: int) -> list[slice]:
    """Return shares that each lie within one band."""
    height = rows.stop - rows.start
    edges = sorted({0, *range(-rows.start % BAND, height, BAND), height})
    return [slice(*ends) for ends in pairwise(edges)]
