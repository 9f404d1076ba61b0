"""The one error type that mlxq raises."""

from collections.abc import Iterator
from contextlib import contextmanager


class MlxqError(Exception):
    """A fault that the user can act on. The message names the file and the cause."""


class DamagedModel(MlxqError):
    """The source's own values are unusable, so no second try with it can succeed."""


class NoHeaders(MlxqError):
    """A Hub repo's weights cannot be read in parts."""


class DamagedPart(MlxqError):
    """Bytes that were fetched ahead of their file, and are in use, are not that file's."""

    def __init__(self, file: str) -> None:
        super().__init__(f"A part of {file} arrived damaged. Run this again.")


# What MLX and a model's class raise when a config is inconsistent, or the GPU runs out.
MODEL_FAULTS = (ValueError, TypeError, AttributeError, IndexError, RuntimeError)


@contextmanager
def system_faults() -> Iterator[None]:
    """Raise MlxqError for a fault of the disk, the memory or the GPU."""
    try:
        yield
    except OSError as error:
        named = error.filename is not None
        raise MlxqError(f"{error.filename}: {error.strerror}." if named else str(error)) from error
    except MemoryError as error:
        raise MlxqError("The machine ran out of memory.") from error
    except RuntimeError as error:
        if not str(error).startswith("["):  # MLX names the failing part: [metal::malloc] ...
            raise
        raise MlxqError(f"MLX failed, perhaps for lack of memory: {error}") from error


def cause_of(error: Exception) -> str:
    """Return another library's error in one short line."""
    return f"{type(error).__name__}: {' '.join(str(error).split())[:300]}".rstrip(".: ")
