"""Chats in the layouts and containers that data sets come in."""

import gzip
import json

import pyarrow
import pytest
from pyarrow import parquet

from mlxq.errors import MlxqError
from mlxq.text.records import parse_record
from mlxq.text.scoring import scoring_text
from mlxq.text.user_file import read_user_file
from mlxq.text.windows import calibration_windows

TURNS = [("system", "Be brief."), ("user", "Add\n\n1 2"), ("assistant", "3")]
MESSAGES = [{"role": role, "content": text} for role, text in TURNS]
SYSTEM = {"system": "Be brief."}
SHAREGPT = [{"from": "Human", "value": "Add\n\n1 2"}, {"from": "gpt", "value": "3"}]
ROWS = [{"prompt": f"Question {n}", "response": f"Answer {n}"} for n in range(200)]
LINES = "".join(json.dumps(row) + "\n" for row in ROWS).encode()


@pytest.mark.parametrize(
    "record",
    [
        MESSAGES,
        {"conversation": MESSAGES},
        {"messages": json.dumps(MESSAGES)},
        SYSTEM | {"messages": MESSAGES},
        SYSTEM | {"messages": MESSAGES[1:]},
        SYSTEM | {"conversations": SHAREGPT},
        SYSTEM | {"conversations": SHAREGPT[:1], "chosen": SHAREGPT[1]},
        SYSTEM | {"conversations": {"from": ["human", "gpt"], "value": ["Add\n\n1 2", "3"]}},
        {"conversation": [SYSTEM | {"input": "Add\n\n1 2", "output": "3"}]},
        {"messages": MESSAGES[:2], "response": "3"},
        {"prompt": "Add\n\n1 2", "chosen": MESSAGES},
        {"chosen": MESSAGES},
        SYSTEM | {"question": "Add\n\n1 2", "answer": ["3", "three"], "history": ""},
        SYSTEM | {"Instruction": "Add", "Input": "1 2", "Output": "3"},
        SYSTEM | {"instruction": "Add\n\n1 2", "input": "", "output": "3"},
        SYSTEM | {"instruction": "Add", "context": "1 2", "response": "3"},
        SYSTEM | {"prompt": "Add\n\n1 2", "response": "3"},
        {"system_prompt": "Be brief.", "question": "Add\n\n1 2", "response": "3"},
    ],
)
@pytest.mark.parametrize(("name", "copies"), [("a.jsonl", 2), ("a.txt", 2), ("a.json", 1)])
def test_each_layout_gives_the_same_chat(record, name, copies, tmp_path, listener):
    (path := tmp_path / name).write_text(f"{json.dumps(record)}\n" * copies)
    chats = read_user_file(path, 100, listener).content
    assert [[(m["role"], m["content"]) for m in chat.messages] for chat in chats] == [
        TURNS
    ] * copies


def test_words_that_are_not_used_are_named(tmp_path, listener):
    record = {
        "text": "A story.",
        "conversation": "id-17",
        "instruction": "Sum up",
        "output": "A story.",
    }
    (path := tmp_path / "a.jsonl").write_text(json.dumps(record))
    assert read_user_file(path, 100, listener).content == ["A story."]
    assert listener.warnings == [f"{path}: the text under 'instruction' is not used."]


CALLING = [
    {"role": "user", "content": "Weather?"},
    {"role": "assistant", "content": [
        {"type": "thinking", "thinking": "I should look."},
        {"type": "tool_use", "id": "7", "name": "forecast", "input": {"city": "Oslo"}},
    ]},
    {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "7", "content": "Sleet"}]},
]  # fmt: skip


def test_tool_parts_become_calls_and_results():
    _, asking, result = parse_record(CALLING, "here").messages
    assert asking["content"] == "I should look."
    assert asking["tool_calls"][0]["function"] == {
        "name": "forecast",
        "arguments": {"city": "Oslo"},
    }
    assert result == {"role": "tool", "content": "Sleet", "tool_call_id": "7"}


def test_calls_that_a_template_ignores_are_kept_as_text(tmp_path, chat_tokenizer, listener):
    (path := tmp_path / "a.jsonl").write_text(f"{json.dumps(CALLING[:2])}\n" * 9)
    windows = calibration_windows(
        chat_tokenizer, read_user_file(path, 512, listener), 512, 512, listener
    )
    text = chat_tokenizer.decode(windows[0].tolist())
    assert "[assistant]I should look." in text
    assert "Oslo" in text
    assert ["in 9 chats" in warning for warning in listener.warnings] == [True]


def test_gzip_parquet_and_a_folder_read_as_plain_lines_do(tmp_path, listener):
    (tmp_path / "a.jsonl").write_bytes(LINES)
    (tmp_path / "a.JSONL.gz").write_bytes(gzip.compress(b"\xef\xbb\xbf" + LINES))
    (tmp_path / "a.json.gz").write_bytes(gzip.compress(json.dumps(ROWS, indent=1).encode()))
    parquet.write_table(pyarrow.Table.from_pylist(ROWS), tmp_path / "a.parquet")
    (folder := tmp_path / "set" / "data").mkdir(parents=True)
    for number, rows in enumerate((ROWS[:90], ROWS[90:])):
        parquet.write_table(pyarrow.Table.from_pylist(rows), folder / f"train-{number}.parquet")
    for name, data in {
        "README.md": b"About",
        ".DS_Store": b"\0",
        "meta.json": b'{"rows": 200}',
        "logo.png": b"\x89PNG\0",
    }.items():
        (folder.parent / name).write_bytes(data)
    names = ("a.jsonl", "a.JSONL.gz", "a.json.gz", "a.parquet", "set")
    first, *others = (read_user_file(tmp_path / name, 100, listener).content for name in names)
    assert len(first) == len(ROWS)
    assert others == [first] * 4
    assert listener.warnings == [
        f"{folder.parent}: not read as text: README.md, logo.png, meta.json."
    ]


@pytest.mark.parametrize(
    ("name", "data", "words"),
    [
        ("a.jsonl.gz", gzip.compress(LINES)[:-40], "cut-short gzip"),
        ("a.parquet", b"PAR1" + bytes(100), "cut-short Parquet"),
        ("a.parquet", b"version https://git-lfs.github.com/spec/v1\noid sha256:0\n", "LFS"),
    ],
    ids=["gzip", "parquet", "pointer"],
)
def test_a_damaged_container_is_refused(name, data, words, tmp_path, listener):
    (tmp_path / name).write_bytes(data)
    with pytest.raises(MlxqError, match=words):
        read_user_file(tmp_path / name, 100, listener)


def test_only_what_is_scored_of_a_large_text_is_tokenized(
    tmp_path, tokenizer, listener, monkeypatch
):
    (path := tmp_path / "a.txt").write_text("".join(f"{n:07} " for n in range(400_000)))
    encode, lengths = type(tokenizer).encode, []

    def counting(self, text, **options):
        lengths.append(len(text))
        return encode(self, text, **options)

    monkeypatch.setattr(type(tokenizer), "encode", counting)
    windows = scoring_text(tokenizer, read_user_file(path, 128, listener), 2, 64).windows
    assert [tokenizer.decode(window[:5].tolist()).strip()[:3] for window in windows] == [
        "000",
        "020",
    ]
    assert sum(lengths) < 2000
