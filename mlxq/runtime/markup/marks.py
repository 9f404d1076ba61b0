"""Tells a model's special tokens from the same characters in ordinary tokens.

Each special token is held as one lone surrogate, which no decoded text can contain.
"""

import functools
from collections.abc import Iterable, Mapping

import regex

END = "\udfff"  # stands for the token that ends an answer
SURROGATES = "\ud800-\udfff"
GAP = r"\s{0,16}"  # bounded, as an open pattern is tried again at every token

_WORD = rf"[^\s<>\"(){{}}\[\]{SURROGATES}]{{1,256}}"
_PLACEHOLDERS = {
    "name": rf"(?P<name>{_WORD})",
    "key": rf"(?P<key>[^\n<>\"/{SURROGATES}][^\n<>\"{SURROGATES}]{{0,255}})",
    "id": _WORD,
    "index": r"\d{1,9}",
    "type": r"(?P<type>\w{1,16})",
    "is_string": r"(?P<type>true|false)",
    "any": r"[^\n]{0,80}?",
}
_PIECES = regex.compile(rf"\$\{{?({'|'.join(_PLACEHOLDERS)})\}}?|(\s+)|([^\s$]+|\$)")
_BETWEEN_TAGS = regex.compile(
    rf"(?<=[>{SURROGATES}])(?=[<\[{{{SURROGATES}])|(?<=\$name)(?=[<{SURROGATES}])"
)


class Marks:
    def __init__(self, added_tokens: Mapping[int, str], texts: Iterable[str]) -> None:
        """Take as marks those of a tokenizer's `added_tokens` that occur in `texts`."""
        declared = "\0".join(texts)
        found = {
            token: content
            for token, content in added_tokens.items()
            if len(content.strip()) > 2 and not content.isalnum() and content in declared
        }
        self._by_token = {t: (text, chr(0xD800 + n)) for n, (t, text) in enumerate(found.items())}
        self._codes = dict(self._by_token.values())
        self._tokens = {code: token for token, (_, code) in self._by_token.items()}
        self._spellings = {ord(code): text for text, code in self._by_token.values()} | {
            ord(END): ""
        }
        self._spelt = regex.compile(
            r"\L<marks>" if found else "(?!)", marks=[*self._codes], ignore_unused=True
        )
        self.pattern = functools.lru_cache(256)(self._pattern)

    def coded(self, token: int, text: str) -> str:
        """Return `text`, which `token` has just added, with the token's code if it is a mark."""
        if token not in self._by_token:
            return text
        spelling, code = self._by_token[token]
        before, found, after = text.rpartition(spelling)
        return before + code + after if found else text

    def coded_text(self, text: str) -> str:
        """Return `text` as it would be read if every mark in it were a special token."""
        return str(self._spelt.sub(lambda found: self._codes[found[0]], text))

    def spelt(self, text: str) -> str:
        return text.translate(self._spellings)

    def spelling(self, token: int) -> str:
        return self._by_token[token][0]

    def split(self, text: str) -> list[str | int]:
        """Return `text` as runs of ordinary text, and the ids of the marks between them."""
        pieces = regex.split(f"([{SURROGATES}])", self.coded_text(text))
        return [self._tokens.get(piece, piece) for piece in pieces if piece]

    def _pattern(self, text: str) -> str:
        """Return the regular expression that reads a declared text, less its outer spaces."""
        spaced = _BETWEEN_TAGS.sub(" ", self.coded_text(text.strip()))
        return "".join(
            _PLACEHOLDERS[name] if name else GAP if space else regex.escape(plain)
            for name, space, plain in _PIECES.findall(spaced)
        )
