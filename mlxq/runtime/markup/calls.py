"""A run of tool calls, read as it is written."""

import json
from collections.abc import Callable, Mapping

import regex

from mlxq.runtime.markup.events import Arguments, CallEnd, CallStart, Event
from mlxq.runtime.markup.literals import LiteralParser
from mlxq.runtime.markup.marks import Marks
from mlxq.runtime.markup.scanner import Malformed, Parser, Scanner
from mlxq.runtime.markup.schemas import Schema
from mlxq.runtime.markup.syntax import CallSyntax, Envelope, Literal, Tagged
from mlxq.runtime.markup.tagged import TaggedParser

_ARGUMENT_KEYS = ("arguments", "parameters")


class CallParser:
    def __init__(
        self,
        scanner: Scanner,
        marks: Marks,
        syntax: CallSyntax,
        tools: Mapping[str, Schema],  # each name's parameters
        emit: Callable[[Event], object],
    ) -> None:
        self._scanner, self._marks, self._syntax = scanner, marks, syntax
        self._tools, self._emit = tools, emit
        self.is_open = False  # a call has started, and is not whole

    def calls(self) -> Parser[None]:
        """Read the calls that start here, and stop after the last whole one."""
        scanner, syntax = self._scanner, self._syntax
        start = last_end = scanner.at
        try:
            yield from scanner.expect(self._spaced(syntax.opening))
            while True:
                yield from self._call()
                last_end = scanner.at
                yield from scanner.take(self._spaced(syntax.separator))
        except Malformed:
            scanner.at = last_end
        if self.is_open:
            self._emit(CallEnd(is_whole=False))
        elif last_end > start:
            yield from scanner.take(self._spaced(syntax.closing))

    def _call(self) -> Parser[None]:
        scanner, syntax, form = self._scanner, self._syntax, self._syntax.arguments
        head = yield from scanner.expect(self._spaced(syntax.head))
        if isinstance(form, Envelope):
            yield from self._envelope(form)
        elif isinstance(form, Tagged):
            following = "|".join(map(self._marks.pattern, (form.item, form.closing)))
            if not (yield from scanner.peek(rf"\s*(?:{following})")):
                raise Malformed
            self._start(head["name"])
            parameters = self._tools.get(head["name"], {})
            tagged = TaggedParser(scanner, self._marks, syntax, form, parameters)
            yield from tagged.arguments(self._arguments)
        else:
            yield from scanner.expect(rf"\s*{regex.escape(form.opening)}")
            self._start(head["name"])
            yield from LiteralParser(scanner, self._marks, form).arguments(self._arguments)
        self.is_open = False
        self._emit(CallEnd(is_whole=True))
        yield from scanner.take(self._spaced(syntax.tail))

    def _envelope(self, form: Envelope) -> Parser[None]:
        """Read an object's keys in any order. The arguments stream if the name came first."""
        scanner, literals = self._scanner, LiteralParser(self._scanner, self._marks, Literal())
        argument_keys, fields = (form.arguments_key, *_ARGUMENT_KEYS), dict[str, object]()
        yield from scanner.expect(r"\s*\{")
        while not fields or (yield from scanner.take(r"\s*,")):
            key, name = json.loads((yield from literals.key())), fields.get(form.name_key)
            streams = key in argument_keys and name and not self.is_open
            if streams and (yield from scanner.take(r"\s*\{")):
                self._start(name)
                yield from literals.arguments(self._arguments)
            else:
                fields[key] = yield from literals.whole_value()
        is_closed = yield from scanner.take(r"\s*\}")
        if self.is_open:
            return
        is_bare = self._syntax.is_marked and fields.keys() <= {form.name_key, "id", "type"}
        arguments = next((fields[k] for k in argument_keys if k in fields), {} if is_bare else None)
        try:
            arguments = json.loads(arguments) if isinstance(arguments, str) else arguments
            text = json.dumps(arguments, allow_nan=False)
        except (ValueError, RecursionError):
            raise Malformed from None
        if not (is_closed and isinstance(arguments, dict)):
            raise Malformed
        self._start(fields.get(form.name_key))
        self._arguments(text)

    def _start(self, name: object) -> None:
        if not (isinstance(name, str) and name and (self._syntax.is_marked or name in self._tools)):
            raise Malformed
        self.is_open = True
        self._emit(CallStart(name))

    def _arguments(self, text: str) -> None:
        if text:
            self._emit(Arguments(text))

    def _spaced(self, text: str) -> str:
        return rf"\s*{self._marks.pattern(text)}" if text.strip() else ""
