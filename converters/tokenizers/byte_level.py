"""Byte-level BPE tokenizers, and the patterns by which each family cuts text into words."""

import re
from collections.abc import Mapping, Sequence

from tokenizers import Regex, Tokenizer, decoders, models, pre_tokenizers, processors

_ENDINGS = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_LEAD, _SPACES = r"[^\r\n\p{L}\p{N}]?", r"\s*[\r\n]+|\s+(?!\S)|\s+"
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"

GPT2_WORDS = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"

_VISIBLE = [*range(33, 127), *range(161, 173), *range(174, 256)]
_INVISIBLE = [byte for byte in range(256) if byte not in _VISIBLE]
# The character that stands for each byte in a byte-level vocabulary.
BYTE_CHARACTERS = [chr(b if b in _VISIBLE else 256 + _INVISIBLE.index(b)) for b in range(256)]


def plain_words(digits: int, letters: str = r"\p{L}") -> str:
    """Return Llama 3's pattern, with numbers cut into so many digits."""
    others = rf" ?[^\s{letters}\p{{N}}]+[\r\n]*"
    return rf"{_ENDINGS}|{_LEAD}[{letters}]+|\p{{N}}{{1,{digits}}}|{others}|{_SPACES}"


def cased_words(digits: int, with_endings: bool) -> str:
    """Return GPT-4o's pattern, in which a capital starts a word."""
    end = f"{_ENDINGS}?" if with_endings else ""
    words = f"{_LEAD}{_UPPER}*{_LOWER}+{end}|{_LEAD}{_UPPER}+{_LOWER}*{end}"
    return rf"{words}|\p{{N}}{{1,{digits}}}| ?[^\s\p{{L}}\p{{N}}]+[\r\n/]*|{_SPACES}"


def byte_level_tokenizer(
    vocabulary: Mapping[str, int],
    merges: Sequence[tuple[str, str]],
    patterns: Sequence[str],
    whole_words: bool,
) -> Tokenizer:
    """With `whole_words`, a word that is in the vocabulary is one token, whatever the merges."""
    tokenizer = Tokenizer(models.BPE(dict(vocabulary), list(merges), ignore_merges=whole_words))
    splits = [pre_tokenizers.Split(Regex(pattern), "isolated") for pattern in patterns]
    to_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence([*splits, to_bytes])
    tokenizer.decoder = decoders.ByteLevel()
    return tokenizer


def begin_with(tokenizer: Tokenizer, token: int) -> None:
    """Have the tokenizer put this token before each text."""
    text = str(tokenizer.id_to_token(token))
    name = text if re.fullmatch(r"<[\w|]+>", text) else "begin"  # a template cannot hold any text
    tokenizer.post_processor = processors.TemplateProcessing(
        single=f"{name} $A",
        pair=f"{name} $A {name} $B",
        special_tokens=[{"id": name, "ids": [token], "tokens": [text]}],
    )
