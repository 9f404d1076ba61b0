"""Where the pickle and the storages lie in torch.save's two containers."""

import struct
import zipfile
import zlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from mlxq import limits
from mlxq.converters.containers import byte_ranges
from mlxq.converters.containers.integrity import Crc, checked_file
from mlxq.converters.containers.pickle_reader import PickleError, read_pickle
from mlxq.formatting.sizes import format_size

_ZIP_MAGIC = b"PK\x03\x04"
_LEGACY_MAGIC = (0x1950A86A20F9469CFC6C).to_bytes(10, "little")
_BIG_ENDIAN = "was saved on a big-endian machine, which mlxq does not read"
_ZIP_FAULTS = (zipfile.BadZipFile, zlib.error, EOFError, OSError, RuntimeError, ValueError)

Sizes = Mapping[str, tuple[int, int]]  # by storage: its bytes, and those of one element


def is_torch(path: Path) -> bool:
    """Whether the file starts as a zip archive or a legacy PyTorch file does."""
    start = byte_ranges.read_start(path, 32)
    return start.startswith(_ZIP_MAGIC) or (start[:1] == b"\x80" and _LEGACY_MAGIC in start)


class ZipLayout:
    """An archive of data.pkl and one uncompressed entry for each storage."""

    start = 0

    def __init__(self, path: Path) -> None:
        self.path = path
        try:
            with zipfile.ZipFile(path) as archive:
                self.entries = {e.filename.partition("/")[2]: e for e in archive.infolist()}
                if "data.pkl" not in self.entries:
                    raise PickleError("is a zip archive, but not one that torch.save wrote")
                if "constants.pkl" in self.entries:
                    raise PickleError("is a TorchScript program. Save its state_dict() instead")
                self.pickle = self._read(archive, "data.pkl")
                if "byteorder" in self.entries and self._read(archive, "byteorder") != b"little":
                    raise PickleError(_BIG_ENDIAN)
        except (*_ZIP_FAULTS, OverflowError, struct.error) as error:
            raise PickleError("is cut short or damaged. Download or copy it again") from error

    def _read(self, archive: zipfile.ZipFile, name: str) -> bytes:
        entry = self.entries[name]
        if entry.file_size > limits.PICKLE_BYTES:
            raise PickleError(f"has a {name} over {format_size(limits.PICKLE_BYTES)}, the limit")
        if entry.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
            raise PickleError("is compressed in a way that torch.save does not use")
        if not entry.CRC:  # torch.save can leave CRCs out, and then zipfile must not check one
            del entry.CRC
        with archive.open(entry) as stream:
            return stream.read(entry.file_size)

    def locate(self, pickle_end: int, sizes: Sizes) -> dict[str, int]:
        """The offset of each storage in the file."""
        return {key: self._offset(key, nbytes) for key, (nbytes, _) in sizes.items()}

    def _offset(self, key: str, nbytes: int) -> int:
        entry = self.entries.get(f"data/{key}")
        if entry is None or entry.file_size != nbytes or entry.header_offset < 0:
            raise PickleError(f"is damaged: storage {key[:40]} is missing or of the wrong size")
        if entry.compress_type != zipfile.ZIP_STORED or entry.flag_bits & 1:
            raise PickleError(
                "was compressed after torch.save wrote it. Load it in PyTorch and save it again"
            )
        header = byte_ranges.read_numbers(self.path, entry.header_offset, 30, np.uint8).tobytes()
        if not header.startswith(_ZIP_MAGIC):
            raise PickleError(f"is damaged: storage {key[:40]} is not where the archive says")
        offset: int = entry.header_offset + 30 + sum(struct.unpack_from("<HH", header, 26))
        byte_ranges.require_bytes(self.path, offset + nbytes)
        if entry.CRC and (checks := checked_file(self.path)):
            checks.crcs[offset] = Crc(offset, offset + nbytes, entry.CRC)
        return offset


class LegacyLayout:
    """Pickles of a magic number, a version, the machine, the value and the storages' keys.

    Each storage follows, as its count of elements and then its bytes.
    """

    def __init__(self, path: Path) -> None:
        self.path = path
        self.pickle = byte_ranges.read_start(path, limits.PICKLE_BYTES)
        self.start = 0
        for _ in range(3):
            machine, self.start = self._value(self.start)
        if isinstance(machine, dict) and machine.get("little_endian") is False:
            raise PickleError(_BIG_ENDIAN)

    def _value(self, start: int) -> tuple[Any, int]:
        return read_pickle(self.pickle, start, {}, lambda _: None)

    def locate(self, pickle_end: int, sizes: Sizes) -> dict[str, int]:
        """The offset of each storage in the file."""
        keys, at = self._value(pickle_end)
        named = isinstance(keys, list) and all(isinstance(key, str) for key in keys)
        if not named or len(keys) != len(sizes) or set(keys) != set(sizes):
            raise PickleError("is damaged: its list of storages does not fit its tensors")
        offsets = {}
        for key in keys:
            nbytes, element = sizes[key]
            count = int(byte_ranges.read_numbers(self.path, at, 1, "<u8")[0])
            if count * element != nbytes:
                raise PickleError(f"is damaged: storage {key[:40]} is of the wrong size")
            offsets[key], at = at + 8, at + 8 + nbytes
        byte_ranges.require_bytes(self.path, at)
        return offsets


def open_layout(path: Path) -> ZipLayout | LegacyLayout:
    if not is_torch(path):
        raise PickleError("is not a file that torch.save wrote, or is damaged")
    is_zip = byte_ranges.read_start(path, 4) == _ZIP_MAGIC
    return ZipLayout(path) if is_zip else LegacyLayout(path)
