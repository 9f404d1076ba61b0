"""Checks weight files as they are read: that they stay the same, and match their checksums.

Each tensor that is opened inside `checking` is checked, so a new format needs no code for it.
"""

import hashlib
import re
import threading
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import NoReturn

import numpy as np

from mlxq.converters.containers.zeros import Bytes, Stored, zero_matrix, zero_tail
from mlxq.errors import DamagedModel, MlxqError
from mlxq.hub.outline import stand_in_for

_PIECE_BYTES = 2**24
_SHA256 = re.compile(r"\b[0-9a-f]{64}\b")
_current: ContextVar["Integrity"] = ContextVar("integrity")


@dataclass
class Crc:
    """The CRC-32 of a range of a file, summed over the reads that reach it in order."""

    start: int
    end: int
    expected: int
    summed: int = 0  # bytes
    value: int = 0
    name: str | None = None  # of a tensor in the range, once one was read

    def add(self, offset: int, data: Bytes) -> None:
        if 0 <= (known := self.start + self.summed - offset) < len(data):
            self.value = zlib.crc32(data[known:].data, self.value)
            self.summed += len(data) - known

    @property
    def fails(self) -> bool:
        return self.start + self.summed == self.end and self.value != self.expected


class CheckedFile:
    def __init__(self, path: Path) -> None:
        self.path, self._stamp = path, _stamp(path)
        self.tensors: list[Stored] = []
        self.crcs: dict[int, Crc] = {}  # by where they start
        self.has_checksum = False  # which the whole file has matched
        self.refuses_zeros = False
        self._fault: str | None = None  # kept, since a caller may catch the error and go on
        self._lock = threading.Lock()

    def check_read(self, tensor: Stored, offset: int, data: Bytes) -> None:
        """Check `data`, the bytes of `tensor` that were just read from `offset`."""
        self.check_unchanged()
        if crc := self.crcs.get(tensor.storage):
            crc.name = tensor.name
            self._sum(crc, offset, data)
        elif self.refuses_zeros and (what := zero_matrix(tensor, offset, data, self._read)):
            self._refuse_zeros(f"{what} is all zeros")

    def check_unchanged(self) -> None:
        if self._fault is None and (stamp := _stamp(self.path)) != self._stamp:
            if stamp is None:  # as when its disk is unplugged: the work so far is sound
                raise MlxqError(f"{self.path} cannot be read: it is no longer there.")
            self._refuse("changed while it was being read. Try again once nothing writes to it.")
        if self._fault is not None:
            raise DamagedModel(self._fault)

    def check_end(self, token_count: Callable[[], int]) -> None:
        tensors = [tensor for tensor in self.tensors if tensor.storage not in self.crcs]
        if name := zero_tail(tensors, self._read, token_count):
            self._refuse_zeros(f"it ends in zeros, which reach into {name}")

    def finish(self) -> None:
        """Sum what is left of each checksum of which only a part was read, or out of order."""
        self.check_unchanged()
        for crc in self.crcs.values():
            for offset in range(crc.start + crc.summed, crc.end, _PIECE_BYTES) if crc.name else ():
                data = self._read(offset, min(_PIECE_BYTES, crc.end - offset))
                self._sum(crc, offset, data)

    def _sum(self, crc: Crc, offset: int, data: Bytes) -> None:
        with self._lock:
            crc.add(offset, data)
        if crc.fails:
            self._refuse(
                f"is damaged: {crc.name} does not match its checksum (CRC). "
                "Download or copy it again."
            )

    def _read(self, offset: int, count: int) -> Bytes:
        try:
            return np.fromfile(self.path, np.uint8, count, offset=offset)
        finally:
            self.check_unchanged()

    def _refuse_zeros(self, finding: str) -> None:
        if not (self.has_checksum or self._matches_the_hub):
            self._refuse(
                f"is damaged: {finding}, as after a download or copy that stopped early. "
                "Fetch it again, or add --allow-zeros if the model was made so."
            )

    @cached_property
    def _matches_the_hub(self) -> bool:
        """Whether the file has the SHA-256 that the Hub's client noted, in its cache or beside."""
        noted = self.path.parent / ".cache/huggingface/download" / f"{self.path.name}.metadata"
        with suppress(OSError, ValueError):
            text = self.path.readlink().name if self.path.is_symlink() else noted.read_text()
            if stated := _SHA256.findall(text):
                with self.path.open("rb") as file:
                    return hashlib.file_digest(file, "sha256").hexdigest() in stated
        return False

    def _refuse(self, fault: str) -> NoReturn:
        self._fault = f"{self.path} {fault}"
        raise DamagedModel(self._fault)


@dataclass(frozen=True)
class Integrity:
    """The files of one source, with those of its adapter and base."""

    files: dict[Path, CheckedFile] = field(default_factory=dict)

    def refuse_zeros(self, token_count: Callable[[], int]) -> None:
        """Refuse zeros at a file's end now, and a matrix of zeros when it is read."""
        for file in self.files.values():
            if not stand_in_for(file.path):  # whose bytes meet the Hub's checksum as they come
                file.check_end(token_count)
                file.refuses_zeros = True

    def verify(self) -> None:
        """Raise DamagedModel unless all that was read so far is whole, and of one checkpoint."""
        for file in self.files.values():
            if file.tensors:
                file.finish()


@contextmanager
def checking() -> Iterator[Integrity]:
    token = _current.set(integrity := Integrity())
    try:
        yield integrity
    finally:
        _current.reset(token)


def checked_file(path: Path) -> CheckedFile | None:
    """Return the file's checks, which date from the first call for it; None outside `checking`."""
    if (integrity := _current.get(None)) is None:
        return None
    if path not in integrity.files:
        integrity.files[path] = CheckedFile(path)
    return integrity.files[path]


def _stamp(path: Path) -> tuple[int, ...] | None:
    """Return what writing or replacing a file changes, and a new owner, link or tag does not."""
    try:
        status = path.stat()
    except OSError:
        return None
    return status.st_ino, status.st_size, status.st_mtime_ns
