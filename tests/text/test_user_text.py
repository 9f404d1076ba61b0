import json

import numpy as np
import pytest

from mlxq.errors import MlxqError
from mlxq.listener import Listener
from mlxq.text.scoring import scoring_text
from mlxq.text.user_file import read_user_file
from mlxq.text.windows import calibration_windows

PROSE = "".join(f"Line {number} of Zoë's text.\n" for number in range(400))
TURNS = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Yo"}]


def jsonl(rows):
    return "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in rows)


@pytest.fixture
def seen(tmp_path, listener, tokenizer):
    """The text that calibration gets from a file with this content."""

    def call(content, name="text.jsonl", tokens=4096, by=tokenizer):
        path = tmp_path / name
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        text = read_user_file(path, tokens, Listener())
        return by.decode(calibration_windows(by, text, tokens, 512, listener).ravel().tolist())

    return call


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig"])
@pytest.mark.parametrize("newline", ["\r\n", "\r"])
def test_a_file_reads_the_same_however_it_was_saved(seen, encoding, newline):
    records = jsonl({"text": line} for line in PROSE.splitlines())
    for name, text in (("a.txt", PROSE), ("a.JSONL", records)):
        assert seen(text.replace("\n", newline).encode(encoding), name) == seen(text, name)


@pytest.mark.parametrize(
    ("content", "name"),
    [
        ('\n{"text": "one"}\n\n  \n{"text": "two"}', "a.jsonl"),
        ('{"text": "one"}\n{"text": "two"}\n', "a.txt"),
        ('{"Text": "one"}\n\ufeff{"text": "two", "messages": null}\n', "a.jsonl"),
        ('{"text": "one"}\n{"text": null}\n{"text": ""}\n{"text": "two"}', "a.jsonl"),
        ('"one"\n"two"\n', "a.ndjson"),
        ('[\n {"text": "one"},\n {"text": "two"}\n]', "a.json"),
    ],
)
def test_forms_of_records(seen, content, name):
    assert seen(content, name) == "one\n\ntwo"


def test_text_that_only_looks_like_json_is_text(seen):
    assert seen("{ int x; }\nmore", "a.txt") == "{ int x; }\nmore"


def test_chats_go_through_the_template_or_else_are_plain(seen, chat_tokenizer):
    parts = [{"role": "user", "content": [{"type": "text", "text": "Hi"}]}, TURNS[1]]
    for row in ({"messages": TURNS}, {"messages": parts}, {"prompt": "Hi", "completion": "Yo"}):
        assert seen(jsonl([row]), by=chat_tokenizer) == "<|endoftext|>[user]Hi[assistant]Yo"
        assert seen(jsonl([row])) == "User: Hi\nAssistant: Yo"
    refused = {"messages": [{"role": "tool", "content": "42"}]}
    assert seen(jsonl([refused]), by=chat_tokenizer) == "<|endoftext|>Tool: 42"


def test_calibration_samples_the_whole_file(seen, listener):
    text = seen("".join(letter * 9 + " " for letter in "abcd" for _ in range(999)), "a.txt", 2048)
    assert [set(text[at : at + 512]) for at in range(0, 2048, 512)] == [{c, " "} for c in "abcd"]
    assert listener.warnings == []


def test_a_short_file_is_used_once_with_a_warning(seen, listener):
    assert seen("Too short.", "a.txt") == "Too short."
    assert "only 10 of the 4,096 tokens" in listener.warnings[0]


@pytest.mark.parametrize("size", [257, 464, 465, 1000, 1021])
def test_a_short_file_gives_every_token(tmp_path, chat_tokenizer, listener, size):
    text = PROSE.replace("ë", "e").replace("\n", "_").replace(" ", "_")[:size]
    (path := tmp_path / "a.txt").write_text(text)
    file = read_user_file(path, 4096, listener)
    windows = calibration_windows(chat_tokenizer, file, 4096, 256, listener)
    assert (windows.dtype, set(windows[:, 0])) == (np.int32, {256})
    covered = 0
    for row in windows[:, 1:].tolist():
        start = text.index(piece := chat_tokenizer.decode(row))
        assert covered - 1 <= start <= covered
        covered = start + len(piece)
    assert covered == size


def test_a_switch_given_as_text_is_what_it_says(chat_tokenizer):
    template = "{{ enable_thinking is false }} {{ 'on' if brief else 'off' }} {{ effort }}"

    def render(value):
        settings = {"enable_thinking": value, "brief": "False", "effort": "off"}
        return chat_tokenizer.render_chat(TURNS, options=settings | {"chat_template": template})

    assert {render(value) for value in (False, "false", "False", "no", 0)} == {"True off off"}
    assert render("true") == "False off off"
    with pytest.raises(MlxqError, match="true or false"):
        render("never")


def test_a_large_file_is_thinned_evenly(tmp_path):
    path = tmp_path / "a.txt"
    path.write_text("".join(letter * 2**19 for letter in "abcd"))
    kept = read_user_file(path, 100, Listener(), 2**19).content
    assert [kept.count(letter) for letter in "abcd"] == [2**17] * 4


def test_plain_text_is_scored_in_evenly_spaced_windows_with_no_bos(tmp_path, chat_tokenizer):
    path, data = tmp_path / "a.txt", f"\n {PROSE}".encode()
    path.write_bytes(data)
    starts = np.linspace(0, len(data) - 64, 5).astype(int)
    expected = [list(data[start : start + 64]) for start in starts]
    assert (
        scoring_text(chat_tokenizer, read_user_file(path, 320, Listener()), 5, 64).windows.tolist()
        == expected
    )


@pytest.mark.parametrize(
    ("content", "name", "cause"),
    [
        ("", "a.txt", "has no text"),
        (" \n\n", "a.jsonl", "has no text"),
        ('{"text": "a"}\n\n{"text": "b"\n', "a.jsonl", "line 3 of .* is not valid JSON"),
        ('{"body": "a"}\n', "a.jsonl", "line 1 of .* It has 'body'"),
        ('{"text": 3}\n', "a.jsonl", "must be a string"),
        ('{"messages": ["a"]}\n', "a.jsonl", '"role" and "content"'),
        ("[" * 100_000, "a.json", "nested deeper"),
        ("café".encode("cp1252"), "a.txt", "not UTF-8"),
        ("text".encode("utf-16"), "a.txt", "not UTF-8"),
        ("text".encode("utf-16-le"), "a.txt", "not UTF-8"),
        (b"PAR1\x15\x04\0\0\0", "a.bin", "damaged or cut-short Parquet"),
        ("version https://git-lfs.github.com/spec/v1\noid sha256:0\n", "a.txt", "LFS pointer"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_a_bad_file_is_refused_by_name(seen, content, name, cause):
    with pytest.raises(MlxqError, match=cause) as refusal:
        seen(content, name)
    assert name in str(refusal.value)


def test_half_of_an_emoji_in_json_spoils_nothing_else(seen):
    assert seen('{"text": "cut \\ud83d off"}') == "cut  off"


def test_a_missing_file_or_an_empty_folder_is_refused(tmp_path):
    for path, words in ((tmp_path, "holds no text"), (tmp_path / "gone.txt", "cannot be read")):
        with pytest.raises(MlxqError, match=words):
            read_user_file(path, 64, Listener())


def test_chats_about_pictures_outlast_the_thinning(tmp_path):
    inline = [{"image": f"data:,{n}" + "x" * 2**17, "messages": TURNS} for n in range(40)]
    rows = [{"text": "word " * 200}] * 5001 + inline + [{"Image": "a.png", "text": "A cat."}]
    (path := tmp_path / "a.jsonl").write_text(jsonl(rows))
    text = read_user_file(path, 64, Listener())
    assert len(text.content) < 2000 and len(text.picture_chats) == 41
    caption = text.picture_chats[-1]
    assert caption.pictures == ((0, "a.png"),) and caption.messages[1]["content"] == "A cat."


def test_a_role_reads_the_same_in_any_letter_case(seen, chat_tokenizer):
    shouted = [turn | {"role": turn["role"].upper()} for turn in TURNS]
    found = [seen(jsonl([{"messages": turns}]), by=chat_tokenizer) for turns in (shouted, TURNS)]
    assert found[0] == found[1]
