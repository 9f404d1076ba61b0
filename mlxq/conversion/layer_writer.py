"""The planned tensors on their way to disk, with a record of each layer's loss."""

import zlib
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any, Self

import mlx.core as mx
import msgspec
from numpy.typing import NDArray

from mlxq.conversion.plan import Plan
from mlxq.cpu.arrays import floats, view, widen
from mlxq.files.shards import ShardWriter
from mlxq.files.staging import progress_file, write_atomically
from mlxq.quantize.packing import Floats, dequantize
from mlxq.report.layer_stats import measure_layer
from mlxq.report.record import LayerRecord

_PARTS = ("weight", "scales", "biases")
Packed = tuple[mx.array, ...]  # those parts, as they are stored
Parts = list[NDArray[Any]]  # NumPy's views of them


def started_as(folder: Path, fingerprint: str) -> bool:
    """Whether the unfinished `folder` was begun by a run with this fingerprint."""
    path = progress_file(folder)
    return path.is_file() and path.read_bytes().startswith(f"{fingerprint}\n".encode())


class WeightFiles:
    """Use as a context manager. With a `fingerprint`, the same run can resume after a stop.

    One layer at a time is measured and written on another thread, while the next is solved.
    """

    def __init__(self, folder: Path, plan: Plan, fingerprint: str | None) -> None:
        self.written: set[str] = set()  # the quantized layers so far
        self._records: dict[str, LayerRecord] = {}
        self._plan, self._specs = plan, plan.specs()
        self._writer = ShardWriter(folder, self._specs)
        self._thread = ThreadPoolExecutor(1)
        self._pending: Future[None] | None = None
        self._journal = progress_file(folder) if fingerprint else None
        if self._journal:
            lines = self._journal.read_bytes().splitlines()[1:] if self._journal.exists() else []
            kept = [line + b"\n" for line in lines if self._recover(line)]
            write_atomically(self._journal, f"{fingerprint}\n".encode() + b"".join(kept))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._thread.shutdown()

    def add_quantized(
        self,
        name: str,
        weight: Floats,
        packed: Packed,
        method: str,
        output_error: Callable[[Floats], float] | None = None,
    ) -> None:
        """`output_error` is given the quantized weight, on the other thread."""
        precision = self._plan.precisions[name]
        assert precision is not None
        # MLX's arrays stay on this thread.
        parts = [view(mx.contiguous(part)) for part in packed]

        def store() -> None:
            dense = _dense(parts, precision.bits)
            self._records[name] = record = measure_layer(
                name,
                weight,
                dense,
                bits=precision.bits,
                group_size=precision.group_size,
                method=method,
                stored_bytes=sum(part.nbytes for part in parts),
                output_error=output_error(dense) if output_error else None,
            )
            self._write(name, parts)
            if self._journal:
                with self._journal.open("ab") as journal:
                    journal.write(msgspec.json.encode([_checksum(parts), record]) + b"\n")

        self._wait()
        self._pending = self._thread.submit(store)
        self.written.add(name)

    def read_dense(self, name: str) -> Floats:
        """The values of a quantized layer that is already written."""
        self._wait()
        precision = self._plan.precisions[name]
        assert precision is not None
        return _dense(self._read(name), precision.bits)

    def add_floats(self) -> None:
        """Write every tensor that is not quantized."""
        for name, source in self._plan.network.weights.items():
            layer = name.removesuffix(".weight")
            if self._plan.precisions.get(layer):
                continue
            tensor = source.load()
            cast = tensor.astype(self._specs[name].dtype)
            self._writer.write(name, cast)
            if layer in self._plan.precisions:
                self._records[layer] = measure_layer(
                    layer,
                    floats(tensor),
                    None if cast.dtype == tensor.dtype else floats(cast),
                    bits=None,
                    group_size=None,
                    method=None,
                    stored_bytes=cast.nbytes,
                )

    def finish(self) -> dict[str, LayerRecord]:
        self._wait()
        self._writer.finish(self._plan.parameters)
        return self._records

    def _wait(self) -> None:
        if self._pending:
            self._pending.result()

    def _write(self, name: str, parts: Parts) -> None:
        for part, values in zip(_PARTS, parts, strict=True):
            self._writer.write_bytes(f"{name}.{part}", values.data)

    def _read(self, name: str) -> Parts:
        return [view(self._writer.read(f"{name}.{part}")) for part in _PARTS]

    def _recover(self, line: bytes) -> bool:
        """A stop can cut the last line short, and a power cut can lose what a line describes."""
        try:
            checksum, record = msgspec.json.decode(line, type=tuple[int, LayerRecord])
        except msgspec.DecodeError:
            return False
        if not self._plan.precisions.get(record.name):
            return False
        parts = self._read(record.name)
        if _checksum(parts) != checksum:
            return False
        self._write(record.name, parts)
        self._records[record.name] = record
        self.written.add(record.name)
        return True


def _dense(parts: Parts, bits: int) -> Floats:
    words, scales, biases = parts
    return dequantize(words, widen(scales), widen(biases), bits)


def _checksum(parts: Parts) -> int:
    checksum = 0
    for part in parts:
        checksum = zlib.crc32(part.data, checksum)
    return checksum
