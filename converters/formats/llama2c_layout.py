"""Where each tensor lies in llama2.c's weight files. The reader and the exporter share this."""

import enum
import math
import struct
from dataclasses import dataclass, replace
from pathlib import Path

from mlxq import limits
from mlxq.converters.containers import byte_ranges
from mlxq.converters.formats.meta_layout import OUTPUT, LlamaSizes
from mlxq.errors import MlxqError

EPS, THETA = 1e-5, 10000.0  # fixed in llama2.c's runtime; no file stores them
ROTARY_TABLES = "cos and sin"

_MAGIC = b"24ka"
_BARE_HEADER = struct.Struct("<7i")
_TAGGED_HEADER = struct.Struct("<4s8i?i215x")


class Version(enum.Enum):
    V0 = "v0"
    V1 = "v1"
    V2 = "v2"  # int8 matrices, with a scale for each group
    U8 = "8-bit data.bin"  # uint8 tensors, each with a minimum and a scale


@dataclass(frozen=True)
class Section:
    name: str
    shape: tuple[int, ...]
    offset: int
    nbytes: int


@dataclass(frozen=True)
class Layout:
    version: Version
    sizes: LlamaSizes
    group: int = 0  # of V2
    table_bytes: int = 4  # of each number in the rotary tables; an 8-bit file may have 2 or 0

    def header(self) -> bytes:
        s = self.sizes
        first = (s.width, s.hidden, s.layers, s.heads, s.kv_heads)
        if self.version in (Version.V0, Version.U8):
            return _BARE_HEADER.pack(*first, s.vocabulary if s.tied else -s.vocabulary, s.context)
        number = 1 if self.version is Version.V1 else 2
        return _TAGGED_HEADER.pack(
            _MAGIC, number, *first, s.vocabulary, s.context, s.tied, self.group
        )

    def sections(self) -> list[Section]:
        shapes = self.sizes.shapes()
        if self.version in (Version.V0, Version.U8):
            shapes[ROTARY_TABLES] = (2, self.sizes.context, self.sizes.head_size // 2)
            order = sorted(shapes, key=lambda name: name == OUTPUT)
        else:
            order = sorted(shapes, key=lambda name: len(shapes[name]))  # the norms come first
        sections, offset = [], len(self.header())
        for name in order:
            sections.append(Section(name, shapes[name], offset, self._nbytes(name, shapes[name])))
            offset += sections[-1].nbytes
        return sections

    def file_size(self) -> int:
        last = self.sections()[-1]
        return last.offset + last.nbytes

    def _nbytes(self, name: str, shape: tuple[int, ...]) -> int:
        count = math.prod(shape)
        if name == ROTARY_TABLES:
            return count * self.table_bytes
        if self.version is Version.U8:
            return 8 + count
        if self.version is Version.V2 and len(shape) == 2:
            return count + 4 * (count // self.group)
        return 4 * count


def has_header(path: Path) -> bool:
    start = byte_ranges.read_start(path, _BARE_HEADER.size)
    if start.startswith(_MAGIC) or len(start) < _BARE_HEADER.size:
        return start.startswith(_MAGIC)
    return _is_possible(_bare_sizes(start))


def read_layout(path: Path) -> Layout:
    """The layout that the file's header and size give. It fits the file exactly."""
    byte_ranges.refuse_placeholder(path)
    byte_ranges.require_bytes(path, _BARE_HEADER.size)
    start = byte_ranges.read_start(path, _TAGGED_HEADER.size)
    if start.startswith(_MAGIC):
        layouts = [_tagged_layout(start, path)]
    elif _is_possible(sizes := _bare_sizes(start)):
        layouts = [Layout(Version.U8, sizes, table_bytes=n) for n in (0, 2, 4)]
        layouts.append(Layout(Version.V0, sizes))
    else:
        raise MlxqError(f"{path} is not a PyTorch, safetensors or llama2.c file, or is damaged.")
    size = byte_ranges.file_size(path)
    for layout in layouts:
        if layout.file_size() == size and not _has_negative_scale(layout, path):
            return layout
    byte_ranges.require_bytes(path, _meant(layouts, size, path).file_size())
    raise MlxqError(f"{path} is damaged: it does not fit its header. Download it again.")


def _has_negative_scale(layout: Layout, path: Path) -> bool:
    """Return whether any scale is negative, which shows that the file is not 8-bit.

    A float file has one, if it was cut at the very size of an 8-bit one.
    """
    ranged = layout.sections() if layout.version is Version.U8 else []
    starts = (section.offset for section in ranged if section.name != ROTARY_TABLES)
    return any(byte_ranges.read_numbers(path, start, 2, "<f4")[1] < 0 for start in starts)


def _meant(layouts: list[Layout], size: int, path: Path) -> Layout:
    """The layout to measure a damaged file by. An 8-bit one starts with a minimum and a scale."""
    if len(layouts) == 1 or size < _BARE_HEADER.size + 8:
        return layouts[-1]
    low, scale = map(float, byte_ranges.read_numbers(path, _BARE_HEADER.size, 2, "<f4"))
    is_8_bit = 0 < scale < -low / 16 and size < layouts[-2].file_size()
    return layouts[-2] if is_8_bit else layouts[-1]


def _bare_sizes(start: bytes) -> LlamaSizes:
    width, hidden, layers, heads, kv_heads, vocabulary, context = _BARE_HEADER.unpack_from(start)
    return LlamaSizes(
        width, hidden, layers, heads, kv_heads, abs(vocabulary), context, tied=vocabulary > 0
    )


def _tagged_layout(start: bytes, path: Path) -> Layout:
    byte_ranges.require_bytes(path, _TAGGED_HEADER.size)
    _, number, *_, tied, group = _TAGGED_HEADER.unpack(start)
    if number not in (1, 2):
        raise MlxqError(f"{path} is version {number} of llama2.c's format; mlxq reads 0, 1 and 2.")
    sizes = _bare_sizes(start[8:])
    if not _is_possible(sizes) or not sizes.tied:
        raise MlxqError(f"{path} is damaged: no model has the sizes in its header.")
    sizes = replace(sizes, tied=tied)
    if number == 1:
        return Layout(Version.V1, sizes)
    matrices = [math.prod(shape) for shape in sizes.shapes().values() if len(shape) == 2]
    if group < 1 or any(count % group for count in matrices):
        raise MlxqError(f"{path} is damaged: its group size of {group} does not fit its matrices.")
    return Layout(Version.V2, sizes, group)


def _is_possible(s: LlamaSizes) -> bool:
    counts = (s.width, s.hidden, s.layers, s.heads, s.kv_heads, s.vocabulary, s.context)
    return (
        all(0 < count <= limits.CONFIG_NUMBER for count in counts)
        and s.layers <= limits.LAYER_COUNT
        and s.width % (2 * s.heads) == s.heads % s.kv_heads == 0
    )
