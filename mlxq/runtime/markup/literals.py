"""Arguments in JSON, or in Gemma's or Python's dialect of it, passed on as strict JSON."""

import json
from collections.abc import Callable

import regex

from mlxq import limits
from mlxq.runtime.markup.marks import END, SURROGATES, Marks
from mlxq.runtime.markup.scanner import Malformed, Parser, Scanner
from mlxq.runtime.markup.syntax import Literal

Emit = Callable[[str], object]

_CONSTANTS = {"True": "true", "False": "false", "None": "null"}
_SCALAR = regex.compile(r"true|false|null|-?(0|[1-9][0-9]*)(\.[0-9]+)?([eE][+-]?[0-9]+)?")
_BARE = rf"[^\n,{{}}\[\]()<\"'{SURROGATES}]+"


def escaped(text: str) -> str:
    """Return `text` as it stands inside a JSON string."""
    return json.dumps(text, ensure_ascii=False)[1:-1]


class LiteralParser:
    def __init__(self, scanner: Scanner, marks: Marks, form: Literal) -> None:
        self._scanner, self._marks, self._form = scanner, marks, form
        self._quotes = "\"|'" + (f"|{marks.pattern(form.quote)}" if form.quote else "")

    def arguments(self, emit: Emit) -> Parser[None]:
        """Read what follows the opening bracket of a call's arguments."""
        yield from self._members(emit, self._form.assign, self._form.closing, 0)

    def value(self, emit: Emit, depth: int = 0) -> Parser[None]:
        if depth > limits.JSON_DEPTH:
            raise Malformed
        found = yield from self._scanner.expect(rf"\s*+(?:([{{\[])|({self._quotes})|({_BARE}))")
        bracket, quote, word = found.groups()
        if bracket == "{":
            yield from self._members(emit, ":", "}", depth + 1)
        elif bracket:
            yield from self._items(emit, "[]", "]", lambda: self.value(emit, depth + 1))
        elif quote:
            yield from self._string(emit, quote)
        elif _SCALAR.fullmatch(word := _CONSTANTS.get(word.strip(), word.strip())):
            emit(word)
        elif self._form.quote:  # Gemma at times leaves a single word unquoted
            emit(f'"{escaped(word)}"')
        else:
            raise Malformed

    def whole_value(self) -> Parser[object]:
        pieces: list[str] = []
        yield from self.value(pieces.append)
        try:
            return json.loads("".join(pieces))
        except ValueError:  # a number of thousands of digits
            raise Malformed from None

    def key(self, assign: str = ":") -> Parser[str]:
        """Read a key and the sign after it, and return the key as JSON."""
        scanner, pieces = self._scanner, list[str]()
        if quote := (yield from scanner.take(rf"\s*+({self._quotes})")):
            yield from self._string(pieces.append, quote[1])
            yield from scanner.expect(rf"\s*{assign}")
            return "".join(pieces)
        # The run may go on into a number, and the key may hold the sign itself.
        run = yield from scanner.expect(rf"\s*+({_BARE})")
        key, found, rest = run[1].rpartition(assign)
        if not found:
            raise Malformed
        scanner.at -= len(rest)
        return f'"{escaped(key.strip())}"'

    def _members(self, emit: Emit, assign: str, closing: str, depth: int) -> Parser[None]:
        def member() -> Parser[None]:
            emit(f"{(yield from self.key(assign))}: ")
            yield from self.value(emit, depth)

        yield from self._items(emit, "{}", closing, member)

    def _items(
        self, emit: Emit, brackets: str, closing: str, item: Callable[[], Parser[None]]
    ) -> Parser[None]:
        scanner, comma = self._scanner, ""
        emit(brackets[0])
        while not (yield from scanner.take(rf"\s*(?:,\s*)?{regex.escape(closing)}")):
            if comma:
                yield from scanner.expect(r"\s*,")
            emit(comma)
            yield from item()
            comma = ", "
        emit(brackets[1])

    def _string(self, emit: Emit, quote: str) -> Parser[None]:
        scanner, has_escapes = self._scanner, quote in "\"'"
        ends = f"{regex.escape(quote)}|{END}" + (r"|\\" if has_escapes else "")
        emit('"')
        while True:
            found = yield from scanner.until(ends, lambda t: emit(escaped(self._marks.spelt(t))))
            if not found or found[0] == END:
                raise Malformed
            scanner.at = found.end()
            if found[0] == quote:
                break
            if escape := (yield from scanner.take(r"""u[0-9a-fA-F]{4}|["'\\/bfnrt]""")):
                emit("'" if escape[0] == "'" else f"\\{escape[0]}")
            else:  # as in a regular expression that the model did not escape
                emit("\\\\")
        emit('"')
