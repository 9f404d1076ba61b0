"""Layers' weights to their packed form, an expert or some rows at a time."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import pairwise

import mlx.core as mx
import numpy as np

from mlxq.arrays import Floats, floats, view
from mlxq.conversion.calibration.statistics import Statistics
from mlxq.conversion.fisher import Fisher
from mlxq.conversion.layer_writer import LayerWriter, OpenLayer, QuantizedRows
from mlxq.conversion.plan import Plan
from mlxq.device import product
from mlxq.errors import MlxqError
from mlxq.network.layers import Layer
from mlxq.quantize import native
from mlxq.quantize.formats import WeightFormat
from mlxq.quantize.gptq import Candidate, Fit, fit_matrices, sample_rows
from mlxq.quantize.hessian import panels
from mlxq.quantize.ldlq import LowRankHessian
from mlxq.quantize.methods import BEST, GPTQ, IMATRIX, LDLQ, RTN
from mlxq.quantize.packing import Quantized, Words
from mlxq.quantize.search import search
from mlxq.quantize.storage import Storage
from mlxq.quantize.yaqa import BAND, quantize_across_rows
from mlxq.ranks import Ranks
from mlxq.report.record import CARRIED, POOLED, UNWEIGHTED
from mlxq.tensors.checkpoint import LazyTensor
from mlxq.tensors.chunks import float_chunks, held_if_small, spans, take_rows

# Rows are solved in shares that depend on the layer alone, so any number of ranks gives the same.
_SHARE_WEIGHTS = 2**23
_FEWEST_SHARES = 2
_ERROR_ROWS = 256  # of each piece, on which the output error is measured

Feedback = Fit | LowRankHessian | None  # for gptq, ldlq or a search alone


@dataclass(frozen=True)
class Solver:
    layers: Mapping[str, Layer]
    plan: Plan
    writer: LayerWriter
    ranks: Ranks | None = None
    fisher: Fisher | None = None

    @property
    def storage(self) -> Storage:
        return self.plan.storage

    def solve_unreached(self, names: Iterable[str], searches: bool) -> None:
        """Quantize those of `names` that are still due, with no statistics."""
        due = filter(self.writer.is_due, names)
        if not searches:
            self.round_plainly(due)
            return
        for name in due:
            self.solve([name], None)

    def round_plainly(self, names: Iterable[str]) -> None:
        """Each layer is closed only once the next is under way, so that the two overlap."""
        previous: OpenLayer | None = None
        dtype = getattr(mx, self.storage)
        for name in names:
            tensor = held_if_small(self.plan.weights[f"{name}.weight"])
            layer = self.writer.open(name, tensor)
            for weight in map(tensor.read, spans(tensor)):
                parts = [*map(view, layer.weight_format.encode(weight.astype(dtype)))]
                if previous:
                    previous.close()
                    previous = None
                layer.add(QuantizedRows(view(weight), parts))
            layer.methods[RTN.name] += 1
            previous = layer
        if previous:
            previous.close()

    def carry(self, name: str) -> None:
        """Write a layer with the codes that its source has."""
        layer, table = self.writer.open(name), self.plan.carried[name]
        tensor = self.plan.weights[f"{name}.weight"]
        for span in spans(tensor):
            rows = view(table.read(span)).reshape(-1, table.shape[-1])
            parts = layer.weight_format.parts_of(rows, self.plan.dtype)
            weight = floats(tensor.read(span))
            first = weight.reshape(len(rows), -1)[0]
            miss = layer.weight_format.dense([part[:1] for part in parts])[0] - first
            if np.abs(miss).max() > np.abs(first).max() / 2 + 1e-6:
                raise MlxqError(
                    f"{tensor.file}: the codes of {name} cannot be carried over. "
                    "Ask for other --bits or another --group-size."
                )
            layer.add(QuantizedRows(weight, parts))
        layer.methods[CARRIED] += 1
        layer.close()

    def solve(self, names: Sequence[str], statistics: Statistics | None) -> None:
        """Quantize layers that share their inputs: with error feedback, or by a search alone."""
        tensors = [held_if_small(self.plan.weights[f"{name}.weight"]) for name in names]
        layers = list(map(self.writer.open, names, tensors))
        if statistics is None or statistics.matrices == 1:
            self._solve_matrices(layers, tensors, statistics, 0, closes=True)
            return
        for index, matrices in enumerate(zip(*map(_each_matrix, tensors), strict=True)):
            self._solve_matrices(layers, matrices, statistics, index, closes=False)
        for layer in layers:
            layer.close()

    def _solve_matrices(
        self,
        layers: Sequence[OpenLayer],
        matrices: Sequence[LazyTensor],
        statistics: Statistics | None,
        index: int,
        closes: bool,
    ) -> None:
        for places, fit in self._fits(layers, matrices, statistics, index):
            for place in places:
                self._solve_matrix(layers[place], matrices[place], statistics, index, fit)
                if closes:
                    layers[place].close()
            del fit  # it is as large as the next

    def _fits(
        self,
        layers: Sequence[OpenLayer],
        matrices: Sequence[LazyTensor],
        statistics: Statistics | None,
        index: int,
    ) -> Iterator[tuple[list[int], Feedback]]:
        every = list(range(len(layers)))
        if statistics is None or not statistics.was_reached(index):
            return iter([(every, None)])
        looked_up = self.layers[layers[0].name].kind == "embedding"
        if not statistics.has_moments:
            return iter([(every, statistics.low_rank_hessian(index, looked_up))])
        candidates = []
        for layer, matrix in zip(layers, matrices, strict=True):
            height = matrix.size // matrix.shape[-1]
            sample = take_rows(matrix, np.arange(height)[sample_rows(height)])
            candidates.append(Candidate(height, sample, layer.weight_format))
        return fit_matrices(candidates, statistics.fit_inputs(index, looked_up), self.storage)

    def _solve_matrix(
        self,
        layer: OpenLayer,
        matrix: LazyTensor,
        statistics: Statistics | None,
        index: int,
        fit: Feedback,
    ) -> None:
        weight_format, start = layer.weight_format, 0
        importance = statistics.importance(index) if statistics else None
        examples = statistics.examples(index) if statistics else None

        fisher = self.fisher if self._goes_across_rows(layer.name, fit) else None

        def target_of(weight: Floats, rows: slice) -> Floats:
            return fit.target(weight, rows) if isinstance(fit, Fit) else weight

        def quantize(weight: Floats, first: int, rows: slice) -> Quantized:
            if fit is None:
                return search(weight[rows], importance, weight_format, self.storage)
            own = slice(first + rows.start, first + rows.stop)
            target = target_of(weight[rows], own)
            solve = partial(fit.quantize, weight_format=weight_format, storage=self.storage)
            if fisher is None:
                return solve(target)
            return quantize_across_rows(target, fisher.among(layer.name, own), solve)

        for chunk in float_chunks(matrix):
            weight = chunk.reshape(-1, chunk.shape[-1])
            shares = _bands(start, len(weight)) if fisher else _shares(*weight.shape)
            table = self._shared_out(partial(quantize, weight, start), shares, weight_format)
            parts = weight_format.parts_of(table, self.plan.dtype)
            layer.add(QuantizedRows(weight, parts))
            if examples is not None and len(examples):
                # What gptq adds to a weight to correct earlier layers is no error of this one.
                step = max(1, len(weight) // _ERROR_ROWS)
                rows = slice(start, start + len(weight), step)
                target = target_of(weight[::step], rows)
                dense = weight_format.dense([part[::step] for part in parts])
                outputs = (product(examples, each.T) for each in (dense - target, target))
                layer.output_squares += [
                    step * np.square(y, dtype=np.float64).sum() for y in outputs
                ]
            start += len(weight)
        layer.methods[self._method(layer.name, statistics, index, fit)] += 1

    def _goes_across_rows(self, name: str, fit: Feedback) -> bool:
        return fit is not None and self.fisher is not None and name in self.fisher

    def _method(self, name: str, statistics: Statistics | None, index: int, fit: Feedback) -> str:
        if self._goes_across_rows(name, fit):
            return BEST.name
        if fit:
            return (GPTQ if isinstance(fit, Fit) else LDLQ).name
        if statistics:
            return IMATRIX.name if statistics.was_reached(index) else POOLED
        # Every row of a table is read alike, so there the unweighted search is no fallback.
        return IMATRIX.name if self.layers[name].kind == "embedding" else UNWEIGHTED

    def _shared_out(
        self,
        solver: Callable[[slice], Quantized],
        shares: Sequence[slice],
        weight_format: WeightFormat,
    ) -> Words:
        """Return the rows as `weight_format.table` has them. Each rank solves some."""

        def solved(share: slice) -> Words:
            return weight_format.table(solver(share))

        if self.ranks is None:
            return np.concatenate([solved(share) for share in shares])
        parts = []
        for first in range(0, len(shares), self.ranks.size):
            turn = shares[first : first + self.ranks.size]
            mine = solved(turn[self.ranks.rank]).tobytes() if self.ranks.rank < len(turn) else b""
            for share, data in zip(turn, self.ranks.all_gather(mine), strict=False):
                parts.append(np.frombuffer(data, np.uint32).reshape(share.stop - share.start, -1))
        return np.concatenate(parts)


def _shares(rows: int, columns: int) -> list[slice]:
    count = max(_FEWEST_SHARES, rows * columns // _SHARE_WEIGHTS)
    return panels(rows, -(-rows // (count * native.ROWS)) * native.ROWS)


def _bands(first: int, rows: int) -> list[slice]:
    """Return shares of the rows of a piece that starts at `first`, each within one band."""
    edges = sorted({0, *range(-first % BAND, rows, BAND), rows})
    return [slice(*ends) for ends in pairwise(edges)]


def _each_matrix(stack: LazyTensor) -> Iterator[LazyTensor]:
    for span in spans(stack):
        some = stack.read(span)
        yield from (stack.holding(some[index]) for index in range(len(some)))
