"""Matching text that is still being written.

A parser is a generator that yields whenever it needs more text, and so reads like one that has all.
"""

import functools
from collections.abc import Callable, Generator
from typing import Any, TypeVar

import regex

T = TypeVar("T")
Parser = Generator[None, None, T]
Match = Any  # the regex module's, which can be partial

_compiled = functools.lru_cache(1024)(regex.compile)


class Malformed(Exception):
    """The text is not what the syntax allows."""


class Scanner:
    def __init__(self) -> None:
        self.text = ""
        self.at = 0
        self.has_ended = False

    def peek(self, pattern: str) -> Parser[Match]:
        """Return the match at this point, or None. It must not end in an optional word."""
        while True:
            found = _compiled(pattern).match(self.text, self.at, partial=not self.has_ended)
            if not found or self._is_final(found):
                return found
            yield

    def take(self, pattern: str) -> Parser[Match]:
        """Return the match at this point and move past it, or return None."""
        if found := (yield from self.peek(pattern)):
            self.at = found.end()
        return found

    def expect(self, pattern: str) -> Parser[Match]:
        if not (found := (yield from self.take(pattern))):
            raise Malformed
        return found

    def until(self, pattern: str, emit: Callable[[str], object]) -> Parser[Match]:
        """Move up to the next match and return it, or None at the end. `emit` gets the text."""
        while True:
            found = _compiled(pattern).search(self.text, self.at, partial=not self.has_ended)
            start, self.at = self.at, found.start() if found else len(self.text)
            if start < self.at:
                emit(self.text[start : self.at])
            if self.has_ended or (found and self._is_final(found)):
                return found
            yield

    def find(self, pattern: str, after: int = 0) -> Parser[Match]:
        """Return the next match, from here or from `after`, without moving."""
        start, self.at = self.at, max(self.at, after)
        found = yield from self.until(pattern, len)
        self.at = start
        return found

    def find_all(self, pattern: str) -> Parser[list[Match]]:
        """Wait for the end of the text, and return the matches from here on without moving."""
        while not self.has_ended:
            yield
        return list(_compiled(pattern).finditer(self.text, self.at))

    def _is_final(self, found: Match) -> bool:
        return self.has_ended or (not found.partial and found.end() < len(self.text))
