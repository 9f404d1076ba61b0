"""The blocks of text or the records in a file or folder: plain, JSON, a table, or gzip."""

import gzip
import io
import itertools
import json
import re
import zlib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple, TextIO

from mlxq import limits
from mlxq.errors import MlxqError
from mlxq.files.textfiles import parse_json, refuse_lfs_pointer
from mlxq.formatting.lists import listed
from mlxq.formatting.sizes import format_size
from mlxq.listener import Listener
from mlxq.text.expansion import LimitedGzip
from mlxq.text.records import is_record
from mlxq.text.tables import Header, cell_text, csv_rows, find_header, parquet_rows

_JSON_NAME = re.compile(r".*\.(jsonl|ndjson|json)(\.gz)?", re.IGNORECASE)
_TABLE_NAME = re.compile(r".*\.(csv|tsv|tab)(\.gz)?", re.IGNORECASE)
_ABOUT_THE_DATA = re.compile(r"readme.*|licen[cs]e.*|(dataset_\w+|state)\.json", re.IGNORECASE)
_BLOCK = 2**14  # characters: plain text is thinned in blocks, as it may have no line breaks


class Part(NamedTuple):
    text: str  # plain, or a record as JSON
    file: Path
    unit: str | None = None  # what the file calls a record
    number: int = 0

    @property
    def where(self) -> str:
        return f"{self.unit} {self.number} of {self.file}"


class Layouts(NamedTuple):
    """The records that a reader takes, by which they are told from plain text."""

    is_record: Callable[[Any], bool]
    columns: str  # what a table needs, for a message
    without_header: Callable[[str], Header | None] = lambda start: None


_TEXT_OR_CHATS = Layouts(
    is_record, 'a column "text" or "messages", or a pair such as "prompt" and "completion"'
)


class _NotText(MlxqError):
    pass


def parts_of(path: Path, listener: Listener, layouts: Layouts = _TEXT_OR_CHATS) -> Iterator[Part]:
    if not path.is_dir():
        yield from _file_parts(path, layouts)
        return
    passed_over, has_text = [], False
    for file in sorted(filter(Path.is_file, path.rglob("*"))):
        name = file.relative_to(path)
        if any(part.startswith(".") for part in name.parts):
            continue
        parts = iter(()) if _ABOUT_THE_DATA.fullmatch(file.name) else _file_parts(file, layouts)
        try:
            first = next(parts, None)
        except _NotText:
            first = None
        if first is None or (first.unit and not _is_data(first, layouts)):
            passed_over.append(str(name))
        else:
            has_text = True
            yield from itertools.chain([first], parts)
    if not has_text:
        others = f" It has {listed(passed_over)}." if passed_over else ""
        raise MlxqError(
            f"{path} holds no text, and no records in a layout that mlxq knows.{others}"
        )
    if passed_over:
        listener.warn(f"{path}: not read as text: {listed(passed_over)}.")


def _is_data(part: Part, layouts: Layouts) -> bool:
    value = parse_json(part.text, part.where)
    return isinstance(value, str) or layouts.is_record(value)


def _file_parts(path: Path, layouts: Layouts) -> Iterator[Part]:
    try:
        with path.open("rb") as raw:
            if raw.peek(4)[:4] == b"PAR1" or path.suffix.lower() == ".parquet":
                refuse_lfs_pointer(raw.peek(256)[:256].decode("latin-1"), path)
                for number, row in enumerate(parquet_rows(raw, path), 1):
                    yield Part(json.dumps(row, default=cell_text), path, "row", number)
                return
            is_gzip = raw.peek(2)[:2] == b"\x1f\x8b"
            stream: Any = io.BufferedReader(LimitedGzip(raw, path)) if is_gzip else raw
            yield from _text_parts(io.TextIOWrapper(stream, "utf-8-sig"), path, layouts)
    except (gzip.BadGzipFile, EOFError, zlib.error) as error:
        raise MlxqError(f"{path} is a damaged or cut-short gzip file.") from error
    except OSError as error:
        raise MlxqError(f"{path} cannot be read: {error.strerror}.") from error
    except UnicodeError as error:
        raise _NotText(
            f"{path} is not UTF-8 text. Save it as plain text, JSONL or CSV in UTF-8."
        ) from error


def _text_parts(file: TextIO, path: Path, layouts: Layouts) -> Iterator[Part]:
    head, is_json = file.read(_BLOCK), bool(_JSON_NAME.fullmatch(path.name))
    if "\0" in head:
        raise UnicodeError
    refuse_lfs_pointer(head, path)
    is_table = bool(_TABLE_NAME.fullmatch(path.name))
    # A spreadsheet's "tab-delimited text" is a .txt file.
    if is_table or (not is_json and re.match(r"[\w ]*\t[\w \t]+\n", head)):
        head += _bounded(file.readline(limits.TEXT_FILE_BYTES + 1), path)
        start = head[: 2 * _BLOCK]
        header = layouts.without_header(start) or find_header(start, layouts.is_record)
        if header and (is_table or (header.separator, header.row) == ("\t", 0)):
            yield from _table_rows(head, file, header, path)
            return
        if is_table:
            raise _NotText(
                f"{path} has no header with {layouts.columns}, over rows of its width. "
                f"It starts {head[:60]!r}."
            )
    if is_json or re.match(r"\s*(\[\s*)?\{", head):
        head += _bounded(file.readline(limits.TEXT_FILE_BYTES + 1), path)
        is_lines = is_json and not head.lstrip().startswith(("[", "{\n"))
        if is_lines or _starts_with_record(head, layouts):
            yield from _lines(head, file, path)
            return
    if is_json:  # one document, not one to a line
        value = parse_json(_bounded(head + file.read(limits.TEXT_FILE_BYTES), path), path)
        items = value if isinstance(value, list) and not is_record(value) else [value]
        yield from (Part(json.dumps(item), path, "item", n) for n, item in enumerate(items, 1))
        return
    blocks = itertools.chain([head], iter(lambda: file.read(_BLOCK), ""))
    yield from (Part(block, path) for block in blocks)


def _starts_with_record(head: str, layouts: Layouts) -> bool:
    try:
        return layouts.is_record(json.loads(head.lstrip().partition("\n")[0]))
    except (ValueError, RecursionError):
        return False


def _lines(head: str, file: TextIO, path: Path) -> Iterator[Part]:
    for number, line in enumerate(_all_lines(head, file, path), 1):
        if line := line.lstrip("\ufeff").strip():  # files joined with `cat` have a BOM each
            yield Part(line, path, "line", number)


def _table_rows(head: str, file: TextIO, header: Header, path: Path) -> Iterator[Part]:
    rows = csv_rows(_all_lines(head, file, path), header, path)
    return (Part(json.dumps(row), path, "line", number) for number, row in rows)


def _all_lines(head: str, file: TextIO, path: Path) -> Iterator[str]:
    rest = iter(lambda: _bounded(file.readline(limits.TEXT_FILE_BYTES + 1), path), "")
    return itertools.chain(io.StringIO(head), rest)


def _bounded(text: str, path: Path) -> str:
    if len(text) > limits.TEXT_FILE_BYTES:
        raise MlxqError(
            f"{path} has a line or value over the limit of {format_size(limits.TEXT_FILE_BYTES)}. "
            "Save it as JSONL, with one record to a line."
        )
    return text
