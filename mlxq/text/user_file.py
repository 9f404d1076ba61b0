"""A user's text or JSONL file, read in one pass and thinned evenly if it is large."""

import io
import itertools
import json
import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TextIO

from mlxq import limits
from mlxq.errors import MlxqError
from mlxq.files.textfiles import parse_json, refuse_lfs_pointer
from mlxq.sizes import format_size
from mlxq.text.records import Chat, Record, is_record, parse_record, picture_chat

_JSON_SUFFIXES = (".jsonl", ".ndjson", ".json")
_BLOCK = 2**14  # characters: plain text is thinned in blocks, as it may have no line breaks
_RECORD_CHARACTERS = 2**21  # records are parsed and rendered one by one, so fewer are kept
_WHOLE_CHARACTERS = 2**24  # a plain file is tokenized whole, for scoring, up to this size
CHARACTERS_PER_TOKEN = 8  # more than prose and code have
# Records with pictures are thinned apart, as they may be few among the text, or megabytes each.
_NAMES_A_PICTURE = re.compile(r'"(input_)?image(s|_url)?"', re.IGNORECASE)
_PICTURE_CHARACTERS = 2**27
_MOST_PICTURE_RECORDS = 2048

_Part = tuple[int, str]  # with its number in the file


@dataclass(frozen=True)
class UserText:
    path: Path
    content: str | list[Record]
    picture_chats: Sequence[Chat] = ()


@dataclass
class _Thinned:
    """Every part, or every second, fourth, eighth...: the most that fit in `characters`."""

    characters: int
    least_size: int = 0  # at which a part is counted
    kept: list[_Part] = field(default_factory=list)
    _seen: int = 0
    _stride: int = 1
    _size: int = 0

    def add(self, part: _Part) -> None:
        if self._seen % self._stride == 0:
            self.kept.append(part)
            self._size += max(len(part[1]), self.least_size)
            # One huge part must not crowd out the rest.
            if self._size > self.characters and len(self.kept) > 16:
                self.kept, self._stride = self.kept[::2], self._stride * 2
                self._size = sum(max(len(text), self.least_size) for _, text in self.kept)
        self._seen += 1


def read_user_file(path: Path, tokens: int, characters: int = _WHOLE_CHARACTERS) -> UserText:
    """Return the plain text in `path`, whole if it has at most `characters`, or its records.

    Of a larger file, evenly spaced parts are kept, enough for `tokens` tokens. It may be a pipe.
    """
    wanted = tokens * CHARACTERS_PER_TOKEN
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
            thinned = _Thinned(max(characters, 2 * wanted))
            for part in enumerate(blocks):
                thinned.add(part)
            return UserText(path, "".join(block for _, block in thinned.kept))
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


def _records(head: str, file: TextIO, path: Path, characters: int) -> UserText:
    lines: Iterable[_Part]
    if head.lstrip().startswith(("[", "{\n")):  # one JSON document, not one to a line
        value = parse_json(_bounded(head + file.read(limits.TEXT_FILE_BYTES), path), path)
        items = value if isinstance(value, list) else [value]
        unit, lines = "item", enumerate(map(json.dumps, items), 1)
    else:
        unit, lines = "line", _lines(head, file, path)
    every = _Thinned(characters)
    pictured = _Thinned(_PICTURE_CHARACTERS, _PICTURE_CHARACTERS // _MOST_PICTURE_RECORDS)
    for part in lines:
        every.add(part)
        if _NAMES_A_PICTURE.search(part[1]):
            pictured.add(part)

    def parsed(thinned: _Thinned) -> Iterator[tuple[Any, str]]:
        for number, line in thinned.kept:
            where = f"{unit} {number} of {path}"
            yield parse_json(line, where), where

    records = list(itertools.starmap(parse_record, parsed(every)))
    chats = filter(None, itertools.starmap(picture_chat, parsed(pictured)))
    return UserText(path, records, list(chats))


def _lines(head: str, file: TextIO, path: Path) -> Iterator[_Part]:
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
