"""Where the tensors of a weight manifest's folder lie, in the manifest and outside it."""

import hashlib
import math
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import mlx.core as mx

from mlxq.converters.containers import byte_ranges
from mlxq.converters.containers.integrity import checked_file
from mlxq.converters.fields import Fields
from mlxq.converters.formats.manifest_ranges import Range, check_ranges, offset_of
from mlxq.errors import MlxqError
from mlxq.files.mlx_folder import file_inside
from mlxq.listener import Listener
from mlxq.tensors.checkpoint import LazyTensor

EMBEDDING = "embed_tokens.weight"
FLOAT_TYPES = {"float16": mx.float16, "float32": mx.float32}
_FLOAT_KINDS = ("tensor", "vector", "tensor_f16")


@dataclass(frozen=True)
class ManifestTensor:
    place: Range
    shape: tuple[int, ...]
    stored_as: str  # a float type, or the manifest's kind where it is not one

    def tensor(self) -> LazyTensor:
        place, dtype = self.place, FLOAT_TYPES[self.stored_as]
        return byte_ranges.tensor_at(place.file, place.offset, self.shape, dtype, place.name)


def in_manifest(value: Any, path: Path) -> dict[str, ManifestTensor]:
    found = {}
    for entry in Fields({"the manifest": value}, path).each("the manifest"):
        key, kind = entry.text("key"), entry.text("kind", "tensor")
        if key in found:
            raise MlxqError(f"{path} lists {key} twice.")
        file = file_inside(path.parent, entry.text("file", "") or "model_weights.bin", path)
        shape = byte_ranges.checked_shape(entry.values.get("shape"), path, key)
        place = Range(file, offset_of(entry, key), entry.count("length", most=2**62), key)
        is_float = kind in _FLOAT_KINDS
        found[key] = ManifestTensor(
            place, shape, _float_type(place, shape, path) if is_float else kind
        )
    return found


def outside_manifest(index: Fields) -> dict[str, ManifestTensor]:
    """The gates and the embedding, where their files are present."""
    width, found = index.count("hidden_size"), {}
    if (gates := index.file.parent / "gate_vectors.bin").exists():
        for entry in index.each("layers", []):
            key = f"layers.{entry.values.get('layer')}.mlp.gate_proj.weight"
            place = Range(gates, offset_of(entry, key), entry.count("length", most=2**62), key)
            shape = (entry.count("num_features"), width)
            found[key] = ManifestTensor(place, shape, _float_type(place, shape, index.file))
    if (table := index.file.parent / "embeddings.bin").exists():
        shape, size = (index.count("vocab_size"), width), byte_ranges.file_size(table)
        if size not in (2 * math.prod(shape), 4 * math.prod(shape)):
            raise MlxqError(
                f"{table} is cut short or damaged: its {size:,} bytes are not {shape[0]:,} rows "
                f"of {width:,} floats. Download it again."
            )
        place = Range(table, 0, size, EMBEDDING)
        found[EMBEDDING] = ManifestTensor(place, shape, _float_type(place, shape, index.file))
    return found


def check_places(stored: Iterable[ManifestTensor], manifest: Path) -> None:
    places = [part.place for part in stored]
    gates = [place for place in places if place.file.name == "gate_vectors.bin"]
    check_ranges(gates, manifest.with_name("index.json"))
    check_ranges(places, manifest)


def verify_checksums(index: Fields, files: list[Path], listener: Listener) -> None:
    checksums = index.inner("checksums", {})
    listed = [file for file in files if checksums.has(file.name)]
    for done, file in enumerate(listed):
        listener.progress("Checking files", done, len(listed))
        with file.open("rb") as stream:
            digest = hashlib.file_digest(stream, "sha256").hexdigest()
        if digest != checksums.text(file.name).lower():
            raise MlxqError(
                f"{file} does not match its checksum in {index.file.name}. Download it again, "
                "or remove the checksum if you changed the file."
            )
        if checks := checked_file(file):
            checks.has_checksum = True
    listener.progress("Checking files", len(listed), len(listed))


def _float_type(place: Range, shape: tuple[int, ...], named_by: Path) -> str:
    """Return the float type for a size. Two bytes are float16, never bfloat16."""
    for name, dtype in FLOAT_TYPES.items():
        if math.prod(shape) * dtype.size == place.length:
            return name
    raise MlxqError(
        f"{named_by} is damaged: {place.length:,} bytes do not fit the shape of {place.name}."
    )
