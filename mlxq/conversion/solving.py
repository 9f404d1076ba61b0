"""One layer's weight to its packed form, by the chosen method."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

import mlx.core as mx
import numpy as np

from mlxq.conversion.evidence import Inputs
from mlxq.conversion.layer_writer import Packed
from mlxq.quantize.gptq import Moments, fit_layer
from mlxq.quantize.packing import Floats, Precision, Quantized, Words, pack
from mlxq.quantize.search import search
from mlxq.quantize.storage import Storage
from mlxq.ranks import Ranks
from mlxq.report.record import UNWEIGHTED

# Rows are solved in pieces that depend on the layer alone, so any number of ranks gives the same.
_PIECE_WEIGHTS = 2**22
_FEWEST_PIECES = 2
_AIM_ROWS = 128

RowSolver = Callable[[slice], Quantized]


@dataclass(frozen=True)
class Solved:
    packed: Packed
    method: str
    aims: list[tuple[slice, Floats]]  # for each matrix, some rows as they were before rounding


def round_plainly(weight: mx.array, precision: Precision, dtype: mx.Dtype) -> Packed:
    return tuple(mx.quantize(weight.astype(dtype), precision.group_size, precision.bits))


@dataclass(frozen=True)
class Solver:
    storage: Storage
    ranks: Ranks | None = None

    def solve(
        self,
        weight: Floats,
        precision: Precision,
        inputs: Inputs | None,
        moments: Callable[[Inputs], tuple[Moments, Moments]] | None = None,
    ) -> Solved:
        """By gptq given `moments`, else by imatrix given `inputs`, else unweighted."""
        methods, parts, aims = set(), [], []
        for matrix, seen, importance in _matrices(weight, inputs):
            fit = None
            if moments and seen and importance is not None:
                fit = fit_layer(matrix, *moments(seen), importance, precision, self.storage)
            methods.add("gptq" if fit else UNWEIGHTED if importance is None else "imatrix")
            rows = slice(0, None, max(1, len(matrix) // _AIM_ROWS) if fit else 1)
            aims.append((rows, fit.aim(rows) if fit else matrix))
            solver = fit.solve if fit else self._searcher(matrix, importance, precision)
            parts += self._in_pieces(solver, matrix.shape, precision)
        lead, dtype = weight.shape[:-1], getattr(mx, self.storage)
        table = np.concatenate(parts).reshape(*lead, -1)
        groups = weight.shape[-1] // precision.group_size
        grid = (table[..., :groups], table[..., groups : 2 * groups])
        packed = (
            mx.array(table[..., 2 * groups :]),
            *(mx.array(part.view(np.float32)).astype(dtype) for part in grid),
        )
        method = "gptq" if "gptq" in methods else methods.pop()
        return Solved(packed, method, aims)

    def _searcher(
        self, matrix: Floats, importance: Floats | None, precision: Precision
    ) -> RowSolver:
        return lambda rows: search(matrix[rows], importance, precision, self.storage)

    def _in_pieces(
        self, solver: RowSolver, shape: tuple[int, ...], precision: Precision
    ) -> list[Words]:
        """For each piece, a row of scales, biases and packed codes for each of its rows."""

        def solved(piece: slice) -> Words:
            found = solver(piece)
            grid = (found.scales.view(np.uint32), found.biases.view(np.uint32))
            return np.hstack([*grid, pack(found.codes, precision.bits)])

        rows, columns = shape
        step = -(-rows // max(_FEWEST_PIECES, rows * columns // _PIECE_WEIGHTS))
        pieces = [slice(start, min(start + step, rows)) for start in range(0, rows, step)]
        if self.ranks is None:
            return [solved(piece) for piece in pieces]
        parts = []
        for first in range(0, len(pieces), self.ranks.size):
            turn = pieces[first : first + self.ranks.size]
            mine = solved(turn[self.ranks.rank]).tobytes() if self.ranks.rank < len(turn) else b""
            for piece, data in zip(turn, self.ranks.all_gather(mine), strict=False):
                parts.append(np.frombuffer(data, np.uint32).reshape(piece.stop - piece.start, -1))
        return parts


def _matrices(
    weight: Floats, inputs: Inputs | None
) -> Iterator[tuple[Floats, Inputs | None, Floats | None]]:
    """Each matrix of the layer, with its own inputs and importance."""
    if inputs is None or inputs.experts is None:
        matrix = weight.reshape(-1, weight.shape[-1])
        yield matrix, inputs, inputs.importance() if inputs else None
        return
    pooled = inputs.importance()
    for expert, matrix in enumerate(weight):
        seen = inputs.of_expert(expert)
        yield matrix, seen, seen.importance(pooled)
