"""The planned tensors on their way to disk, with a record of each layer's loss."""

import zlib
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self

import msgspec
import numpy as np
from numpy.typing import NDArray

from mlxq.arrays import view
from mlxq.conversion.plan import Plan
from mlxq.converters.containers.byte_ranges import tensor_at
from mlxq.converters.quantized.mlx_packed import unpacked
from mlxq.files.shards import ShardWriter
from mlxq.files.staging import journal_of, write_atomically
from mlxq.quantize.formats import WeightFormat
from mlxq.quantize.methods import IMATRIX
from mlxq.ranks import Ranks
from mlxq.report.layer_stats import LayerMeter, measure_layer
from mlxq.report.record import POOLED, LayerRecord
from mlxq.tensors.checkpoint import LazyTensor
from mlxq.tensors.chunks import spans
from mlxq.tensors.ops import cast

# A line of the journal: the checksum of each part, and the record.
_Entry = tuple[list[int], LayerRecord]
_MEASURED_AT_ONCE = 2**21  # weights, whose stored values then stay in the cache


@dataclass(frozen=True)
class QuantizedRows:
    """The next rows of a layer, as they were and as they are stored."""

    weight: NDArray[Any]  # both as `view` gives them
    parts: Sequence[NDArray[Any]]


class LayerWriter:
    """Use as a context manager. Finished layers go in a journal, so that a later run can resume.

    One piece at a time is measured and written on another thread, while the next is solved.
    """

    def __init__(self, folder: Path, plan: Plan, on_layer: Callable[[str], None]) -> None:
        self.written: dict[str, LayerRecord] = {}  # the quantized layers so far
        self._plan, self._specs, self._on_layer = plan, plan.specs(), on_layer
        self.shards = ShardWriter(folder, self._specs)
        self._thread = ThreadPoolExecutor(1)
        self._pending: Future[None] | None = None
        self._journal = journal_of(folder)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._thread.shutdown()

    def resume(self, ranks: Ranks | None) -> None:
        """Take up the layers that an earlier run finished. The first rank hands them round."""
        lines = self._journal.read_bytes().splitlines() if self._journal.exists() else []
        journal = b"".join(line + b"\n" for line in lines if self._is_intact(line))
        write_atomically(self._journal, journal)
        for line in (ranks.all_gather(journal)[0] if ranks else journal).splitlines():
            _, record = msgspec.json.decode(line, type=_Entry)
            for name in self.part_names(record.name):
                for values in self._chunks(name) if ranks else ():
                    assert ranks is not None
                    data = ranks.all_gather(b"" if ranks.rank else values.tobytes())[0]
                    self.shards.write(name, np.frombuffer(data, values.dtype))
                self.shards.keep(name)
            self.written[record.name] = record

    def is_due(self, name: str) -> bool:
        return self._plan.formats.get(name) is not None and name not in self.written

    def part_names(self, layer: str) -> list[str]:
        weight_format = self._plan.formats[layer]
        return [f"{layer}.{part}" for part in (weight_format.parts if weight_format else ())]

    def open(self, name: str, held: LazyTensor | None = None) -> "OpenLayer":
        """`held` is the layer's weight, if that has been read already."""
        weight_format = self._plan.formats[name]
        assert weight_format is not None
        return OpenLayer(self, name, weight_format, held or self._plan.weights[f"{name}.weight"])

    def in_background(self, work: Callable[[], None]) -> None:
        self.wait()
        self._pending = self._thread.submit(work)

    def wait(self) -> None:
        if self._pending:
            self._pending.result()

    def note_finished(self, record: LayerRecord, checksums: list[int]) -> None:
        with self._journal.open("ab") as journal:
            journal.write(msgspec.json.encode([checksums, record]) + b"\n")
        self.written[record.name] = record
        self._on_layer(record.name)

    def stored(self, name: str) -> LazyTensor:
        """Return the values of a quantized layer that is already written."""
        weight_format = self._plan.formats[name]
        assert weight_format is not None
        parts = {part: self._on_disk(f"{name}.{part}") for part in weight_format.parts}
        return unpacked(name, parts, weight_format.bits, weight_format.group_size)

    def finish(self) -> dict[str, LayerRecord]:
        """Write every tensor that is not quantized, and return the record of each layer."""
        records = dict(self.written)
        for name, source in self._plan.weights.items():
            layer, spec = name.removesuffix(".weight"), self._specs[name]
            if self._plan.formats.get(layer):
                continue
            for span in spans(source):
                self.shards.write(name, view(cast(source, spec.dtype).read(span)))
            if layer in self._plan.formats:
                stored = None if spec.dtype == source.dtype else self._on_disk(name)
                records[layer] = measure_layer(layer, source, stored, None, spec.nbytes)
        for name, original in self._plan.copies.items():
            for values in self._chunks(original):
                self.shards.write(name, values)
        vision_model = self._plan.vision_model
        self.shards.finish(self._plan.parameters + (vision_model.parameters if vision_model else 0))
        return records

    def _on_disk(self, name: str) -> LazyTensor:
        return tensor_at(*self.shards.place(name), self._specs[name].shape, self._specs[name].dtype)

    def _chunks(self, name: str) -> Iterator[NDArray[Any]]:
        tensor = self._on_disk(name)
        return (view(tensor.read(span)) for span in spans(tensor))

    def _is_intact(self, line: bytes) -> bool:
        """Return whether a line of the journal is whole, and matches the shards.

        A stop can cut the last line short, and a power cut can lose what a line describes.
        """
        try:
            checksums, record = msgspec.json.decode(line, type=_Entry)
        except msgspec.DecodeError:
            return False
        if not self._plan.formats.get(record.name):
            return False
        found = [0] * len(names := self.part_names(record.name))
        for place, name in enumerate(names):
            for values in self._chunks(name):
                found[place] = zlib.crc32(values.data, found[place])
        return found == checksums


class OpenLayer:
    """A layer that is being quantized. `add` its pieces in order, and then `close` it."""

    def __init__(
        self, writer: LayerWriter, name: str, weight_format: WeightFormat, source: LazyTensor
    ) -> None:
        self.name, self.weight_format = name, weight_format
        self.methods: Counter[str] = Counter()  # how many of its matrices got each
        self.output_squares = np.zeros(2)  # of the output's error, and of the output
        self._writer, self._meter = writer, LayerMeter(name, source)
        self._checksums, self._bytes = [0] * len(weight_format.parts), 0

    def add(self, chunk: QuantizedRows) -> None:
        def store() -> None:
            parts = [np.ascontiguousarray(part) for part in chunk.parts]
            weight, *rows = (each.reshape(-1, each.shape[-1]) for each in (chunk.weight, *parts))
            step = max(1, _MEASURED_AT_ONCE // weight.shape[1])
            for some in (slice(start, start + step) for start in range(0, len(weight), step)):
                self._meter.add(
                    weight[some], self.weight_format.dense([part[some] for part in rows])
                )
            names = self._writer.part_names(self.name)
            for place, (name, part) in enumerate(zip(names, parts, strict=True)):
                self._writer.shards.write(name, part)
                self._checksums[place] = zlib.crc32(part.data, self._checksums[place])
                self._bytes += part.nbytes

        self._writer.in_background(store)

    def close(self) -> None:
        self._writer.wait()
        record = self._meter.record(self.weight_format, self._bytes)
        (error, norm), usual = self.output_squares.tolist(), Counter(self.methods)
        usual[IMATRIX.name] += usual.pop(POOLED, 0)
        record = replace(
            record,
            method=usual.most_common(1)[0][0],
            methods=dict(self.methods) if self.methods.total() > 1 else None,
            output_error=(error / norm) ** 0.5 if norm else None,
        )
        self._writer.note_finished(record, self._checksums)
