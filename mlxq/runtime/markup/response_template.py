"""Reading by a tokenizer's own `response_template`, for a family that is not declared here."""

import json
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from mlxq.errors import MlxqError, cause_of
from mlxq.runtime.markup.events import Arguments, CallEnd, CallStart, Event, Reasoning, Text
from mlxq.text.tokenizer import Tokenizer

_PROMPT_TAIL = 64  # tokens, in which the answer's turn starts


class TemplateReader:
    """transformers' parser. It gives a call only once the call is whole."""

    def __init__(
        self, tokenizer: Tokenizer, prompt: Sequence[int], tools: Sequence[Mapping[str, Any]]
    ) -> None:
        from transformers.utils.chat_parsing import ResponseParser

        start = tokenizer.decode(prompt[-_PROMPT_TAIL:])
        template = tokenizer.backend.response_template
        try:
            self._parser = ResponseParser(template, start, tools=list(tools))
        except Exception as error:  # the template is the model's
            raise MlxqError(
                f"The response template of {tokenizer.name} cannot be used ({cause_of(error)})."
            ) from error
        self._unread = ""  # what no event has given yet
        self._is_in_call = self._is_broken = False

    def add(self, token: int, text: str) -> list[Event]:
        self._unread += text
        return self._read(lambda: self._parser.feed(text))

    def finish(self, text: str, is_complete: bool) -> list[Event]:
        events = self.add(-1, text)
        if is_complete:
            return events + self._read(lambda: self._parser.finalize()[1])
        return events + (self._unread_text() if self._is_in_call else [])

    def _read(self, parse: Callable[[], list[dict[str, Any]]]) -> list[Event]:
        """Return the events of `parse`. A malformed call, and all that follows it, is text."""
        try:
            regions = [] if self._is_broken else parse()
        except Exception:  # each of a template's content parsers has errors of its own
            self._is_broken = True
        if self._is_broken:
            return self._unread_text()
        for region in regions:
            kind, is_call = region["type"], region["field"] == "tool_calls"
            self._is_in_call = is_call and kind != "region_close"
            if kind == "region_close" and region["field"] != "content":
                self._unread = ""
            elif kind == "region_chunk" and not is_call:
                self._unread = self._unread.partition(region["text"])[2]
        return _translated(regions)

    def _unread_text(self) -> list[Event]:
        text, self._unread = self._unread, ""
        return [Text(text)] if text else []


def _translated(regions: list[dict[str, Any]]) -> list[Event]:
    events: list[Event] = []
    for region in regions:
        match region:
            case {"type": "region_chunk", "field": "content", "text": text} if text:
                events.append(Text(text))
            case {"type": "region_chunk", "field": "thinking" | "reasoning_content", "text": text}:
                events.append(Reasoning(text))
            case {"type": "region_close", "field": "tool_calls", "value": value}:
                for call in value if isinstance(value, list) else [value]:
                    events += _call(call)
    return events


def _call(call: Any) -> list[Event]:
    match call:
        case {"function": {"name": str(name), "arguments": dict(arguments)}}:
            return [CallStart(name), Arguments(json.dumps(arguments)), CallEnd(is_whole=True)]
    return [Text(json.dumps(call))]
