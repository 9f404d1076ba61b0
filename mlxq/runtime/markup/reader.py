"""Splits an answer into reasoning, text and tool calls, token by token."""

import enum
import itertools
from collections.abc import Mapping, Sequence
from typing import Protocol

import regex

from mlxq.runtime.markup.calls import CallParser
from mlxq.runtime.markup.events import Arguments, Event, Reasoning, Text
from mlxq.runtime.markup.marks import END, GAP, Marks
from mlxq.runtime.markup.scanner import Parser, Scanner
from mlxq.runtime.markup.schemas import Schema
from mlxq.runtime.markup.syntax import CallSyntax, ReasoningSyntax

_NEVER = "(?!)"


class Stage(enum.Enum):
    """Where the prompt has left the answer."""

    FRESH = enum.auto()  # it may yet open its reasoning
    REASONING = enum.auto()
    ANSWERING = enum.auto()


class Reader(Protocol):
    def add(self, token: int, text: str) -> list[Event]:
        """Return what is now known, given the next token and the text that it adds."""

    def finish(self, text: str, is_complete: bool) -> list[Event]:
        """Return the rest. An answer is complete if the model itself ended it."""


class PlainReader:
    def add(self, token: int, text: str) -> list[Event]:
        return [Text(text)] if text else []

    def finish(self, text: str, is_complete: bool) -> list[Event]:
        return self.add(-1, text)


class MarkupReader:
    def __init__(
        self,
        marks: Marks,
        reasoning: ReasoningSyntax | None,
        spellings: Sequence[CallSyntax],
        tools: Mapping[str, Schema],  # each name's parameters
        stage: Stage,
    ) -> None:
        self._marks, self._reasoning, self._tools = marks, reasoning, tools
        self._marked = [each for each in spellings if each.is_marked]
        self._unmarked = [each for each in spellings if not each.is_marked]
        self._call_opening = self._any_start([each.opening + each.head for each in self._marked])
        self._scanner, self._events = Scanner(), list[Event]()
        self._parser = self._answer(stage)

    def add(self, token: int, text: str) -> list[Event]:
        self._scanner.text += self._marks.coded(token, text)
        next(self._parser, None)
        events = _coalesced(self._events)
        self._events.clear()
        return events

    def finish(self, text: str, is_complete: bool) -> list[Event]:
        self._scanner.has_ended = True
        return self.add(-1, text + (END if is_complete else ""))

    def _answer(self, stage: Stage) -> Parser[None]:
        scanner, syntax, pattern = self._scanner, self._reasoning, self._marks.pattern
        if syntax and (
            stage is Stage.REASONING
            or (stage is Stage.FRESH and (yield from scanner.take(GAP + pattern(syntax.opening))))
        ):
            yield from self._thought(syntax)
        yield from self._calls(self._unmarked)
        channel = [syntax.opening] if syntax and syntax.repeats else []
        framing = (
            (syntax.resumption, syntax.answer_opening, syntax.answer_closing) if syntax else ()
        )
        ignored = [*filter(None, framing), *(syntax.ignored if syntax else ())]
        any_ignored = "|".join(map(pattern, ignored)) or _NEVER
        any_mark = rf"{GAP}(?:{self._call_opening}|{self._any_start(channel + ignored)})"
        any_mark = any_mark if self._marked or channel or ignored else _NEVER
        while found := (yield from scanner.until(any_mark, self._text)):
            if syntax and channel and (yield from scanner.take(GAP + pattern(syntax.opening))):
                yield from self._thought(syntax)
            elif (yield from self._calls(self._marked)):
                continue
            elif not (yield from scanner.take(f"{GAP}(?:{any_ignored})")):
                self._text(found[0])
                scanner.at = found.end()

    def _thought(self, syntax: ReasoningSyntax) -> Parser[None]:
        """A call's mark in reasoning is only spoken of, unless that reasoning never ends."""
        scanner, closing = self._scanner, self._marks.pattern(syntax.closing)
        yield from scanner.take(r"\n*")
        ends = f"{GAP}(?:(?P<closing>{closing})|{self._call_opening})"
        while found := (yield from scanner.until(ends, self._thinking)):
            if found["closing"]:
                scanner.at = found.end()
                yield from scanner.take(r"\n*")
                return
            is_spoken_of = (yield from scanner.find(closing)) or not scanner.text.endswith(END)
            if not is_spoken_of and (yield from self._calls(self._marked)):
                return
            self._thinking(found[0])
            scanner.at = found.end()

    def _calls(self, spellings: Sequence[CallSyntax]) -> Parser[bool]:
        """Read the calls that start here, if any. All that follows a broken one is text."""
        scanner, start = self._scanner, self._scanner.at
        for syntax in spellings:
            parser = CallParser(scanner, self._marks, syntax, self._tools, self._events.append)
            yield from parser.calls()
            if parser.is_open:
                yield from scanner.until(_NEVER, self._text)
            if scanner.at > start:
                yield from scanner.take(r"\s*")
                return True
        return False

    def _any_start(self, texts: Sequence[str]) -> str:
        """Return the pattern of each text's first word, by which it may be known."""
        starts = {regex.split(r"[\s$]", text.strip())[0] for text in texts}
        return "|".join(sorted(map(self._marks.pattern, starts))) or _NEVER

    def _text(self, text: str) -> None:
        self._events.append(Text(self._marks.spelt(text)))

    def _thinking(self, text: str) -> None:
        self._events.append(Reasoning(self._marks.spelt(text)))


def _coalesced(events: list[Event]) -> list[Event]:
    result: list[Event] = []
    for kind, run in itertools.groupby(events, type):
        if kind not in (Text, Reasoning, Arguments):
            result += run
        elif text := "".join(event.text for event in run):  # type: ignore[union-attr]
            result.append(kind(text))
    return result
