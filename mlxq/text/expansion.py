"""The limit on what a compressed file of text expands to."""

import gzip
import io
from pathlib import Path
from typing import Any

from mlxq import limits
from mlxq.errors import MlxqError
from mlxq.formatting.sizes import format_size


class Expansion:
    """Counts the bytes that come out of a file, and refuses it once they are too many."""

    def __init__(self, path: Path) -> None:
        self.limit = max(limits.EXPANDED_BYTES, limits.EXPANSION_RATIO * path.stat().st_size)
        self._path, self._count = path, 0

    def add(self, count: int) -> None:
        self._count += count
        if self._count > self.limit:
            raise MlxqError(
                f"{self._path} expands past its limit of {format_size(self.limit)}. "
                "Give its text uncompressed, as plain text or JSONL."
            )


class LimitedGzip(io.RawIOBase):
    def __init__(self, file: io.BufferedReader, path: Path) -> None:
        self._file, self._expansion = gzip.GzipFile(fileobj=file), Expansion(path)

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        self._expansion.add(count := self._file.readinto(buffer))
        return count
