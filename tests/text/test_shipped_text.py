import json
from collections import Counter

import numpy as np
import pytest

from mlxq.text.records import Chat, render
from mlxq.text.scoring import scoring_text
from mlxq.text.shipped import CALIBRATION, HELD_OUT, even_mix, shipped_records
from mlxq.text.tokenizer import load_tokenizer
from mlxq.text.windows import calibration_windows, excerpt, joined


def texts(name, tokenizer):
    kinds = shipped_records(name).items()
    return {kind: [render(record, tokenizer) for record in records] for kind, records in kinds}


def phrases(name, tokenizer, words):
    """In how many records each run of that many words stands."""
    split = [text.split() for kind in texts(name, tokenizer).values() for text in kind]
    return Counter(
        phrase
        for text in split
        for phrase in {tuple(text[at : at + words]) for at in range(len(text) - words + 1)}
    )


def test_no_passage_is_repeated_or_shared_with_the_held_out_text(tokenizer):
    calibration = phrases(CALIBRATION, tokenizer, 8)
    assert len(calibration) > 64_000
    assert [phrase for phrase, count in calibration.items() if count > 1] == []
    assert calibration.keys() & phrases(HELD_OUT, tokenizer, 8).keys() == set()


@pytest.mark.parametrize(("wanted", "start"), [(6, 6), (50, 50), (50, 15), (100, 100)])
def test_any_budget_and_any_start_have_the_same_mix(tokenizer, wanted, start):
    """In percent of the whole text. Each token is replaced by its kind, to count them."""
    kinds, rendered = shipped_records(CALIBRATION), texts(CALIBRATION, tokenizer)
    tokens = {
        id(record): [kind] * len(text.encode())
        for kind in kinds
        for record, text in zip(kinds[kind], rendered[kind], strict=True)
    }
    whole = Counter(token for ids in tokens.values() for token in ids)
    mix = even_mix(
        kinds.values(), lambda r, most: tokens[id(r)][:most], whole.total() * wanted // 100
    )
    mix = mix[: whole.total() * start // 100]
    assert len(mix) == whole.total() * start // 100
    assert len(whole) == len(set(mix)) == 8
    for kind, count in Counter(mix).items():
        assert count / len(mix) == pytest.approx(whole[kind] / whole.total(), abs=0.05)
    assert 0.45 < mix.count("reference") / len(mix) < 0.62


def test_every_window_starts_with_the_only_bos(chat_tokenizer, listener):
    windows = calibration_windows(chat_tokenizer, None, 16_384, 512, listener)
    assert (windows.shape, windows.dtype, listener.warnings) == ((32, 512), np.int32, [])
    assert (windows[:, 0] == 256).all()
    assert (windows[:, 1:] != 256).all()
    assert "[assistant]" in chat_tokenizer.decode(windows[:, 1:].ravel().tolist())


def test_asking_for_more_than_there_is_warns_and_repeats_nothing(tokenizer, listener):
    windows = calibration_windows(tokenizer, None, 10**7, 512, listener)
    whole = sum(
        len(t.encode()) + 2 for kind in texts(CALIBRATION, tokenizer).values() for t in kind
    )
    assert whole - 512 < windows.size <= whole
    assert "--calibration FILE" in listener.warnings[0]


@pytest.mark.parametrize("count", [2, 4, 16])
def test_scoring_gives_each_kind_of_held_out_text_its_part(tokenizer, count):
    text, whole = scoring_text(tokenizer, None, count, 256), texts(HELD_OUT, tokenizer)
    parts = {kind: int(tokens.sum()) / (32 * count) for kind, tokens in text.kinds.items()}
    answers = {kind: parts.pop(kind) for kind in ("chat", "tools")}
    assert parts == {"prose": 3, "code": 1, "maths": 1, "languages": 1}
    assert all(0.5 < part < 1 for part in answers.values())
    for kind in parts:
        start = tokenizer.decode(text.windows.ravel()[text.kinds[kind]][:40].tolist())
        assert whole.get(kind, whole["reference"])[0].startswith(start)


def test_of_a_chat_only_the_answer_is_scored(chat_tokenizer):
    text = scoring_text(chat_tokenizer, None, 1, 4096)
    predicted = np.roll(text.windows.ravel(), -1)
    scored = chat_tokenizer.decode(predicted[text.kinds["chat"]].tolist())
    first = shipped_records(HELD_OUT)["chat"][0]
    assert scored.startswith(first.messages[first.first_answer]["content"])
    assert "[user]" not in scored and "[assistant]" not in scored
    assert "[assistant]" in chat_tokenizer.decode(predicted[~text.counted].tolist())


def test_a_long_prompt_leaves_room_for_the_answer(chat_tokenizer):
    turns = [("system", "Be good. " * 100), ("user", "Why?"), ("assistant", "Because. " * 100)]
    chat = Chat(tuple({"role": role, "content": words} for role, words in turns))
    ids, written = excerpt(chat, 128, chat_tokenizer, chat_tokenizer.opening_ids)
    assert len(ids) == 128 and written.start == 31
    assert "Why?" in chat_tokenizer.decode(ids[:32])
    assert chat_tokenizer.decode(ids[32:]).startswith("Because. Because.")


def test_a_tokenizer_that_knows_few_characters_gets_those(listener):
    model = {"type": "BPE", "vocab": {c: i for i, c in enumerate(" aeiost")}, "merges": []}
    files = {
        "tokenizer.json": {
            "version": "1.0",
            "added_tokens": [],
            "model": model | {"unk_token": "?"},
        },
        "tokenizer_config.json": {"tokenizer_class": "PreTrainedTokenizerFast"},
    }
    few = load_tokenizer({name: json.dumps(value).encode() for name, value in files.items()}, {})
    windows = calibration_windows(few, None, 256, 64, listener)
    assert windows.shape == (4, 64)
    assert set(windows.ravel()) == set(range(7))


def test_joined_windows_run_on_without_a_second_bos(chat_tokenizer, listener):
    windows = calibration_windows(chat_tokenizer, None, 6 * 64, 64, listener)
    longer = joined(windows, 1, 256)
    assert longer.shape == (2, 1 + 3 * 63)
    assert (longer[:, 0] == 256).all()
    assert longer[:, 1:].ravel().tolist() == windows[:, 1:].ravel().tolist()


def test_the_text_does_not_depend_on_the_day(chat_tokenizer, monkeypatch):
    monkeypatch.setattr(chat_tokenizer.backend, "chat_template", "{{ strftime_now('%F %T') }}")
    chat = next(r for kind in shipped_records(HELD_OUT).values() for r in kind if r != str(r))
    assert render(chat, chat_tokenizer) == "2026-12-30 00:00:00"
