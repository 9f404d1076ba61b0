"""Prompts on their way in, and text on its way out."""

import pytest
from hypothesis import given
from hypothesis import strategies as st
from mlx_lm.tokenizer_utils import load as stock_tokenizer
from tiny_checkpoints import EOS, update_json, write_tokenizer
from tiny_families import sentencepiece_model
from tiny_runners import BOS, TURN_END, add_chat_template
from transformers import AutoTokenizer

from mlxq.converters.tokenizers.conversion import convert_tokenizer
from mlxq.errors import MlxqError
from mlxq.runtime.prompts import encode_prompt
from mlxq.runtime.text_stream import Detokenizer, StopFilter
from mlxq.text.tokenizer import load_folder_tokenizer, load_tokenizer


@pytest.fixture(scope="module")
def chat_folder(tmp_path_factory):
    write_tokenizer(folder := tmp_path_factory.mktemp("chat"))
    return add_chat_template(folder)


@pytest.fixture(scope="module", params=["bytes", "sentencepiece"])
def tokenizer(request, chat_folder, tmp_path_factory):
    if request.param == "bytes":
        return load_folder_tokenizer(chat_folder, {})
    (file := tmp_path_factory.mktemp("pieces") / "tokenizer.model").write_bytes(
        sentencepiece_model()
    )
    return load_tokenizer(convert_tokenizer(file), {})


def streamed(tokenizer, ids, lead_in=()):
    detokenizer = Detokenizer(tokenizer, lead_in)
    return [*map(detokenizer.add, ids), detokenizer.finish()]


@given(st.lists(st.sampled_from(["the", " cat", " ", "\n", "👩‍👩‍👧", "你好", "é", " .", "🙂"])))
def test_pieces_are_whole_characters_and_add_up_to_the_text(tokenizer, words):
    ids = tokenizer.encode("".join(words), special_tokens=False)
    pieces = streamed(tokenizer, ids)
    assert "".join(pieces) == tokenizer.backend.decode(ids, clean_up_tokenization_spaces=False)
    assert "".join(pieces).strip() == "".join(words).strip()
    assert not any("\ufffd" in piece for piece in pieces)


def test_each_character_comes_as_soon_as_it_is_whole(tokenizer):
    pieces = streamed(tokenizer, tokenizer.encode("你🙂好", special_tokens=False))
    assert list(filter(None, pieces)) == ["你", "🙂", "好"]


def test_a_continuation_keeps_its_first_space(tokenizer):
    prompt = encode_prompt(tokenizer, "the cat", raw=True)
    rest = tokenizer.encode("the cat sat on 你")[len(prompt.ids) :]
    assert "".join(streamed(tokenizer, rest, prompt.lead_in)) == " sat on 你"


def test_a_stray_byte_after_a_character_does_not_stop_the_text(tokenizer):
    """tokenizers' own DecodeStream raises an error here."""
    whole, after = (tokenizer.encode(text, special_tokens=False) for text in ("你", "cat"))
    text = "".join(streamed(tokenizer, [*whole, whole[-1], *after]))
    assert text.startswith("你") and text.endswith("cat")


def test_a_character_that_is_cut_off_is_left_out(tokenizer):
    ids = tokenizer.encode("the 你好", special_tokens=False)
    assert "".join(streamed(tokenizer, ids[:-1])) == "the 你"


@given(
    st.lists(st.text("abc", max_size=3)),
    st.lists(st.text("abc", min_size=1, max_size=4), min_size=1, max_size=2),
)
def test_text_ends_before_a_stop_string_however_it_is_cut(pieces, stops):
    stop_filter, shown, seen = StopFilter(stops), "", ""
    for piece in pieces:
        shown, seen = shown + stop_filter.add(piece), seen + piece
        assert bool(stop_filter.stopped) == any(stop in seen for stop in stops)
        if stop_filter.stopped:
            assert shown == seen[: min(seen.find(stop) for stop in stops if stop in seen)]
            return
    assert shown + stop_filter.finish("") == seen


def test_a_chat_prompt_is_that_of_transformers_with_one_bos(chat_folder):
    messages = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Hi 🙂"}]
    expected = AutoTokenizer.from_pretrained(chat_folder).apply_chat_template(
        messages, add_generation_prompt=True
    )["input_ids"]
    prompt = encode_prompt(load_folder_tokenizer(chat_folder, {}), messages)
    assert prompt.ids == expected and prompt.ids.count(BOS) == 1
    assert prompt.stop_ids == {EOS, TURN_END}


@pytest.mark.parametrize("text", ["a", "<|extra_0|>a"])
def test_a_raw_prompt_has_one_bos(chat_folder, text):
    assert encode_prompt(load_folder_tokenizer(chat_folder, {}), text, raw=True).ids == [BOS, 97]


def test_stop_tokens_come_from_every_file_that_lists_some(tmp_path):
    write_tokenizer(tmp_path)
    (tmp_path / "generation_config.json").write_text('{"eos_token_id": [1, 2]}', "utf-8-sig")
    config = {"eos_token_id": 3, "text_config": {"eos_token_id": [4]}}
    assert load_folder_tokenizer(tmp_path, config).stop_ids == {EOS, 1, 2, 3, 4}
    with pytest.raises(MlxqError, match=r"config\.json: eos_token_id"):
        load_folder_tokenizer(tmp_path, {"eos_token_id": "</s>"})


def test_a_template_that_closes_a_turn_in_plain_text_adds_no_stop_token(tmp_path):
    write_tokenizer(tmp_path)
    add_chat_template(tmp_path, "{% for m in messages %}{{ m.content }}\n###{% endfor %}")
    assert encode_prompt(load_folder_tokenizer(tmp_path, {}), "Hi").stop_ids == {EOS}


def test_a_template_that_refuses_says_why(tmp_path):
    write_tokenizer(tmp_path)
    add_chat_template(tmp_path, "{{ raise_exception('No system role') }}")
    with pytest.raises(MlxqError, match=r"chat template of .* failed: No system role"):
        encode_prompt(load_folder_tokenizer(tmp_path, {}), "Hi")


def test_tokenizer_code_is_refused_unless_it_is_olmos_which_is_not_needed(tmp_path):
    write_tokenizer(tmp_path)
    (tmp_path / "own.py").write_text("raise SystemExit('it ran')")
    update_json(
        tmp_path / "tokenizer_config.json",
        tokenizer_class="OLMoTokenizer",
        auto_map={"AutoTokenizer": ["own.OLMoTokenizerFast", "own.OLMoTokenizerFast"]},
    )
    for model_type in ("olmo", "hf_olmo"):
        assert load_folder_tokenizer(tmp_path, {"model_type": model_type}).encode("ab") == [97, 98]
    update_json(tmp_path / "tokenizer_config.json", tokenizer_class="OwnTokenizer")
    with pytest.raises(MlxqError, match="--trust-remote-code"):
        load_folder_tokenizer(tmp_path, {"model_type": "own"})


def test_a_template_that_mlx_lm_keeps_as_python_renders_as_it_does_there(tmp_path):
    write_tokenizer(tmp_path)
    update_json(tmp_path / "tokenizer_config.json", chat_template_type="deepseek_v32")
    messages = [{"role": "user", "content": "Hi"}]
    expected = stock_tokenizer(tmp_path).apply_chat_template(
        messages, add_generation_prompt=True, enable_thinking=True
    )
    assert load_folder_tokenizer(tmp_path, {}).encode_chat(messages) == expected
