"""The tokenizer that a GGUF file describes under `tokenizer.ggml`."""

import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import msgspec
from tokenizers import AddedToken, Tokenizer, models, normalizers

from mlxq.converters.tokenizers import byte_level, scored_vocabulary
from mlxq.converters.tokenizers.byte_level import GPT2_WORDS, cased_words, plain_words
from mlxq.converters.tokenizers.scored_vocabulary import ADDED, NORMAL, Piece
from mlxq.errors import MlxqError

_PREFIX = "tokenizer.ggml."
_LLAMA_3, _TEKKEN = ("llama3", "llama-v3", "llama-bpe", "falcon3"), ("tekken", "pixtral")
_QWEN = ("qwen2", "deepseek-r1-qwen")
# A file holds only the name of its way of cutting text into words.
_PATTERNS = {
    **dict.fromkeys((*_LLAMA_3, "dbrx", "smaug-bpe"), (plain_words(3),)),
    **dict.fromkeys(_QWEN, (plain_words(1),)),
    "qwen35": (plain_words(1, r"\p{L}\p{M}"),),
    **dict.fromkeys(_TEKKEN, (cased_words(1, with_endings=False),)),
    **dict.fromkeys(("gpt-4o", "llama4"), (cased_words(3, with_endings=True),)),
    **dict.fromkeys(("gpt-2", "phi-2"), (GPT2_WORDS,)),
    **dict.fromkeys(("smollm", "starcoder", "refact"), (r"\p{N}", GPT2_WORDS)),
}
_PLAIN_IN_PHI = ("<unk>", "<s>", "<|endoftext|>")
_REMEDY = "Give the original model's with --tokenizer HUB_ID or FOLDER."


class _Vocabulary(msgspec.Struct):
    model: str
    tokens: list[str]
    pre: str = "default"
    token_type: list[int] = []
    scores: list[float] = []
    merges: list[str] = []
    bos_token_id: int = -1
    eos_token_id: int = -1
    padding_token_id: int = -1
    add_bos_token: bool | None = None
    add_space_prefix: bool | None = None


def from_gguf(metadata: Mapping[str, Any], file: Path) -> tuple[Tokenizer, dict[str, str]]:
    """The tokenizer, and its special tokens by role."""
    given = {k.removeprefix(_PREFIX): v for k, v in metadata.items() if k.startswith(_PREFIX)}
    try:
        stated = msgspec.convert(given, _Vocabulary)
    except msgspec.ValidationError as error:
        raise MlxqError(f"{file} has no valid tokenizer: {error}. {_REMEDY}") from None
    count = len(stated.tokens)
    kinds, scores = stated.token_type or [NORMAL] * count, stated.scores or [0.0] * count
    if not count == len(kinds) == len(scores) or not all(map(math.isfinite, scores)):
        raise MlxqError(f"{file} is damaged: its tokens, types and scores do not fit each other.")
    if len(set(scores)) == 1:  # written from a tokenizer.json, which has its pieces in order
        scores = [-float(token) for token in range(count)]
    pieces = [Piece(*each) for each in zip(stated.tokens, scores, kinds, strict=True)]
    try:
        tokenizer = _tokenizer(stated, pieces, file)
    except MlxqError:
        raise
    except Exception as error:  # the library raises no narrower type
        raise MlxqError(f"{file} has no valid tokenizer: {error}. {_REMEDY}") from error
    if stated.model == "llama" and metadata.get("general.architecture") in ("phi3", "phimoe"):
        # No file says so, but Phi-3's marks of a turn swallow the white space after them.
        marks = (p.text for p in pieces if p.kind in ADDED and p.text not in _PLAIN_IN_PHI)
        tokenizer.add_special_tokens(
            [AddedToken(text, rstrip=True, normalized=False) for text in marks]
        )
    begins = stated.model != "gpt2" or stated.pre in (*_LLAMA_3, *_TEKKEN)
    begins = begins if stated.add_bos_token is None else stated.add_bos_token
    if begins and 0 <= stated.bos_token_id < count and tokenizer.id_to_token(stated.bos_token_id):
        byte_level.begin_with(tokenizer, stated.bos_token_id)
    roles = {
        "bos_token": stated.bos_token_id,
        "eos_token": stated.eos_token_id,
        "pad_token": stated.padding_token_id,
    }
    return tokenizer, {role: stated.tokens[n] for role, n in roles.items() if 0 <= n < count}


def _tokenizer(stated: _Vocabulary, pieces: list[Piece], file: Path) -> Tokenizer:
    if stated.model == "llama":
        model = scored_vocabulary.bpe(pieces, file)
        return scored_vocabulary.assemble(model, pieces, [], stated.add_space_prefix is not False)
    vocabulary = {text: token for token, text in reversed(list(enumerate(stated.tokens)))}
    merges = [(merge[: (cut := merge.find(" ", 1))], merge[cut + 1 :]) for merge in stated.merges]
    if any(
        text not in vocabulary for left, right in merges for text in (left, right, left + right)
    ):
        raise MlxqError(f"{file} is damaged: it merges pieces that it lacks. {_REMEDY}")
    if stated.model == "gemma4":
        model = models.BPE(vocabulary, merges, byte_fallback=True)
        return scored_vocabulary.assemble(model, pieces, [], dummy_prefix=False)
    if stated.model != "gpt2" or stated.pre not in _PATTERNS:
        kind = stated.pre if stated.model == "gpt2" else stated.model
        raise MlxqError(f"{file} has a tokenizer that mlxq does not know, {kind[:40]!r}. {_REMEDY}")
    whole_words = stated.pre in (*_LLAMA_3, *_TEKKEN)
    tokenizer = byte_level.byte_level_tokenizer(
        vocabulary, merges, _PATTERNS[stated.pre], whole_words
    )
    if stated.pre in (*_QWEN, "qwen35"):
        tokenizer.normalizer = normalizers.NFC()
    scored_vocabulary.add_whole_pieces(tokenizer, pieces)
    return tokenizer
