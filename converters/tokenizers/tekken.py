"""Mistral's tekken.json: byte-level pieces by rank, after a range of special tokens."""

from pathlib import Path
from typing import Annotated, Any

import msgspec
from tokenizers import Tokenizer

from mlxq.converters.tokenizers.byte_level import (
    BYTE_CHARACTERS,
    begin_with,
    byte_level_tokenizer,
)
from mlxq.converters.tokenizers.merges import MAX_PIECES, merges_by_rank
from mlxq.errors import MlxqError

FILE = "tekken.json"
# Those of the first releases, whose files do not list them.
_FIRST_SPECIALS = (
    *("<unk>", "<s>", "</s>", "[INST]", "[/INST]", "[AVAILABLE_TOOLS]", "[/AVAILABLE_TOOLS]"),
    *("[TOOL_RESULTS]", "[/TOOL_RESULTS]", "[TOOL_CALLS]", "[IMG]", "<pad>", "[IMG_BREAK]"),
    *("[IMG_END]", "[PREFIX]", "[MIDDLE]", "[SUFFIX]", "[SYSTEM_PROMPT]", "[/SYSTEM_PROMPT]"),
    "[TOOL_CONTENT]",
)
_Size = Annotated[int, msgspec.Meta(ge=3, le=MAX_PIECES)]


class _Config(msgspec.Struct):
    pattern: Annotated[str, msgspec.Meta(max_length=1000)]
    default_vocab_size: _Size
    default_num_special_tokens: _Size


class _Piece(msgspec.Struct):
    rank: int
    token_bytes: bytes


class _Special(msgspec.Struct):
    rank: int
    token_str: str


class _Tekken(msgspec.Struct):
    config: _Config
    vocab: list[_Piece]
    special_tokens: list[_Special] | None = None


def is_tekken(value: Any) -> bool:
    return isinstance(value, dict) and "model" not in value and {"config", "vocab"} <= value.keys()


def from_tekken(value: Any, path: Path) -> tuple[Tokenizer, dict[str, str]]:
    """The tokenizer, and its special tokens by role."""
    try:
        stated = msgspec.convert(value, _Tekken)
    except (msgspec.ValidationError, UnicodeError) as error:
        raise MlxqError(f"{path} is not a valid tekken tokenizer: {error}.") from None
    size, first = stated.config.default_vocab_size, stated.config.default_num_special_tokens
    named = {special.rank: special.token_str for special in stated.special_tokens or ()}
    named = named or dict(enumerate(_FIRST_SPECIALS))
    specials = [named.get(token, f"<SPECIAL_{token}>") for token in range(first)]
    ranks = {
        "".join(BYTE_CHARACTERS[byte] for byte in piece.token_bytes): piece.rank
        for piece in stated.vocab
        if piece.rank < size - first
    }
    vocabulary = {text: token for token, text in enumerate(specials)}
    vocabulary |= {text: first + rank for text, rank in ranks.items()}
    if sorted(vocabulary.values()) != list(range(size)) or ranks.keys() < set(BYTE_CHARACTERS):
        raise MlxqError(f"{path} is damaged: its ranks have gaps or repeats.")
    merges = merges_by_rank(ranks, path)
    try:
        tokenizer = byte_level_tokenizer(vocabulary, merges, [stated.config.pattern], True)
        tokenizer.add_special_tokens(specials)
    except Exception as error:  # the library raises no narrower type
        raise MlxqError(f"{path} is not a valid tekken tokenizer: {error}.") from error
    begin_with(tokenizer, 1)
    return tokenizer, {"unk_token": specials[0], "bos_token": specials[1], "eos_token": specials[2]}
