"""Arrays that wait on disk, so that memory does not follow the length of a text."""

import tempfile
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from mlxq.errors import MlxqError
from mlxq.files.textfiles import write_files


@dataclass(frozen=True)
class Stored:
    """Where an array lies in a scratch file."""

    offset: int
    shape: tuple[int, ...]
    dtype: np.dtype[Any]


class Scratch:
    """A file in TMPDIR with no name, so that even a killed process leaves nothing."""

    def __init__(self) -> None:
        with _writing():
            self._file = tempfile.TemporaryFile(prefix="mlxq-")  # noqa: SIM115

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self._file.raw.close()  # whatever could not be flushed is no longer wanted

    def put(self, values: NDArray[Any]) -> Stored:
        with _writing():
            offset = self._file.seek(0, 2)
            self._file.write(np.ascontiguousarray(values).data)
            self._file.flush()
        return Stored(offset, values.shape, values.dtype)

    def get(self, stored: Stored) -> NDArray[Any]:
        values = np.empty(stored.shape, stored.dtype)
        self._file.seek(stored.offset)
        self._file.readinto(values.reshape(-1).view(np.uint8).data)
        return values


@contextmanager
def scratch_folder(files: Mapping[str, bytes]) -> Iterator[Path]:
    """Yield a temporary folder that holds `files`, for a library that reads only from disk."""
    with ExitStack() as stack:
        with _writing():
            folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="mlxq-")))
            write_files(folder, files)
        yield folder


@contextmanager
def _writing() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise MlxqError(
            f"A temporary file cannot be written in {tempfile.tempdir or 'any usual folder'}: "
            f"{error.strerror}. Set TMPDIR to another folder."
        ) from error
