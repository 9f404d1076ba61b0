import json

import pytest
import sentencepiece
import tiktoken
import tiny_families as tiny
from hypothesis import given
from hypothesis import strategies as st
from sentencepiece import sentencepiece_model_pb2

from mlxq.converters.tokenizers.conversion import (
    convert_tokenizer,
    load_tokenizer_json,
    special_ids,
)
from mlxq.errors import MlxqError
from mlxq.export.tokenizer_bin import tokenizer_bin

LLAMA_3_WORDS = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*"
    r"|\s*[\r\n]+|\s+(?!\S)|\s+"
)
PARTS = [
    "the",
    " ",
    "  ",
    "cat",
    " sat",
    "little",
    "\n",
    "\t",
    "é",
    "你",
    "🙂",
    "1234",
    "'s",
    "ﬁ",
    ".",
]
TEXTS = st.lists(st.sampled_from(PARTS), max_size=12).map("".join)
SENTENCEPIECE = {
    "llama": {},
    "no prefix": {"add_dummy_prefix": False},
    "normalizing": {"remove_extra_whitespaces": True, "normalization_rule_name": "nmt_nfkc"},
    "unigram": {"model_type": "unigram"},
}


def converted(folder, data):
    (folder / "tokenizer").write_bytes(data)
    return convert_tokenizer(folder / "tokenizer")


def assert_encodes_as(files, reference):
    tokenizer = load_tokenizer_json(files)

    @given(TEXTS)
    def check(text):
        ids = tokenizer.encode(text, add_special_tokens=False).ids
        assert ids == reference.encode(text)
        assert tokenizer.decode(ids) == reference.decode(ids)

    check()


@pytest.mark.parametrize("options", SENTENCEPIECE.values(), ids=SENTENCEPIECE)
def test_sentencepiece(tmp_path, options):
    model = tiny.sentencepiece_model(**options)
    files = converted(tmp_path, model)
    assert_encodes_as(files, sentencepiece.SentencePieceProcessor(model_proto=model))
    assert special_ids(files) == {"bos_token_id": 1, "eos_token_id": [2]}
    assert load_tokenizer_json(files).encode("").ids == [1]


def test_tokenizer_bin_in_and_out(tmp_path):
    files = converted(tmp_path, tiny.tokenizer_bin())
    reference = sentencepiece.SentencePieceProcessor(model_proto=tiny.sentencepiece_model())
    assert_encodes_as(files, reference)
    assert tokenizer_bin(files, len(reference)) == tiny.tokenizer_bin()


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig"])
def test_tiktoken(tmp_path, encoding):
    text = tiny.tiktoken_model().decode()
    text = text if encoding == "utf-8" else text.replace("\n", "\r\n") + "\r\n"
    reference = tiktoken.Encoding(
        "tiny", pat_str=LLAMA_3_WORDS, mergeable_ranks=tiny.tiktoken_ranks(), special_tokens={}
    )
    assert_encodes_as(converted(tmp_path, text.encode(encoding)), reference)


def _sentencepiece_with(change, **options):
    model = sentencepiece_model_pb2.ModelProto.FromString(tiny.sentencepiece_model(**options))
    change(model)
    return model.SerializeToString()


def _cut_table(model):
    model.normalizer_spec.precompiled_charsmap = (
        model.normalizer_spec.precompiled_charsmap[:-1] + b"\xff"
    )


FAULTS = {
    "empty": (lambda: b"", "is empty"),
    "web page": (lambda: b"<!DOCTYPE html><p>404</p>", "is a web page"),
    "LFS pointer": (lambda: b"version https://git-lfs.github.com/spec/v1\n", "Git LFS"),
    "cut bin": (lambda: tiny.tokenizer_bin()[:-1], "cut short"),
    "cut SentencePiece": (lambda: tiny.sentencepiece_model()[:3000], "cut-short"),
    "no unknown piece": (lambda: _sentencepiece_with(lambda m: m.pieces.pop(0)), "damaged"),
    "broken table": (
        lambda: _sentencepiece_with(_cut_table, **SENTENCEPIECE["normalizing"]),
        "damaged",
    ),
    "cut tiktoken": (lambda: tiny.tiktoken_model()[:700], "tokenizer"),
    "tiktoken gap": (lambda: tiny.tiktoken_model() + b"eHl6 999\n", "gaps"),
    "other JSON": (lambda: json.dumps({"a": 1}).encode(), "not a valid tokenizer"),
}


@pytest.mark.parametrize(("make", "message"), FAULTS.values(), ids=FAULTS)
def test_faults_name_the_file(tmp_path, make, message):
    with pytest.raises(MlxqError, match=message) as caught:
        converted(tmp_path, make())
    assert str(tmp_path / "tokenizer") in str(caught.value)
