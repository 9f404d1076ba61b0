"""Arrays that wait on disk, so that memory does not follow the length of a text."""

import tempfile
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from mlxq.errors import MlxqError


@dataclass(frozen=True)
class Stored:
    """Where an array lies in a scratch file."""

    offset: int
    shape: tuple[int, ...]
    dtype: np.dtype[Any]


class Scratch:
    """A file in TMPDIR with no name, so that even a killed process leaves nothing."""

    def __init__(self) -> None:
        try:
            self._file = tempfile.TemporaryFile(prefix="mlxq-")  # noqa: SIM115
        except OSError as error:
            raise _failure(error) from error

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self._file.raw.close()  # whatever could not be flushed is no longer wanted

    def put(self, values: NDArray[Any]) -> Stored:
        try:
            offset = self._file.seek(0, 2)
            self._file.write(np.ascontiguousarray(values).data)
            self._file.flush()
        except OSError as error:
            raise _failure(error) from error
        return Stored(offset, values.shape, values.dtype)

    def get(self, stored: Stored) -> NDArray[Any]:
        values = np.empty(stored.shape, stored.dtype)
        self._file.seek(stored.offset)
        self._file.readinto(values.reshape(-1).view(np.uint8).data)
        return values


def _failure(error: OSError) -> MlxqError:
    return MlxqError(
        f"A temporary file cannot be written in {tempfile.gettempdir()}: {error.strerror}. "
        "Set TMPDIR to another folder."
    )
