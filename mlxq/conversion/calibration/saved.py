"""Each layer's statistics on disk, from the first sweep for the later ones."""

from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from mlxq.conversion.calibration.stages import Group
from mlxq.conversion.calibration.statistics import MatrixStatistics, Statistics
from mlxq.files.array_journal import ArrayJournal, NamedArrays
from mlxq.quantize.ldlq import LowRankHessian

_HESSIAN = ("diagonal", "directions", "strengths")


@dataclass(frozen=True)
class LayerStatistics:
    """A saved layer. Its matrices are read when they are asked for."""

    arrays: NamedArrays

    def __len__(self) -> int:
        return len(self.arrays["reached"])

    def __getitem__(self, matrix: int) -> MatrixStatistics:
        arrays = self.arrays
        hessian = [arrays[key] for part in _HESSIAN if (key := f"{part} {matrix}") in arrays]
        return MatrixStatistics(
            arrays[f"importance {matrix}"],
            arrays[f"examples {matrix}"],
            bool(arrays["reached"][matrix]),
            LowRankHessian(*hessian) if hessian else None,
        )


class SavedStatistics:
    """Of the layers `wanted`, each of which is in at most one of `groups`."""

    def __init__(
        self, journal: ArrayJournal, groups: Sequence[Group], wanted: Collection[str]
    ) -> None:
        self.groups, self._journal, self._wanted = groups, journal, wanted
        self._firsts = {name: group[0] for group in groups for name in group}

    def first_of(self, name: str) -> str:
        """Return the layer under whose name this one's statistics are."""
        return self._firsts.get(name, name)

    def is_due(self, name: str) -> bool:
        return (
            name in self._wanted and name in self._firsts and self._key(name) not in self._journal
        )

    def take(self, names: Sequence[str], statistics: Statistics | None) -> None:
        """Save what the layers of one group were given. A table is given nothing."""
        self._journal.save(self._key(names[0]), _named_arrays(statistics))

    @contextmanager
    def open(self, name: str) -> Iterator[LayerStatistics | None]:
        if self._key(name) not in self._journal:
            yield None
            return
        with self._journal.open(self._key(name)) as arrays:
            yield LayerStatistics(arrays) or None

    def matrix(self, name: str, index: int) -> MatrixStatistics | None:
        with self.open(name) as statistics:
            return statistics[index] if statistics else None

    def _key(self, name: str) -> str:
        return f"statistics {self.first_of(name)}"


def _named_arrays(statistics: Statistics | None) -> Iterator[tuple[str, NDArray[Any]]]:
    reached = []
    for matrix, found in enumerate(
        map(statistics.__getitem__, range(len(statistics))) if statistics else ()
    ):
        parts = {"importance": found.importance, "examples": found.examples}
        parts |= zip(_HESSIAN, found.hessian.arrays if found.hessian else (), strict=False)
        yield from ((f"{part} {matrix}", values) for part, values in parts.items())
        reached.append(found.was_reached)
    yield "reached", np.array(reached)
