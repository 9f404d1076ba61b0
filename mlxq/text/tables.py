"""The rows of a CSV, TSV or Parquet file, each as the record that JSONL would hold."""

import base64
import csv
import io
import itertools
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from mlxq import limits
from mlxq.errors import MlxqError
from mlxq.text.chat_layouts import CHAT_KEYS, parsed_if_json
from mlxq.text.expansion import Expansion

_SEPARATORS = ",\t;|"
_TITLE_ROWS = 20  # that may stand above the header
# An empty cell in these means that the row has none, not an empty one.
_OPTIONAL = ("text", "image", "images", "tools", "functions", *CHAT_KEYS)
_PARQUET_ROWS = 64
_SMALL_PARQUET = 2**20  # bytes


class Header(NamedTuple):
    separator: str
    row: int  # how many stand above it; -1 if the table has none
    names: list[str]
    is_spaced: bool = False  # as typed by hand, with a space after each separator


def find_header(start: str, is_record: Callable[[Any], bool]) -> Header | None:
    """Return the widest header, in the `start` of a table, whose columns are a record's keys."""
    found = []
    for separator in _SEPARATORS:
        rows: list[list[str]] = []
        with suppress(csv.Error):  # reading the rows explains it
            rows.extend(csv.reader(io.StringIO(start), delimiter=separator, skipinitialspace=True))
        for place, row in enumerate(rows[: _TITLE_ROWS + 1]):
            names = [cell.strip(' "') for cell in row]
            widths = [len(below) for below in rows[place + 1 :] if any(below)]
            fitting = sum(width == len(names) for width in widths)
            if is_record(dict.fromkeys(names, "")) and 2 * fitting >= len(widths):
                header = Header(
                    separator, place, names, f"{separator} ".join(row) in start and len(row) > 1
                )
                found.append(((len(names), -place, fitting), header))
    return max(found, key=lambda each: each[0])[1] if found else None


def mmlu_header(start: str) -> Header | None:
    """Return the columns of MMLU's own files, which have no header, if `start` is of one."""
    for separator in _SEPARATORS:
        with suppress(csv.Error, StopIteration):
            row = [*map(str.strip, next(csv.reader(io.StringIO(start), delimiter=separator)))]
            if len(row) == 6 and row[-1] in [*"ABCD"] and row[2:] != [*"ABCD"]:
                return Header(separator, -1, ["question", *"ABCD", "answer"])
    return None


def csv_rows(lines: Iterable[str], header: Header, path: Path) -> Iterator[tuple[int, Any]]:
    """Yield each row below the header, with the number of its first line."""
    names = [name.lower() for name in header.names]
    if twice := [name for name in names if name and names.count(name) > 1]:
        raise MlxqError(f"{path} has two columns named {twice[0][:40]!r}.")
    csv.field_size_limit(max(csv.field_size_limit(), limits.TEXT_FILE_BYTES))
    reader = csv.reader(
        lines, delimiter=header.separator, skipinitialspace=header.is_spaced, strict=True
    )
    line = 1
    quote = "Put the cell in double quotes, and write each quote in it twice."
    try:
        for place, row in enumerate(reader):
            if (
                place > header.row
                and any(map(str.strip, row))
                and row not in (header.names, ["```"])
            ):
                if any(row[len(names) :]):
                    raise MlxqError(f"line {line} of {path} has more cells than columns. {quote}")
                cells = itertools.zip_longest(names, row[: len(names)], fillvalue="")
                yield line, {name: _cell(name, text) for name, text in cells if name}
            line = reader.line_num + 1
    except csv.Error as error:
        raise MlxqError(f"line {line} of {path} cannot be read: {error}. {quote}") from error


def _cell(name: str, text: str) -> Any:
    if not text and name in _OPTIONAL:
        return None
    return parsed_if_json(text) if name == "images" else text


def parquet_rows(file: io.BufferedReader, path: Path) -> Iterator[Any]:
    import pyarrow
    from pyarrow import parquet

    try:
        metadata = parquet.read_metadata(file)
        groups = [metadata.row_group(place) for place in range(metadata.num_row_groups)]
        chunks = [group.column(place) for group in groups for place in range(group.num_columns)]
        Expansion(path).add(sum(c.total_uncompressed_size + 8 * c.num_values for c in chunks))
        # One stored value may fill many cells. Kept as a dictionary, it is counted before it does.
        is_small, expansion = path.stat().st_size < _SMALL_PARQUET, Expansion(path)
        kept = sorted({chunk.path_in_schema for chunk in chunks}) if is_small else None
        largest = max((chunk.total_uncompressed_size for chunk in chunks), default=0)
        count = min(_PARQUET_ROWS, max(1, expansion.limit // max(1, largest)))
        table = parquet.ParquetFile(file, buffer_size=2**20, read_dictionary=kept)
        for place in range(len(groups)):
            for batch in table.iter_batches(count, row_groups=[place]):
                expansion.add(sum(map(_expanded_bytes, batch.columns)))
                yield from batch.to_pylist()
    except (pyarrow.ArrowException, OSError, ValueError, OverflowError) as error:
        raise MlxqError(f"{path} is a damaged or cut-short Parquet file, or a pipe.") from error


def cell_text(value: Any) -> str:
    """Return a value that JSON has no type for. Parquet holds a picture as its bytes."""
    is_bytes = isinstance(value, bytes)
    return f"data:image/*;base64,{base64.b64encode(value).decode()}" if is_bytes else str(value)


def _expanded_bytes(array: Any) -> int:
    from pyarrow import compute, types

    if types.is_dictionary(array.type):
        lengths = compute.binary_length(array.dictionary).take(array.indices)
        return int(compute.sum(lengths).as_py() or 0)
    if types.is_struct(array.type):
        return sum(map(_expanded_bytes, array.flatten()))
    return _expanded_bytes(array.values) if hasattr(array, "values") else int(array.nbytes)
