"""A manifest's byte ranges must not overlap. Where the files are full, any wrong offset does."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path

from mlxq.converters.containers import byte_ranges
from mlxq.converters.fields import Fields
from mlxq.errors import MlxqError

_ALIGNMENT = 64


@dataclass(frozen=True, order=True)
class Range:
    file: Path
    offset: int
    length: int
    name: str


def offset_of(entry: Fields, name: str) -> int:
    offset = entry.values.get("offset")
    if type(offset) is not int or not 0 <= offset < 2**62:
        raise MlxqError(f"{entry.file} is damaged: {name} has no valid offset.")
    return offset


def unlisted_bytes(ranges: Iterable[Range]) -> dict[Path, int]:
    """For each file that has more of them than alignment explains, the bytes in no range."""
    listed: dict[Path, list[int]] = defaultdict(list)
    for place in ranges:
        listed[place.file].append(place.length)
    spare = {file: byte_ranges.file_size(file) - sum(lengths) for file, lengths in listed.items()}
    return {file: n for file, n in spare.items() if n > _ALIGNMENT * len(listed[file])}


def check_ranges(ranges: Iterable[Range], manifest: Path) -> None:
    ordered = sorted(ranges)
    for before, after in pairwise(ordered):
        if before.file == after.file and before.offset + before.length > after.offset:
            raise MlxqError(
                f"{manifest} has a wrong offset: {before.name} and {after.name} overlap "
                f"in {after.file.name}."
            )
    for file, last in {part.file: part for part in ordered}.items():
        size, end = byte_ranges.file_size(file), last.offset + last.length
        if end > size:
            byte_ranges.refuse_placeholder(file)
            raise MlxqError(
                f"{file} is cut short, or {manifest.name} has a wrong offset: {last.name} ends at "
                f"byte {end:,} of {size:,}. Download both again."
            )
