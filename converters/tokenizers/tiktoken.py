"""Llama 3's tokenizer.model: tiktoken's text format, and the special tokens that it leaves out."""

import base64
from pathlib import Path

from tokenizers import Regex, Tokenizer, decoders, models, pre_tokenizers, processors

from mlxq.converters.tokenizers.merges import merges_by_rank
from mlxq.errors import MlxqError

_WORDS = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}"
    r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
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

_VISIBLE = [*range(33, 127), *range(161, 173), *range(174, 256)]
_INVISIBLE = [byte for byte in range(256) if byte not in _VISIBLE]
# The character that stands for each byte in a byte-level vocabulary.
BYTE_CHARACTERS = [chr(b if b in _VISIBLE else 256 + _INVISIBLE.index(b)) for b in range(256)]


def from_tiktoken(text: str, path: Path) -> tuple[Tokenizer, dict[str, str]]:
    """The tokenizer, and its special tokens by role."""
    ranks = _read_ranks(text, path)
    tokenizer = Tokenizer(models.BPE(ranks, merges_by_rank(ranks, path), ignore_merges=True))
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence(
        [
            pre_tokenizers.Split(Regex(_WORDS), "isolated"),
            pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False),
        ]
    )
    tokenizer.decoder = decoders.ByteLevel()
    reserved = (f"<|reserved_special_token_{n}|>" for n in range(_SPECIAL_COUNT))
    specials = [_NAMED_SPECIALS.get(n) or next(reserved) for n in range(_SPECIAL_COUNT)]
    tokenizer.add_special_tokens(specials)
    begin, end = specials[:2]
    tokenizer.post_processor = processors.TemplateProcessing(
        single=f"{begin} $A", pair=f"{begin} $A {begin} $B", special_tokens=[(begin, len(ranks))]
    )
    return tokenizer, {"bos_token": begin, "eos_token": end}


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
