"""CSV and TSV as records, and the limits on compressed files."""

import csv
import gzip
import io
import json

import pyarrow
import pytest
from pyarrow import parquet

from mlxq.errors import MlxqError
from mlxq.listener import Listener
from mlxq.text.user_file import read_user_file

PAIRS = [
    {"prompt": f'Say "{n}", Zoë; | stop.', "completion": f"{n},\tyes.\nDone"} for n in range(9)
]
TEXTS = [{"text": f"One, two; {n}"} for n in range(9)]
CHATS = [{"messages": json.dumps([{"role": "user", "content": "Hi, you"}]), "text": None}]


@pytest.fixture
def read(tmp_path):
    def call(name, content):
        (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
        return read_user_file(tmp_path / name, 4096, Listener()).content

    return call


def table(rows, separator):
    writer = csv.DictWriter(text := io.StringIO(), rows[0], delimiter=separator)
    writer.writeheader()
    writer.writerows(rows)
    return text.getvalue()


@pytest.mark.parametrize("rows", [PAIRS, TEXTS, CHATS, [{"text": "long " * 40_000}]])
@pytest.mark.parametrize("separator", ",;\t|")
def test_a_table_gives_the_records_that_jsonl_does(read, rows, separator):
    expected, text = read("a.jsonl", "\n".join(map(json.dumps, rows))), table(rows, separator)
    for above in ("", "\ufeff", "Our chats, 2027\r\n\r\n", f"sep={separator}\r\n"):
        assert read("a.CSV", above + text + "\r\n") == expected
    assert read("a.tsv.gz", gzip.compress(text.encode())) == expected


def test_a_typed_or_pasted_table_reads_like_a_saved_one(read):
    typed = '```csv\nprompt, completion\na, "b, c"\nd, e\n```\n'
    assert read("a.csv", typed) == read("b.csv", 'prompt,completion\na,"b, c"\nd,e\n')


def test_a_spreadsheets_tabbed_txt_is_a_table_and_prose_is_not(read):
    assert read("a.txt", table(PAIRS, "\t")) == read("a.csv", table(PAIRS, ","))
    assert read("a.txt", prose := "Sound, text, light\nand, so, on") == prose


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("id,body\n1,a\n", "no header"),
        ("prompt,completion\na,b\nc,d,e\n", "line 3 .* more cells"),
        ('prompt,completion\na,b\nc,"d\ne,f\n', "line 3 .* cannot be read"),
        ("text,Text\na,b\n", "two columns"),
    ],
)
def test_a_doubtful_table_is_refused(read, text, cause):
    with pytest.raises(MlxqError, match=cause):
        read("a.csv", text)


def test_a_small_file_cannot_expand_without_limit(read):
    with pytest.raises(MlxqError, match="expands past"):
        read("a.json.gz", gzip.compress(b"[" + b"0," * 2**25))
    repeated = pyarrow.DictionaryArray.from_arrays([0] * 512, ["a" * 2**20])
    nested = pyarrow.ListArray.from_arrays([0, 512], repeated)
    for column in (repeated, nested, ["a" * 2**26]):
        options = {"compression": "zstd", "store_schema": False, "write_statistics": False}
        parquet.write_table(pyarrow.table({"text": column}), file := io.BytesIO(), **options)
        with pytest.raises(MlxqError, match="expands past"):
            read("a.parquet", file.getvalue())
