"""A GGUF file's settings and the places of its tensors, from one file or a split set.

The header is read here because the `gguf` package's reader has no limits, and makes arrays for
each string of a vocabulary.
"""

import math
import re
import struct
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import mlx.core as mx
import numpy as np

from mlxq import limits
from mlxq.converters.containers import byte_ranges
from mlxq.errors import MlxqError
from mlxq.tensors.checkpoint import LazyTensor

SUFFIX = ".gguf"
_MAGIC = b"GGUF"
_SPLIT = re.compile(r"(.*)-(\d{5})-of-(\d{5})(\.gguf)", re.IGNORECASE)
_STRING, _ARRAY = 8, 9
_NUMBERS = {
    0: "B",
    1: "b",
    2: "H",
    3: "h",
    4: "I",
    5: "i",
    6: "f",
    7: "?",
    10: "Q",
    11: "q",
    12: "d",
}
_ALIGNMENT = 32


@dataclass(frozen=True)
class StoredTensor:
    shape: tuple[int, ...]  # row-major, which is the reverse of the file's order
    kind: str  # ggml's name for its type, such as "Q4_K"
    data: LazyTensor  # bytes, with one row of them for each of its rows


@dataclass(frozen=True)
class Gguf:
    metadata: dict[str, Any]
    tensors: dict[str, StoredTensor]
    files: tuple[Path, ...]


def is_gguf(file: Path) -> bool:
    return file.name.lower().endswith(SUFFIX) or byte_ranges.read_start(file, 4) == _MAGIC


def models_among(names: list[str]) -> dict[str, list[str]]:
    """Return the files of each model, by its name. Projectors and importance matrices are none."""
    models: dict[str, list[str]] = {}
    for name in sorted(names):
        last = name.rpartition("/")[2].lower()
        if last.endswith(SUFFIX) and not re.search(
            r"^\.|mmproj|(^|\.)imatrix[\w-]*\.gguf|^mtp-", last
        ):
            split = _SPLIT.fullmatch(name)
            models.setdefault(split[1] if split else name[: -len(SUFFIX)], []).append(name)
    # Some repos hold a model both whole and split.
    return {
        model: [name for name in files if not _SPLIT.fullmatch(name)][:1] or files
        for model, files in models.items()
    }


def read_gguf(file: Path) -> Gguf:
    files = [file]
    if (split := _SPLIT.fullmatch(file.name)) and int(split[3]):
        stem, _, count, suffix = split.groups()
        files = [file.with_name(f"{stem}-{n + 1:05}-of-{count}{suffix}") for n in range(int(count))]
    metadata, tensors = _read_one(files[0])
    if (count := metadata.get("split.count", 0) or 1) != len(files):
        raise MlxqError(
            f"{file} is one of {str(count)[:20]} files. They must keep their names, which end "
            "like -00001-of-00003.gguf."
        )
    for number, other in enumerate(files[1:], 1):
        stated, more = _read_one(other)
        if stated.get("split.no") != number or not more.keys().isdisjoint(tensors):
            raise MlxqError(f"{other} is not the next part of {files[0].name}. Download it again.")
        tensors |= more
    if metadata.get("split.tensors.count", len(tensors)) != len(tensors):
        raise MlxqError(f"The parts of {files[0]} are of different models. Download them again.")
    return Gguf(metadata, tensors, tuple(files))


def _read_one(file: Path) -> tuple[dict[str, Any], dict[str, StoredTensor]]:
    byte_ranges.refuse_placeholder(file)
    header = _Header(file)
    if header.take(4) != _MAGIC:
        raise MlxqError(f"{file} is not a GGUF file.")
    if (version := header.number("I")) not in (2, 3):
        raise MlxqError(f"{file} has GGUF version {version}; mlxq reads 2 and 3, little-endian.")
    tensor_count, key_count = header.count(limits.TENSOR_COUNT), header.count(limits.GGUF_KEYS)
    metadata = {header.text(): header.value(header.number("I")) for _ in range(key_count)}
    places = {header.text(): header.place() for _ in range(tensor_count)}
    alignment = metadata.get("general.alignment", _ALIGNMENT)
    if (len(metadata), len(places)) != (key_count, tensor_count):
        raise MlxqError(f"{file} is damaged: it has a name twice.")
    if type(alignment) is not int or alignment < 1:
        raise MlxqError(f"{file} is damaged: it has no valid alignment.")
    start, end, tensors = -(-header.at // alignment) * alignment, 0, {}
    for name, (shape, kind, offset) in sorted(places.items(), key=lambda item: item[1][2]):
        if offset < end:
            raise MlxqError(f"{file} is damaged: {name} overlaps another tensor.")
        tensors[name] = _tensor(file, name, shape, kind, start + offset)
        end = offset + tensors[name].data.size
    return metadata, tensors


def _tensor(file: Path, name: str, shape: list[int], code: int, offset: int) -> StoredTensor:
    from gguf import GGML_QUANT_SIZES

    known = {int(kind): kind for kind in GGML_QUANT_SIZES}
    if code not in known:
        raise MlxqError(f"{file}: {name} has type {code}, which the gguf package does not know.")
    block, block_bytes = GGML_QUANT_SIZES[known[code]]
    *rows, columns = byte_ranges.checked_shape(shape, file, name) or (0,)
    if columns % block or not math.prod(rows) * columns:
        raise MlxqError(f"{file} is damaged: {name} has no valid shape.")
    stored = (*rows, columns // block * block_bytes)
    data = byte_ranges.tensor_at(file, offset, stored, mx.uint8, name)
    return StoredTensor((*rows, columns), known[code].name, data)


class _Header:
    def __init__(self, file: Path) -> None:
        self._file, self._data, self.at = file, b"", 0
        self._values_left = limits.GGUF_VALUES

    def take(self, size: int) -> bytes:
        start, self.at = self.at, self.at + size
        if self.at > len(self._data):
            if self.at > limits.HEADER_BYTES:
                raise self._past(f"{limits.HEADER_BYTES:,} bytes of header")
            byte_ranges.require_bytes(self._file, self.at)
            self._data = byte_ranges.read_start(self._file, 2 * self.at + 2**20)
        return self._data[start : self.at]

    def number(self, form: str) -> Any:
        return struct.unpack(f"<{form}", self.take(struct.calcsize(f"<{form}")))[0]

    def count(self, most: int) -> int:
        if (count := int(self.number("Q"))) > most:
            raise self._past(f"{most:,} items")
        return count

    def text(self) -> str:
        try:
            return self.take(int.from_bytes(self.take(8), "little")).decode()
        except UnicodeDecodeError:
            raise MlxqError(
                f"{self._file} is damaged: its header has text that is not UTF-8."
            ) from None

    def value(self, kind: int) -> Any:
        if kind != _ARRAY:
            return self._values(kind, 1)[0]
        inner = self.number("I")
        return self._values(inner, self.count(limits.GGUF_VALUES))

    def _values(self, kind: int, count: int) -> list[Any]:
        self._values_left -= count
        if self._values_left < 0:
            raise self._past(f"{limits.GGUF_VALUES:,} values")
        if kind == _STRING:
            return [self.text() for _ in range(count)]
        if kind not in _NUMBERS:
            raise MlxqError(f"{self._file} has a nested list, or a value of no known type.")
        dtype = np.dtype(f"<{_NUMBERS[kind]}")
        numbers = np.frombuffer(self.take(count * dtype.itemsize), dtype)
        if count == 1 and dtype == np.float32:  # 1e-05, as it was typed, not 9.99999974e-06
            return [float(str(numbers[0]))]
        return list(numbers.tolist())

    def place(self) -> tuple[list[int], int, int]:
        """Read a tensor's shape, type and offset."""
        if (rank := self.number("I")) > limits.TENSOR_RANK:
            raise self._past(f"{limits.TENSOR_RANK} axes")
        return [self.number("Q") for _ in range(rank)][::-1], self.number("I"), self.number("Q")

    def _past(self, limit: str) -> MlxqError:
        return MlxqError(f"{self._file} is damaged, or over the limit of {limit}.")
