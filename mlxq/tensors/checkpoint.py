"""What every source format is read into. Nothing after it knows the format."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import mlx.core as mx

from mlxq.errors import MlxqError
from mlxq.quantize.formats import WeightFormat
from mlxq.tensors.extents import Extent

ALL = slice(None)


@dataclass(frozen=True)
class Packing:
    """The MLX format that suits a weight which was already quantized."""

    format: WeightFormat
    table: "LazyTensor | None"  # its own codes, as `format.table` has them; None if they do not fit


@dataclass(frozen=True)
class LazyTensor:
    """A tensor still on disk. Each read is made afresh, so dropping the result frees it."""

    shape: tuple[int, ...]
    dtype: mx.Dtype
    read: Callable[[slice], mx.array]  # ALL, or a start and a stop within the first axis
    file: Path  # named in messages about this tensor
    stored_as: str | None = None  # the type on disk where MLX lacks it, such as "float8_e4m3fn"
    extents: tuple[Extent, ...] = ()  # the bytes that it is made from
    divisible: bool = True  # whether a part can be read without the rest
    # Not an argument, so that `replace` drops it: a changed weight is off its grid.
    packing: Packing | None = field(default=None, init=False)

    @classmethod
    def whole(
        cls,
        shape: tuple[int, ...],
        dtype: mx.Dtype,
        load: Callable[[], mx.array],
        file: Path,
        stored_as: str | None = None,
        extents: tuple[Extent, ...] = (),
    ) -> "LazyTensor":
        """Return a tensor that can only be computed all at once."""

        def read(rows: slice) -> mx.array:
            if rows == ALL:
                return load()
            # A copy, made now: a view or a lazy copy would keep the whole alive.
            mx.eval(part := mx.contiguous(load()[rows]))
            return part

        return cls(shape, dtype, read, file, stored_as, extents, divisible=False)

    def holding(self, array: mx.array) -> "LazyTensor":
        """Return `array`, which was read from this tensor, as a tensor of its own."""
        return LazyTensor(array.shape, array.dtype, array.__getitem__, self.file)

    def packed_as(self, packing: Packing | None) -> "LazyTensor":
        object.__setattr__(packed := replace(self), "packing", packing)
        return packed

    def load(self) -> mx.array:
        return self.read(ALL)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        return self.size * self.dtype.size

    def then(
        self,
        change: Callable[[mx.array], mx.array],
        shape: tuple[int, ...] | None = None,
        dtype: mx.Dtype | None = None,
    ) -> "LazyTensor":
        """Apply `change` to the whole at each read. Give the shape or type if it changes."""
        return LazyTensor.whole(
            self.shape if shape is None else shape,
            self.dtype if dtype is None else dtype,
            lambda: change(self.load()),
            self.file,
            extents=self.extents,
        )

    def rowwise(
        self,
        change: Callable[[mx.array], mx.array],
        shape: tuple[int, ...] | None = None,
        dtype: mx.Dtype | None = None,
    ) -> "LazyTensor":
        """As `then`, for a change that treats each item of the first axis alone."""
        changed = self.then(change, shape, dtype)
        return replace(changed, read=lambda rows: change(self.read(rows)), divisible=self.divisible)


@dataclass(frozen=True)
class Origin:
    """Where a checkpoint came from, for the report and the model card."""

    name: str  # the Hub id, or the last part of the path
    weight_files: tuple[Path, ...]
    hub_id: str | None = None
    revision: str | None = None  # the commit that was downloaded
    card_data: Mapping[str, Any] = field(default_factory=dict)  # its README's front matter


@dataclass(frozen=True)
class Checkpoint:
    family: str  # the source format, in words
    config: Mapping[str, Any]  # a config.json with which stock mlx-lm computes what the source did
    tensors: Mapping[str, LazyTensor]  # under names that the model class's `sanitize` takes
    files: Mapping[str, bytes]  # tokenizer, chat template, generation config, licence, model file
    origin: Origin
    # Layers of an MLX source that were packed on disk: their format, by layer name.
    quantized: Mapping[str, WeightFormat] = field(default_factory=dict)
    draft_tensors: Mapping[str, LazyTensor] = field(default_factory=dict)  # multi-token prediction
    # Raises DamagedModel unless all that was read is whole and of one checkpoint. Reads check
    # themselves; call this before publishing what was made of them.
    verify: Callable[[], None] = lambda: None


@dataclass(frozen=True)
class SourceOptions:
    """What the user supplies beside the source itself."""

    revision: str | None = None
    config: Path | None = None
    tokenizer: str | None = None  # a file, a folder or a Hub id
    settings: Mapping[str, Any] = field(default_factory=dict)  # --set KEY=VALUE
    adapter: Path | None = None
    base: str | None = None
    trust_remote_code: bool = False
    text_only: bool = False  # leave out a multimodal model's towers
    no_adapter: bool = False  # leave out an adapter that lies beside the weights
    allow_zeros: bool = False  # accept zeros that look like a stopped download

    def __post_init__(self) -> None:
        if self.adapter and self.no_adapter:
            raise MlxqError("--adapter cannot go with --no-adapter.")
