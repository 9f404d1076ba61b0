"""Tensors read straight from a range of a file's bytes, whole or some rows at a time."""

import math
import os
import stat
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import ml_dtypes
import mlx.core as mx
import numpy as np
from numpy.typing import DTypeLike, NDArray

from mlxq import limits
from mlxq.arrays import view
from mlxq.converters.containers.integrity import CheckedFile, checked_file
from mlxq.converters.containers.zeros import Stored
from mlxq.errors import MlxqError
from mlxq.files.textfiles import refuse_failed_download
from mlxq.formatting.sizes import format_size
from mlxq.hub.outline import StandIn, stand_in_for
from mlxq.tensors.checkpoint import ALL, LazyTensor
from mlxq.tensors.extents import Extent

_READ_BYTES = 2**30  # macOS refuses a single read of 2 GB
_SETTINGS_BYTES = 2**18  # a tensor up to this size may say how others are stored
_UNSIGNED = {1: mx.uint8, 2: mx.uint16, 4: mx.uint32, 8: mx.uint64}


@dataclass(frozen=True)
class ForeignType:
    """An element type that MLX lacks, and how its bit patterns become one that it has."""

    name: str
    size: int
    dtype: mx.Dtype
    decode: Callable[[NDArray[Any]], mx.array]


def _narrowed(patterns: NDArray[Any]) -> mx.array:
    with np.errstate(all="ignore"):  # an overflow is refused later, as any infinity is
        return mx.array(patterns.view("<f8").astype(np.float32))


def _float8(name: str) -> ForeignType:
    """Return the 8-bit float type of this name.

    Every value of an 8-bit float fits bfloat16 exactly.
    """
    values = np.arange(256, dtype=np.uint8).view(getattr(ml_dtypes, name))
    with np.errstate(invalid="ignore"):
        table = values.astype(np.float32).astype(ml_dtypes.bfloat16).view(np.uint16)
    return ForeignType(
        name, 1, mx.bfloat16, lambda codes: mx.array(np.asarray(table[codes])).view(mx.bfloat16)
    )


FLOAT64 = ForeignType("float64", 8, mx.float32, _narrowed)
FLOAT8 = {
    f"float8_{kind}": _float8(f"float8_{kind}")
    for kind in ("e4m3fn", "e4m3fnuz", "e5m2", "e5m2fnuz", "e8m0fnu")
}

ElementType = mx.Dtype | ForeignType


@dataclass(frozen=True)
class _Range:
    """Calling it reads the tensor. `steps` is None for a row-major one."""

    file: Path
    offset: int
    shape: tuple[int, ...]
    dtype: ElementType
    steps: tuple[int, ...] | None
    stored: Stored  # the whole tensor, of which this may be some rows
    checks: CheckedFile | None
    stand_in: StandIn | None  # kept, as any other way to read such a file would give zeros

    def tensor(self) -> LazyTensor:
        kind = self.dtype
        dtype, name = (kind.dtype, kind.name) if isinstance(kind, ForeignType) else (kind, None)
        extents = (Extent(self.file, self.offset, self.offset + self.stored.nbytes),)
        if self.steps is not None:
            return LazyTensor.whole(self.shape, dtype, self, self.file, name, extents)
        return LazyTensor(self.shape, dtype, self._rows, self.file, name, extents)

    def _rows(self, rows: slice) -> mx.array:
        if rows == ALL:
            return self()
        offset = self.offset + rows.start * math.prod(self.shape[1:]) * self.dtype.size
        return replace(self, offset=offset, shape=(rows.stop - rows.start, *self.shape[1:]))()

    @property
    def _count(self) -> int:
        return math.prod(self.shape) if self.steps is None else span(self.shape, self.steps)

    def __call__(self) -> mx.array:
        if isinstance(self.dtype, ForeignType):
            return self.dtype.decode(self._patterns())
        if 0 in self.shape:
            return mx.zeros(self.shape, self.dtype)
        if self.steps is not None:
            return mx.array(self._patterns()).view(self.dtype)
        array = mx.empty(self.shape, _UNSIGNED[self.dtype.size])
        self._fill(view(array))
        return array.view(self.dtype)

    def _patterns(self) -> NDArray[Any]:
        size, steps = self.dtype.size, self.steps
        self._fill(flat := np.empty(self._count, f"<u{size}"))
        if steps is None:
            return flat.reshape(self.shape)
        return np.lib.stride_tricks.as_strided(flat, self.shape, [s * size for s in steps]).copy()

    def _fill(self, numbers: NDArray[Any]) -> None:
        if self.stand_in and not self.stand_in.has_values and self.stored.nbytes > _SETTINGS_BYTES:
            numbers[...] = 0  # a plan fetches no weights
            self.stand_in.passed_over[self.offset] = numbers.nbytes
            return
        if self.checks:
            self.checks.check_unchanged()
        _read_into(numbers, self.file, self.offset, self.stand_in)
        if self.checks:
            self.checks.check_read(self.stored, self.offset, numbers.reshape(-1).view(np.uint8))


def tensor_at(
    file: Path,
    offset: int,
    shape: Sequence[int],
    dtype: ElementType,
    name: str = "a tensor",
    strides: Sequence[int] | None = None,
    storage: int | None = None,
) -> LazyTensor:
    """The little-endian tensor that starts at byte `offset`; refused if the file is too short.

    It is row-major unless `strides` gives the step of each axis in elements. `storage` is
    where the range starts that it shares with other tensors.
    """
    shape = checked_shape(shape, file, name)
    steps = None if strides is None or _is_row_major(shape, strides) else tuple(strides)
    count = math.prod(shape) if steps is None else span(shape, steps)
    if type(offset) is not int or offset < 0:
        raise MlxqError(f"{file} is damaged: {name} has no valid offset.")
    require_bytes(file, offset + count * dtype.size)
    stored = Stored(name, shape, offset, count * dtype.size, offset if storage is None else storage)
    if (checks := checked_file(file)) and count:
        checks.tensors.append(stored)
    return _Range(file, offset, shape, dtype, steps, stored, checks, stand_in_for(file)).tensor()


def read_numbers(file: Path, offset: int, count: int, dtype: DTypeLike) -> NDArray[Any]:
    """`count` numbers from byte `offset`, read now."""
    require_bytes(file, offset + count * np.dtype(dtype).itemsize)
    numbers = np.empty(count, dtype)
    _read_into(numbers, file, offset, stand_in_for(file))
    return numbers


def read_start(file: Path, count: int) -> bytes:
    """The first `count` bytes, or all of a shorter file."""
    return read_numbers(file, 0, min(count, file_size(file)), np.uint8).tobytes()


def file_size(file: Path) -> int:
    checked_file(file)  # every reader asks this first, so a change after its header shows too
    try:
        status = file.stat()
    except FileNotFoundError:
        raise MlxqError(f"{file} is missing.") from None
    except OSError as error:
        raise MlxqError(f"{file} cannot be read: {error.strerror}.") from error
    if not stat.S_ISREG(status.st_mode):
        raise MlxqError(f"{file} is not an ordinary file.")
    return status.st_size


def require_bytes(file: Path, needed: int) -> None:
    if (size := file_size(file)) < needed:
        have, want = format_size(size), format_size(min(needed, 2**100))
        amount = f"{have} of {want}" if have != want else f"{size:,} of {needed:,} bytes"
        raise MlxqError(f"{file} is cut short: {amount}. Download or copy it again.")


def refuse_placeholder(file: Path) -> None:
    """Refuse what a failed download or clone leaves in place of a weight file."""
    refuse_failed_download(read_start(file, 256).decode("latin-1"), file)


def checked_shape(shape: object, file: Path, name: str) -> tuple[int, ...]:
    if (
        not isinstance(shape, list | tuple)
        or len(shape) > limits.TENSOR_RANK
        or not all(type(n) is int and 0 <= n <= limits.AXIS_LENGTH for n in shape)
        or math.prod(n or 1 for n in shape) >= 2**56
    ):
        raise MlxqError(f"{file} is damaged: {name} has no valid shape.")
    return tuple(shape)


def span(shape: Sequence[int], strides: Sequence[int]) -> int:
    """How many stored elements a strided tensor reaches over."""
    if 0 in shape:
        return 0
    return 1 + sum((n - 1) * step for n, step in zip(shape, strides, strict=True))


def _is_row_major(shape: tuple[int, ...], strides: Sequence[int]) -> bool:
    return 0 in shape or all(
        n == 1 or step == math.prod(shape[axis + 1 :])
        for axis, (n, step) in enumerate(zip(shape, strides, strict=True))
    )


def _read_into(numbers: NDArray[Any], file: Path, offset: int, stand_in: StandIn | None) -> None:
    left = numbers.reshape(-1).view(np.uint8).data
    if stand_in:
        left[:] = stand_in.read(offset, len(left))
        return
    try:
        with file.open("rb", buffering=0) as stream:
            stream.seek(offset, os.SEEK_SET)
            while len(left):
                if not (done := stream.readinto(left[:_READ_BYTES])):
                    raise MlxqError(f"{file} became shorter while it was being read.")
                left = left[done:]
    except OSError as error:
        raise MlxqError(f"{file} cannot be read: {error.strerror}.") from error
