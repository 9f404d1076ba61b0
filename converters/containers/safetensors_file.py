"""One safetensors file, as lazy tensors."""

from pathlib import Path
from typing import Any

import mlx.core as mx
import numpy as np

from mlxq import limits
from mlxq.converters.containers import byte_ranges
from mlxq.converters.containers.byte_ranges import FLOAT8, FLOAT64, ElementType
from mlxq.errors import MlxqError
from mlxq.files.textfiles import decode_text, parse_json
from mlxq.formatting.sizes import format_size
from mlxq.tensors.checkpoint import LazyTensor

_TYPES: dict[str, ElementType] = {
    "F64": FLOAT64,
    "F32": mx.float32,
    "F16": mx.float16,
    "BF16": mx.bfloat16,
    "F8_E4M3": FLOAT8["float8_e4m3fn"],
    "F8_E4M3FNUZ": FLOAT8["float8_e4m3fnuz"],
    "F8_E5M2": FLOAT8["float8_e5m2"],
    "F8_E5M2FNUZ": FLOAT8["float8_e5m2fnuz"],
    "F8_E8M0": FLOAT8["float8_e8m0fnu"],
    "C64": mx.complex64,
    "I64": mx.int64,
    "I32": mx.int32,
    "I16": mx.int16,
    "I8": mx.int8,
    "U64": mx.uint64,
    "U32": mx.uint32,
    "U16": mx.uint16,
    "U8": mx.uint8,
    "BOOL": mx.bool_,
}


def is_safetensors(path: Path) -> bool:
    """Whether the file starts as one does: a length, then a JSON object."""
    start = byte_ranges.read_start(path, 9)
    return start[8:] == b"{" and start[5:8] == bytes(3)


def read_safetensors(path: Path) -> dict[str, LazyTensor]:
    header, start = _read_header(path)
    header.pop("__metadata__", None)
    if len(header) > limits.TENSOR_COUNT:
        raise MlxqError(f"{path} is over the limit of {limits.TENSOR_COUNT:,} tensors.")
    ranges = sorted((_byte_range(entry, path, name), name) for name, entry in header.items())
    end = 0
    for (first, last), name in ranges:
        if first != end:
            raise MlxqError(
                f"{path} is damaged: {name} does not start where the tensor before ends."
            )
        end = last
    byte_ranges.require_bytes(path, start + end)
    if extra := byte_ranges.file_size(path) - start - end:
        raise MlxqError(
            f"{path} is damaged: {format_size(extra)} follow its last tensor. Download it again."
        )
    return {name: _tensor(entry, path, name, start) for name, entry in header.items()}


def _read_header(path: Path) -> tuple[dict[str, Any], int]:
    """The header, and the offset at which the tensors start."""
    byte_ranges.refuse_placeholder(path)
    if not is_safetensors(path):
        raise MlxqError(f"{path} is not a safetensors file, or is damaged. Download it again.")
    length = int.from_bytes(byte_ranges.read_start(path, 8), "little")
    if length > limits.HEADER_BYTES:
        raise MlxqError(
            f"{path} declares a header of {format_size(length)}, "
            f"over the limit of {format_size(limits.HEADER_BYTES)}."
        )
    name = f"The header of {path}"
    data = byte_ranges.read_numbers(path, 8, length, np.uint8).tobytes()
    header = parse_json(decode_text(data, name), name)
    if not isinstance(header, dict):
        raise MlxqError(f"{name} is not a JSON object.")
    return header, 8 + length


def _byte_range(entry: Any, path: Path, name: str) -> tuple[int, int]:
    match entry:
        case {"data_offsets": [int(first), int(last)]} if 0 <= first <= last:
            return first, last
    raise MlxqError(f"{path} is damaged: {name} has no valid offsets.")


def _tensor(entry: dict[str, Any], path: Path, name: str, start: int) -> LazyTensor:
    kind = str(entry.get("dtype"))
    if kind not in _TYPES:
        raise MlxqError(f"{path} stores {name} as {kind[:20]}, a type that mlxq does not read.")
    first, last = entry["data_offsets"]
    shape = byte_ranges.checked_shape(entry.get("shape"), path, name)
    if int(np.prod(shape, dtype=np.int64)) * _TYPES[kind].size != last - first:
        raise MlxqError(f"{path} is damaged: the shape of {name} does not fit its bytes.")
    return byte_ranges.tensor_at(path, start + first, shape, _TYPES[kind], name)
