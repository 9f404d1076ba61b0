"""Any lone tokenizer file, as the tokenizer.json and tokenizer_config.json that mlx-lm loads."""

import json
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from tokenizers import Tokenizer, decoders, models

from mlxq.converters.tokenizers import scored_vocabulary, tekken, tiktoken
from mlxq.errors import MlxqError
from mlxq.files.textfiles import decode_text, parse_json, read_bytes

_END_OF_TURN = ("<|eom_id|>", "<|eot_id|>", "<|im_end|>", "<end_of_turn>", "<turn|>")
# A tokenizer.json alone does not say which of its special tokens has which role.
_USUAL_ROLES = {
    "bos_token": ("<|begin_of_text|>", "<s>", "<bos>"),
    "eos_token": ("<|end_of_text|>", "</s>", "<eos>", "<|endoftext|>"),
}


def convert_tokenizer(path: Path) -> dict[str, bytes]:
    """Return transformers' files for a SentencePiece, tiktoken, llama2.c or JSON tokenizer."""
    data = read_bytes(path)
    if scored_vocabulary.is_tokenizer_bin(data):
        return tokenizer_files(*scored_vocabulary.from_tokenizer_bin(data, path))
    if scored_vocabulary.is_sentencepiece(data):
        return tokenizer_files(*scored_vocabulary.from_sentencepiece(data, path))
    text = decode_text(data, path)
    if re.match(r"\s*[A-Za-z0-9+/]+=* +\d+\s", text):
        return tokenizer_files(*tiktoken.from_tiktoken(text, path))
    if re.match(r"\s*(\{|<|version https|$)", text):  # JSON, or a fault that parse_json names
        if tekken.is_tekken(value := parse_json(text, path)):
            return tokenizer_files(*tekken.from_tekken(value, path))
        tokenizer = _parse_tokenizer(text, path)
        return tokenizer_files(tokenizer, _usual_roles(tokenizer))
    raise MlxqError(f"{path} is not a SentencePiece, tiktoken, llama2.c or JSON tokenizer.")


def charset_tokenizer(charset: str) -> dict[str, bytes]:
    """A token for each character, and '?' for any other."""
    vocabulary = {character: token for token, character in enumerate(charset)}
    tokenizer = Tokenizer(models.BPE(vocabulary, [], unk_token="?" if "?" in charset else None))
    tokenizer.decoder = decoders.Fuse()
    return tokenizer_files(tokenizer, {})


def special_ids(files: Mapping[str, bytes], more_ends: Sequence[str] = ()) -> dict[str, Any]:
    """The config's `bos_token_id` and `eos_token_id` (a list), where the tokenizer names them."""
    if not {"tokenizer.json", "tokenizer_config.json"} <= files.keys():
        return {}
    tokenizer = load_tokenizer_json(files)
    name = "tokenizer_config.json"
    roles = parse_json(decode_text(files[name], name), name)

    def ids(*tokens: Any) -> list[int]:
        texts = [token.get("content") if isinstance(token, dict) else token for token in tokens]
        valid = [text.encode(errors="replace").decode() for text in texts if isinstance(text, str)]
        found = [tokenizer.token_to_id(text) for text in valid]
        return sorted({token for token in found if token is not None})

    begin, ends = (
        ids(roles.get("bos_token")),
        ids(roles.get("eos_token"), *_END_OF_TURN, *more_ends),
    )
    return ({"bos_token_id": begin[0]} if begin else {}) | ({"eos_token_id": ends} if ends else {})


def load_tokenizer_json(files: Mapping[str, bytes]) -> Tokenizer:
    name = "tokenizer.json"
    return _parse_tokenizer(decode_text(files[name], name), name)


def _usual_roles(tokenizer: Tokenizer) -> dict[str, str]:
    added = {token.content for token in tokenizer.get_added_tokens_decoder().values()}
    return {
        role: token
        for role, tokens in _USUAL_ROLES.items()
        for token in reversed(tokens)
        if token in added
    }


def _parse_tokenizer(text: str, name: Path | str) -> Tokenizer:
    try:
        return Tokenizer.from_str(text)
    except Exception as error:  # the library raises no narrower type
        raise MlxqError(f"{name} is not a valid tokenizer: {error}.") from error


def tokenizer_files(tokenizer: Tokenizer, roles: Mapping[str, str]) -> dict[str, bytes]:
    config = {
        "tokenizer_class": "PreTrainedTokenizerFast",
        "clean_up_tokenization_spaces": False,
        **roles,
    }
    return {
        "tokenizer.json": tokenizer.to_str().encode(),
        "tokenizer_config.json": json.dumps(config, indent=2).encode(),
    }
