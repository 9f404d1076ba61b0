"""The planned tensors on their way to disk, with a record of each layer's loss."""

import json
import zlib
from pathlib import Path

import mlx.core as mx
import msgspec
import numpy as np

from mlxq.conversion.plan import Plan
from mlxq.cpu.arrays import floats, view
from mlxq.errors import MlxqError
from mlxq.quantize.packing import Floats, dequantize
from mlxq.quantize.storage import FLOAT16_MAX
from mlxq.report.layer_stats import measure_layer
from mlxq.report.record import LayerRecord
from mlxq.shards import ShardWriter
from mlxq.staging import progress_file

_PARTS = ("weight", "scales", "biases")
Packed = tuple[mx.array, ...]  # those parts, as they are stored


def started_as(folder: Path, fingerprint: str) -> bool:
    """Whether the unfinished `folder` was begun by a run with this fingerprint."""
    path = progress_file(folder)
    return path.is_file() and path.read_bytes().startswith(f"{fingerprint}\n".encode())


class WeightFiles:
    """With a `fingerprint`, each finished layer is noted, so that the same run can resume."""

    def __init__(self, folder: Path, plan: Plan, fingerprint: str | None) -> None:
        self.records: dict[str, LayerRecord] = {}
        self._plan, self._specs = plan, plan.specs()
        self._writer = ShardWriter(folder, self._specs)
        self._journal = progress_file(folder) if fingerprint else None
        if self._journal:
            lines = self._journal.read_bytes().splitlines()[1:] if self._journal.exists() else []
            kept = [line + b"\n" for line in lines if self._recover(line)]
            self._journal.write_bytes(f"{fingerprint}\n".encode() + b"".join(kept))

    def add_quantized(
        self,
        name: str,
        weight: Floats,
        packed: Packed,
        dense: Floats,
        method: str,
        output_error: float | None = None,
    ) -> None:
        precision = self._plan.precisions[name]
        assert precision is not None
        self._write(name, packed)
        self.records[name] = measure_layer(
            name,
            weight,
            dense,
            bits=precision.bits,
            group_size=precision.group_size,
            method=method,
            stored_bytes=sum(part.nbytes for part in packed),
            output_error=output_error,
        )
        if self._journal:
            with self._journal.open("ab") as journal:
                journal.write(msgspec.json.encode([_checksum(packed), self.records[name]]) + b"\n")

    def read_dense(self, name: str) -> Floats:
        """The values of a quantized layer that is already written."""
        precision = self._plan.precisions[name]
        assert precision is not None
        return dense_of(self._read(name), precision.bits)

    def add_floats(self) -> None:
        """Write every tensor that is not quantized."""
        for name, source in self._plan.network.weights.items():
            layer = name.removesuffix(".weight")
            if self._plan.precisions.get(layer):
                continue
            tensor = source.load()
            self.check_range(name, tensor)
            cast = tensor.astype(self._specs[name].dtype)
            self._writer.write(name, cast)
            if layer in self._plan.precisions:
                self.records[layer] = measure_layer(
                    layer,
                    floats(tensor),
                    None if cast.dtype == tensor.dtype else floats(cast),
                    bits=None,
                    group_size=None,
                    method=None,
                    stored_bytes=cast.nbytes,
                )

    def check_range(self, name: str, tensor: mx.array) -> None:
        source = self._plan.network.weights[name]
        narrowed = self._plan.dtype == mx.float16 and source.dtype in (mx.float32, mx.bfloat16)
        if narrowed and tensor.size and self._specs[name].dtype in (mx.float16, mx.uint32):
            values = floats(tensor)
            if (peak := max(values.max(), -values.min())) > FLOAT16_MAX:
                raise MlxqError(
                    f"{source.file}: {name} holds {peak:.3g}, which float16 cannot. "
                    "Use --dtype bfloat16."
                )

    def finish(self) -> None:
        self._writer.finish(self._plan.parameters)

    def _write(self, name: str, packed: Packed) -> None:
        for part, tensor in zip(_PARTS, packed, strict=True):
            self._writer.write(f"{name}.{part}", tensor)

    def _read(self, name: str) -> Packed:
        return tuple(self._writer.read(f"{name}.{part}") for part in _PARTS)

    def _recover(self, line: bytes) -> bool:
        """A stop can cut the last line short, and a power cut can lose what a line describes."""
        try:
            checksum, record = msgspec.convert(json.loads(line), tuple[int, LayerRecord])
        except (ValueError, msgspec.ValidationError):
            return False
        if not self._plan.precisions.get(record.name):
            return False
        packed = self._read(record.name)
        if _checksum(packed) != checksum:
            return False
        self._write(record.name, packed)
        self.records[record.name] = record
        return True


def dense_of(packed: Packed, bits: int) -> Floats:
    words, scales, biases = packed
    return dequantize(view(words), floats(scales), floats(biases), bits)


def _checksum(packed: Packed) -> int:
    checksum = 0
    for part in packed:
        checksum = zlib.crc32(np.ascontiguousarray(view(part)).data, checksum)
    return checksum
