"""Reading by a tokenizer's own `response_template`, for a family that is not declared here."""

import json
from collections.abc import Mapping, Sequence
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

        start, self._name = tokenizer.decode(prompt[-_PROMPT_TAIL:]), tokenizer.name
        template = tokenizer.backend.response_template
        self._parser = self._guarded(ResponseParser, template, start, tools=list(tools))

    def add(self, token: int, text: str) -> list[Event]:
        return _translated(self._guarded(self._parser.feed, text))

    def finish(self, text: str, is_complete: bool) -> list[Event]:
        events = self.add(-1, text)
        return events + (
            _translated(self._guarded(self._parser.finalize)[1]) if is_complete else []
        )

    def _guarded(self, function: Any, *arguments: Any, **keywords: Any) -> Any:
        try:
            return function(*arguments, **keywords)
        except Exception as error:  # the template is the model's, and the answer may be malformed
            raise MlxqError(
                f"The response template of {self._name} cannot read the answer ({cause_of(error)})."
            ) from error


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
