"""Llama 3's tokenizer.model: tiktoken's text format, and the special tokens that it leaves out."""

import base64
from pathlib import Path

from tokenizers import Tokenizer

from mlxq.converters.tokenizers.byte_level import (
    BYTE_CHARACTERS,
    begin_with,
    byte_level_tokenizer,
    plain_words,
)
from mlxq.converters.tokenizers.merges import merges_by_rank
from mlxq.errors import MlxqError

_SPECIAL_COUNT = 256
_NAMED_SPECIALS = {
    0: "<|begin_of_text|>",
    1: "<|end_of_text|>",
    4: "<|finetune_right_pad_id|>",
    6: "<|start_header_id|>",
    7: "<|end_header_id|>",
    8: "<|eom_id|>",
    9: "<|eot_id|>",
    10: "<|python_tag|>",
}


def from_tiktoken(text: str, path: Path) -> tuple[Tokenizer, dict[str, str]]:
    """The tokenizer, and its special tokens by role."""
    ranks = _read_ranks(text, path)
    tokenizer = byte_level_tokenizer(ranks, merges_by_rank(ranks, path), [plain_words(3)], True)
    reserved = (f"<|reserved_special_token_{n}|>" for n in range(_SPECIAL_COUNT))
    specials = [_NAMED_SPECIALS.get(n) or next(reserved) for n in range(_SPECIAL_COUNT)]
    tokenizer.add_special_tokens(specials)
    begin_with(tokenizer, len(ranks))
    return tokenizer, {"bos_token": specials[0], "eos_token": specials[1]}


def _read_ranks(text: str, path: Path) -> dict[str, int]:
    ranks: dict[str, int] = {}
    for number, line in enumerate(text.split("\n"), 1):
        if not line.strip():
            continue
        try:
            encoded, rank = line.split()
            piece = "".join(BYTE_CHARACTERS[b] for b in base64.b64decode(encoded, validate=True))
            ranks[piece] = int(rank)
        except ValueError as error:
            raise MlxqError(f"{path} line {number} is not a base64 token and a rank.") from error
    if sorted(ranks.values()) != list(range(len(ranks))):
        raise MlxqError(f"{path} is damaged: its ranks have gaps or repeats.")
    if not ranks.keys() >= set(BYTE_CHARACTERS):
        raise MlxqError(f"{path} is cut short: it lacks a token for some of the 256 bytes.")
    return ranks
