"""A user's text or JSONL file, read in one pass and thinned evenly if it is large."""

import io
import itertools
import json
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import TextIO

from mlxq import limits
from mlxq.errors import MlxqError
from mlxq.files.textfiles import parse_json, refuse_lfs_pointer
from mlxq.sizes import format_size
from mlxq.text.records import Record, is_record, parse_record

_JSON_SUFFIXES = (".jsonl", ".ndjson", ".json")
_BLOCK = 2**14  # characters: plain text is thinned in blocks, as it may have no line breaks
_RECORD_CHARACTERS = 2**21  # records are parsed and rendered one by one, so fewer are kept


def read_user_file(path: Path, characters: int, wanted: int) -> str | list[Record]:
    """The plain text in `path`, whole if it has at most `characters`, or else its records.

    Of a larger file, evenly spaced parts are kept: at least `wanted` characters of them.
    """
    try:
        with path.open("rb") as raw:
            file = io.TextIOWrapper(raw, json.detect_encoding(raw.peek(4)[:4]))
            head = file.read(_BLOCK)
            if "\0" in head:
                raise UnicodeError
            refuse_lfs_pointer(head, path)
            if path.suffix.lower() in _JSON_SUFFIXES or head.lstrip().startswith("{"):
                head += _bounded(file.readline(limits.TEXT_FILE_BYTES + 1), path)
                if path.suffix.lower() in _JSON_SUFFIXES or _starts_with_record(head):
                    return _records(head, file, path, max(_RECORD_CHARACTERS, 2 * wanted))
            blocks = itertools.chain([head], iter(lambda: file.read(_BLOCK), ""))
            kept = _thinned(enumerate(blocks), max(characters, 2 * wanted))
            return "".join(block for _, block in kept)
    except OSError as error:
        raise MlxqError(f"{path} cannot be read: {error.strerror}.") from error
    except UnicodeError as error:
        raise MlxqError(
            f"{path} is not UTF-8 or UTF-16 text. Save it as plain text or JSONL in UTF-8."
        ) from error


def _starts_with_record(head: str) -> bool:
    try:
        return is_record(json.loads(head.lstrip().partition("\n")[0]))
    except (ValueError, RecursionError):
        return False


def _records(head: str, file: TextIO, path: Path, characters: int) -> list[Record]:
    if head.lstrip().startswith(("[", "{\n")):  # one JSON document, not one to a line
        value = parse_json(_bounded(head + file.read(limits.TEXT_FILE_BYTES), path), path)
        items = value if isinstance(value, list) else [value]
        lines = _thinned(enumerate(map(json.dumps, items), 1), characters)
        unit = "item"
    else:
        lines = _thinned(_lines(head, file, path), characters)
        unit = "line"
    placed = ((f"{unit} {number} of {path}", line) for number, line in lines)
    return [parse_record(parse_json(line, where), where) for where, line in placed]


def _lines(head: str, file: TextIO, path: Path) -> Iterator[tuple[int, str]]:
    rest = iter(lambda: _bounded(file.readline(limits.TEXT_FILE_BYTES + 1), path), "")
    for number, line in enumerate(itertools.chain(io.StringIO(head), rest), 1):
        if line := line.lstrip("\ufeff").strip():  # files joined with `cat` have a BOM each
            yield number, line


def _bounded(text: str, path: Path) -> str:
    if len(text) > limits.TEXT_FILE_BYTES:
        raise MlxqError(
            f"{path} has a JSON value over the limit of {format_size(limits.TEXT_FILE_BYTES)}. "
            "Save it as JSONL, with one record to a line."
        )
    return text


def _thinned(parts: Iterable[tuple[int, str]], characters: int) -> list[tuple[int, str]]:
    """Every part, or every second, fourth, eighth...: the most that fit in `characters`."""
    kept: list[tuple[int, str]] = []
    stride, size = 1, 0
    for index, part in enumerate(parts):
        if index % stride == 0:
            kept.append(part)
            size += len(part[1])
            if size > characters and len(kept) > 16:  # one huge part must not crowd out the rest
                kept, stride = kept[::2], stride * 2
                size = sum(len(text) for _, text in kept)
    return kept
