"""Layers' weights to their packed form, an expert or some rows at a time."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np

from mlxq.arrays import Floats, floats, view
from mlxq.conversion.calibration.saved import LayerStatistics
from mlxq.conversion.calibration.statistics import MatrixStatistics, Statistics
from mlxq.conversion.layer_writer import LayerWriter, OpenLayer, QuantizedRows
from mlxq.conversion.plan import Plan
from mlxq.conversion.solvers import Matrix, Prepared, Solver
from mlxq.device import product
from mlxq.errors import MlxqError
from mlxq.network.layers import Layer
from mlxq.quantize.formats import WeightFormat
from mlxq.quantize.imatrix import on_every_core
from mlxq.quantize.methods import RTN
from mlxq.quantize.packing import Quantized, Words
from mlxq.ranks import Ranks
from mlxq.report.record import CARRIED
from mlxq.tensors.checkpoint import LazyTensor
from mlxq.tensors.chunks import float_chunks, held_if_small, spans

_ERROR_ROWS = 256  # of each chunk, on which the output error is measured


@dataclass(frozen=True)
class LayerQuantizer:
    layers: Mapping[str, Layer]
    plan: Plan
    writer: LayerWriter
    solver: Solver | None  # None rounds plainly
    ranks: Ranks | None = None

    def is_due(self, name: str) -> bool:
        return self.writer.is_due(name)

    def weight_so_far(self, name: str) -> LazyTensor:
        """Return a layer's weight as it is stored, or the source's if it is not written yet."""
        is_written = name in self.writer.written
        return self.writer.stored(name) if is_written else self.plan.weights[f"{name}.weight"]

    def quantize_unseen(self, names: Iterable[str]) -> None:
        """Quantize those of `names` that are still due, with no statistics."""
        due = filter(self.is_due, names)
        if self.solver is None:
            self._round_plainly(due)
            return
        for name in due:
            self.take([name], None)

    def _round_plainly(self, names: Iterable[str]) -> None:
        """Each layer is closed only once the next is under way, so that the two overlap."""
        previous: OpenLayer | None = None
        dtype = self.plan.dtype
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

    def take(self, names: Sequence[str], statistics: Statistics | LayerStatistics | None) -> None:
        """Quantize layers that share their inputs."""
        tensors = [held_if_small(self.plan.weights[f"{name}.weight"]) for name in names]
        layers = list(map(self.writer.open, names, tensors))
        if statistics is None or len(statistics) == 1:
            self._solve(layers, tensors, statistics[0] if statistics else None, closes=True)
            return
        for index, matrices in enumerate(zip(*map(_each_matrix, tensors), strict=True)):
            self._solve(layers, matrices, statistics[index], closes=False)
        for layer in layers:
            layer.close()

    def _solve(
        self,
        layers: Sequence[OpenLayer],
        weights: Sequence[LazyTensor],
        seen: MatrixStatistics | None,
        closes: bool,
    ) -> None:
        assert self.solver is not None
        pairs = zip(layers, weights, strict=True)
        matrices = [Matrix(self.layers[each.name], w, each.weight_format) for each, w in pairs]
        for place, prepared in self.solver.prepare(matrices, seen):
            self._write(layers[place], weights[place], prepared, seen.examples if seen else None)
            if closes:
                layers[place].close()
            del prepared

    def _write(
        self, layer: OpenLayer, matrix: LazyTensor, prepared: Prepared, examples: Floats | None
    ) -> None:
        assert self.solver is not None
        weight_format, start = layer.weight_format, 0

        def quantize(weight: Floats, first: int, share: slice) -> Quantized:
            rows = slice(first + share.start, first + share.stop)
            return prepared.quantize(prepared.target(weight[share], rows), rows)

        for chunk in float_chunks(matrix):
            weight = chunk.reshape(-1, chunk.shape[-1])
            rows = slice(start, start + len(weight))
            shares = self.solver.shares(self.layers[layer.name], rows)
            table = self._shared_out(partial(quantize, weight, start), shares, weight_format)
            parts = weight_format.parts_of(table, self.plan.dtype)
            layer.add(QuantizedRows(weight, parts))
            if examples is not None and len(examples):
                # What gptq adds to a weight to correct earlier layers is no error of this one.
                step = max(1, len(weight) // _ERROR_ROWS)
                target = prepared.target(weight[::step], slice(start, rows.stop, step))
                dense = weight_format.dense([part[::step] for part in parts])
                outputs = (product(examples, each.T) for each in (dense - target, target))
                layer.output_squares += [
                    step * np.square(y, dtype=np.float64).sum() for y in outputs
                ]
            start = rows.stop
        layer.methods[prepared.method] += 1

    def _shared_out(
        self,
        solver: Callable[[slice], Quantized],
        shares: Sequence[slice],
        weight_format: WeightFormat,
    ) -> Words:
        """Return the rows as `weight_format.table` has them. Each rank solves some."""

        def solved(share: slice) -> Words:
            found = solver(share)
            height, width = found.codes.shape
            table = np.empty((height, weight_format.table_width(width)), np.uint32)

            def pack(rows: slice) -> None:
                some = Quantized(found.codes[rows], found.scales[rows], found.biases[rows])
                table[rows] = weight_format.table(some)

            on_every_core(pack, height, width)
            return table

        if self.ranks is None:
            return np.concatenate([solved(share) for share in shares])
        parts = []
        for first in range(0, len(shares), self.ranks.size):
            turn = shares[first : first + self.ranks.size]
            mine = solved(turn[self.ranks.rank]).tobytes() if self.ranks.rank < len(turn) else b""
            for share, data in zip(turn, self.ranks.all_gather(mine), strict=False):
                parts.append(np.frombuffer(data, np.uint32).reshape(share.stop - share.start, -1))
        return np.concatenate(parts)


def _each_matrix(stack: LazyTensor) -> Iterator[LazyTensor]:
    for span in spans(stack):
        some = stack.read(span)
        yield from (stack.holding(some[index]) for index in range(len(some)))
