"""Safetensors shards and their index, written a piece at a time, the tensors in any order.

The safetensors library needs all of a file's tensors in memory at once. Here every shape is
known beforehand, so the headers go first and each tensor is written into its place.
"""

import json
import math
import struct
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import mlx.core as mx
import numpy as np
from numpy.typing import NDArray

from mlxq.files.mlx_folder import INDEX

SHARD_BYTES = 5 * 10**9

_TYPE_NAMES = {
    "float32": "F32", "float16": "F16", "bfloat16": "BF16", "bool": "BOOL",
    "uint8": "U8", "uint16": "U16", "uint32": "U32", "uint64": "U64",
    "int8": "I8", "int16": "I16", "int32": "I32", "int64": "I64",
}  # fmt: skip


def dtype_name(dtype: mx.Dtype) -> str:
    return str(dtype).removeprefix("mlx.core.")


@dataclass(frozen=True)
class TensorSpec:
    shape: tuple[int, ...]
    dtype: mx.Dtype

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.size


@dataclass(frozen=True)
class _Shard:
    file: str
    header: bytes
    offsets: Mapping[str, int]  # from the start of the file
    size: int


def _lay_out(specs: Mapping[str, TensorSpec], framework: str) -> list[_Shard]:
    groups: list[list[str]] = [[]]
    filled = 0
    for name in sorted(specs):
        if groups[-1] and filled + specs[name].nbytes > SHARD_BYTES:
            groups.append([])
            filled = 0
        groups[-1].append(name)
        filled += specs[name].nbytes
    shards = []
    for number, names in enumerate(groups, 1):
        entries: dict[str, object] = {"__metadata__": {"format": framework}}
        starts, end = {}, 0
        for name in sorted(names, key=lambda name: -specs[name].dtype.size):  # keeps them aligned
            spec = specs[name]
            starts[name], end = end, end + spec.nbytes
            entries[name] = {
                "dtype": _TYPE_NAMES[dtype_name(spec.dtype)],
                "shape": spec.shape,
                "data_offsets": [starts[name], end],
            }
        text = json.dumps(entries, separators=(",", ":")).encode()
        text += b" " * (-len(text) % 8)
        header = struct.pack("<Q", len(text)) + text
        part = f"-{number:05d}-of-{len(groups):05d}" if len(groups) > 1 else ""
        offsets = {name: len(header) + start for name, start in starts.items()}
        shards.append(_Shard(f"model{part}.safetensors", header, offsets, len(header) + end))
    return shards


def shard_bytes(specs: Mapping[str, TensorSpec]) -> int:
    """The exact size of the safetensors files that hold `specs`."""
    return sum(shard.size for shard in _lay_out(specs, "mlx"))


class ShardWriter:
    """Call `write` until every tensor of `specs` is whole, then `finish`.

    Tensors that an earlier writer with the same `specs` left in `folder` stay, and `keep` counts
    one of them as written.
    """

    def __init__(self, folder: Path, specs: Mapping[str, TensorSpec], framework: str = "mlx"):
        self._folder, self._specs = folder, specs
        self._shard_of: dict[str, _Shard] = {}
        self._written = dict.fromkeys(specs, 0)  # bytes
        for shard in _lay_out(specs, framework):
            self._shard_of |= dict.fromkeys(shard.offsets, shard)
            (folder / shard.file).touch()
            with (folder / shard.file).open("r+b") as file:
                file.write(shard.header)
                file.truncate(shard.size)
        own = {shard.file for shard in self._shard_of.values()}
        for path in folder.glob("model*.safetensors"):
            if path.name not in own:  # of an earlier writer with other specs
                path.unlink()

    def place(self, name: str) -> tuple[Path, int]:
        """Return the tensor's file, and the byte at which it starts."""
        shard = self._shard_of[name]
        return self._folder / shard.file, shard.offsets[name]

    def write(self, name: str, values: NDArray[Any]) -> None:
        """Write the next part of a tensor, given in a NumPy type of its own type's size."""
        spec, done = self._specs[name], self._written[name]
        if values.itemsize != spec.dtype.size or done + values.nbytes > spec.nbytes:
            raise ValueError(f"{values.dtype} {values.shape} is no part of {name}, {spec}")
        path, offset = self.place(name)
        with path.open("r+b") as file:
            file.seek(offset + done)
            file.write(np.ascontiguousarray(values).data)
        self._written[name] += values.nbytes

    def keep(self, name: str) -> None:
        self._written[name] = self._specs[name].nbytes

    def finish(self, parameters: int | None = None) -> None:
        if short := [n for n, spec in self._specs.items() if self._written[n] < spec.nbytes]:
            raise ValueError(f"not written whole: {short}")
        metadata = {"total_size": sum(spec.nbytes for spec in self._specs.values())}
        if parameters is not None:
            metadata["total_parameters"] = parameters
        weight_map = {name: self._shard_of[name].file for name in sorted(self._specs)}
        index = {"metadata": metadata, "weight_map": weight_map}
        (self._folder / INDEX).write_text(json.dumps(index, indent=2) + "\n", encoding="utf-8")
