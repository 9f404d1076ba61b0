"""Finds a model's family by having its chat template write a probe, and reading that back."""

import contextlib
import functools
import itertools
import json
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import astuple, dataclass, replace
from typing import Any

from mlxq.errors import MlxqError
from mlxq.runtime.markup.events import Answer
from mlxq.runtime.markup.families import CALL_ENDS, FAMILIES, REASONING
from mlxq.runtime.markup.history import CallStyle, with_calls_styled, with_turns_joined
from mlxq.runtime.markup.marks import Marks
from mlxq.runtime.markup.reader import MarkupReader, Reader, Stage
from mlxq.runtime.markup.response_template import TemplateReader
from mlxq.runtime.markup.schemas import Schema
from mlxq.runtime.markup.syntax import CallSyntax, Family, ReasoningSyntax, write_calls
from mlxq.runtime.text_stream import Detokenizer
from mlxq.text.tokenizer import Message, Tokenizer

Tools = Sequence[Mapping[str, Any]]

_QUESTION = {"role": "user", "content": "What is in the probe?"}
_NAME, _VALUE = "probe_tool", "Two words"
_ARGUMENTS = {"count": 3, "text": _VALUE}
_FUNCTION = {
    "name": _NAME,
    "description": "Probes.",
    "parameters": {
        "type": "object",
        "properties": {
            "count": {"type": "integer", "description": "A count."},
            "text": {"type": "string", "description": "A text."},
        },
        "required": ["count", "text"],
    },
}
_TOOLS = [{"type": "function", "function": _FUNCTION}]
_CALL: dict[str, Any] = {
    "id": "probe0001",
    "type": "function",
    "function": {"name": _NAME, "arguments": _ARGUMENTS},
}
_CALLING = {"role": "assistant", "content": "", "tool_calls": [_CALL]}
_PROMPT_TAIL = 16  # tokens, which hold the marks that a template opens an answer with


@dataclass(frozen=True)
class Calls:
    spellings: tuple[CallSyntax, ...]  # the template's own first; none if only it can read them
    style: CallStyle


class Markup:
    """One model's marks. Each fact is probed when it is first needed."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        self._shows = functools.cache(self._shows_roles)

    @functools.cached_property
    def marks(self) -> Marks:
        declared = [*map(astuple, REASONING), *map(astuple, FAMILIES)]
        return Marks(self._added_tokens, _texts_in(declared))

    @functools.cached_property
    def reasoning(self) -> ReasoningSyntax | None:
        """Return the marks that the template writes, or else those that the vocabulary has."""
        thought = dict.fromkeys(("reasoning_content", "thinking"), "Hm.")
        chat = [_QUESTION, {"role": "assistant", "content": "Yes.", **thought}]
        shown = (self._rendered(chat) or "") + str(self._tokenizer.backend.chat_template)
        for syntax in REASONING:
            if syntax.opening.strip() in shown or (syntax.closing in shown and not syntax.repeats):
                return syntax
        return next((s for s in REASONING if self._has_tokens(s.opening, s.closing)), None)

    @functools.cached_property
    def calls(self) -> Calls | None:
        """Return how the model's calls are read and written, or None if they cannot be read."""
        if (prompt := self._rendered([_QUESTION], _TOOLS, asks=True)) is None:
            return None
        id_forms = dict.fromkeys(family.call_id for family in FAMILIES)
        is_written = False
        for content, as_text, id_form in itertools.product(("", None), (False, True), id_forms):
            style = CallStyle(id_form, as_text, content)
            whole = self._rendered(with_calls_styled([_QUESTION, _CALLING], style), _TOOLS) or ""
            start = prompt if whole.startswith(prompt) else _QUESTION["content"]
            answer = whole.partition(start)[2]
            if _VALUE not in answer:
                continue
            is_written = True
            for family in (each for each in FAMILIES if each.call_id == id_form):
                if spellings := self._spellings_that_read(family, answer):
                    return Calls(spellings, style)
            if id_form == [*id_forms][-1] and self._own_template_reads(prompt, answer):
                return Calls((), replace(style, id_form=""))
        return None if is_written else self._calls_by_mark(prompt)

    @functools.cached_property
    def end_ids(self) -> frozenset[int]:
        """Return the tokens that end an answer in a chat."""
        tokenizer, syntax = self._tokenizer, self.reasoning
        # The token after an answer's words may be one that also closes its reasoning.
        turn_ends = tokenizer.turn_end_ids - {*self.marks.split(syntax.closing if syntax else "")}
        call_ends = {token for token, text in self._added_tokens.items() if text in CALL_ENDS}
        return tokenizer.stop_ids | turn_ends | call_ends

    def reader(self, prompt: Sequence[int], stage: Stage, tools: Tools) -> Reader:
        calls = self.calls if tools else None
        is_declared = calls.spellings if calls else self.reasoning
        if not is_declared and self._has_own_template:
            return TemplateReader(self._tokenizer, prompt, tools)
        spellings = calls.spellings if calls else ()
        return MarkupReader(self.marks, self.reasoning, spellings, parameters_of(tools), stage)

    def stage_after(self, prompt: Sequence[int], started: str | None = None) -> Stage:
        """Return where a prompt leaves its answer, of which the caller may have `started` some."""
        if not (syntax := self.reasoning):
            return Stage.ANSWERING
        opening = syntax.opening.strip()
        if started is not None:
            is_open = started.rfind(opening) > started.rfind(syntax.closing)
            return Stage.REASONING if is_open else Stage.ANSWERING
        tail = self._tokenizer.decode(prompt[-_PROMPT_TAIL:]).rstrip()
        if tail.endswith(opening):
            return Stage.REASONING
        closings = tuple(filter(None, (syntax.closing, syntax.answer_opening)))
        return Stage.ANSWERING if tail.endswith(closings) else Stage.FRESH

    def read_whole(self, reader: Reader, tokens: Sequence[int]) -> Answer:
        answer, detokenizer = Answer(), Detokenizer(self._tokenizer)
        events = [event for token in tokens for event in reader.add(token, detokenizer.add(token))]
        for event in (*events, *reader.finish(detokenizer.finish(), is_complete=True)):
            answer.add(event)
        return answer

    def history(self, messages: Sequence[Message]) -> list[Message]:
        """Return `messages` in the shape that the template takes."""
        turns = with_turns_joined(messages, self._shows)
        if any(turn.get("tool_calls") for turn in turns):
            return with_calls_styled(turns, self.calls.style if self.calls else CallStyle())
        return turns

    def described(self, tools: Tools) -> Tools:
        """Return `tools`, with what OpenAI's API lets a client omit if the template needs it."""
        if not tools or self._rendered([_QUESTION], tools) is not None:
            return tools
        blank = {"description": "", "parameters": {"type": "object", "properties": {}}}
        return [{**tool, "function": blank | tool["function"]} for tool in tools]

    def _spellings_that_read(self, family: Family, answer: str) -> tuple[CallSyntax, ...]:
        """Return the family's spellings, the template's own first, if one of them reads it."""
        tools, coded = parameters_of(_TOOLS), self.marks.coded_text(answer)
        reading = [
            syntax
            for syntax in family.spellings
            if _reads_probe(MarkupReader(self.marks, None, [syntax], tools, Stage.FRESH), coded)
        ]
        # Spellings that differ only in their spacing read each other.
        exact = [s for s in reading if write_calls(s, [_CALL["function"]]) in answer]
        written = [syntax for syntax in exact + reading if "any" not in syntax.head]
        return tuple(dict.fromkeys((*written[:1], *family.spellings))) if reading else ()

    @functools.cached_property
    def _has_own_template(self) -> bool:
        """Whether the tokenizer has a response template that transformers can use."""
        if getattr(self._tokenizer.backend, "response_template", None):
            with contextlib.suppress(MlxqError):
                return bool(TemplateReader(self._tokenizer, (), ()))
        return False

    def _own_template_reads(self, prompt: str, answer: str) -> bool:
        if self._has_own_template:
            with contextlib.suppress(MlxqError):
                start = self._tokenizer.encode(prompt, special_tokens=False)
                return _reads_probe(TemplateReader(self._tokenizer, start, _TOOLS), answer)
        return False

    def _calls_by_mark(self, prompt: str) -> Calls | None:
        """Return the family whose mark the prompt asks for, or else the vocabulary has."""
        firsts = {f: f.spellings[0] for f in FAMILIES if f.spellings[0].is_marked}
        marks = {f: (s.opening + s.head).split()[0].rstrip("[") for f, s in firsts.items()}
        for found in (prompt, self._added_tokens.values()):
            for family, mark in marks.items():
                if mark in found:
                    return Calls(family.spellings, CallStyle(written_as=firsts[family]))
        return None

    def _shows_roles(self, *roles: str) -> bool:
        turns = [{"role": role, "content": f"Turn number {n}."} for n, role in enumerate(roles)]
        shown = self._rendered(turns, asks=True) or ""
        return all(turn["content"] in shown for turn in turns)

    def _rendered(
        self, messages: Sequence[Message], tools: Tools = (), asks: bool = False
    ) -> str | None:
        with contextlib.suppress(MlxqError):
            return self._tokenizer.render_chat(messages, tools, asks)
        return None

    def _has_tokens(self, *texts: str) -> bool:
        return set(texts) <= {*self._added_tokens.values()}

    @functools.cached_property
    def _added_tokens(self) -> dict[int, str]:
        added = self._tokenizer.backend.added_tokens_decoder
        return {token: each.content for token, each in added.items()}


def parameters_of(tools: Tools) -> dict[str, Schema]:
    functions = (tool["function"] for tool in tools)
    return {each["name"]: each.get("parameters") or {} for each in functions}


def _reads_probe(reader: Reader, text: str) -> bool:
    answer = Answer()
    for event in reader.finish(text, is_complete=True):
        answer.add(event)
    return [(call.name, json.loads(given)) for call, given in answer.calls] == [(_NAME, _ARGUMENTS)]


def _texts_in(value: Any) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, list | tuple):
        for each in value:
            yield from _texts_in(each)
