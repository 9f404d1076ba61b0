"""Arrays that a run saves as it goes, so that the next need not compute them again."""

import zipfile
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any
from urllib.parse import quote

import numpy as np
from numpy.typing import NDArray

NamedArrays = Mapping[str, NDArray[Any]]


class ArrayJournal:
    """A folder with a file for each entry. One that a stop or a power cut damaged is dropped."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        folder.mkdir(exist_ok=True)
        for file in folder.iterdir():
            if not _is_intact(file):
                file.unlink()

    def __contains__(self, key: str) -> bool:
        return self._file(key).exists()

    def save(self, key: str, arrays: Iterable[tuple[str, NDArray[Any]]]) -> None:
        """Write an entry, with only one of its arrays in memory at a time."""
        draft = self._folder / "unfinished.npz"
        with zipfile.ZipFile(draft, "w") as archive:
            for name, values in arrays:
                with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                    np.save(member, values, allow_pickle=False)
        draft.replace(self._file(key))

    @contextmanager
    def open(self, key: str) -> Iterator[NamedArrays]:
        """Yield an entry, whose arrays are read when they are asked for."""
        with np.load(self._file(key)) as arrays:
            yield arrays

    def load(self, key: str) -> NamedArrays:
        with self.open(key) as arrays:
            return dict(arrays)

    def _file(self, key: str) -> Path:
        return self._folder / f"{quote(key, safe='')}.npz"


def _is_intact(file: Path) -> bool:
    with suppress(zipfile.BadZipFile), zipfile.ZipFile(file) as archive:
        return archive.testzip() is None
    return False
