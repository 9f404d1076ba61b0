"""llguidance's grammar of an answer that must be JSON or tool calls, after any reasoning."""

import json
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from llguidance import regex_to_lark

from mlxq import limits
from mlxq.errors import MlxqError
from mlxq.runtime.markup.marks import Marks
from mlxq.runtime.markup.reader import Stage
from mlxq.runtime.markup.schemas import (
    Schema,
    branches,
    choices_of,
    closed,
    properties_of,
    types_of,
)
from mlxq.runtime.markup.syntax import (
    CallSyntax,
    Envelope,
    Literal,
    ReasoningSyntax,
    Tagged,
    write_head,
    write_item,
)

# With free spacing, a model that is at a loss writes blank lines for ever.
_SPACING = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
_BLANK_LINE = r"/\n\n?/?"
_MOST_GROWTH = 8  # as each argument that refers to a definition has its own copy of all
_ANY_TEXT = "/(?s:.*)/"


@dataclass(frozen=True)
class Shape:
    """What an answer may be."""

    json_schema: Schema | None = None
    functions: Sequence[Mapping[str, Any]] = field(default_factory=list)  # it may call these
    is_single: bool = False  # one call at most
    allows_text: bool = False


class Grammar:
    def __init__(self, marks: Marks, is_special: Callable[[int], bool]) -> None:
        self._marks, self._is_special = marks, is_special
        self._rules: list[str] = []
        self._size = 0

    def lark(
        self,
        shape: Shape,
        reasoning: ReasoningSyntax | None,
        calls: CallSyntax | None,
        stage: Stage,
    ) -> str:
        frame = reasoning or ReasoningSyntax("", "")
        opening = "" if stage is Stage.ANSWERING else frame.answer_opening
        answers = []
        if shape.json_schema is not None:
            value = self._json(shape.json_schema, shape.json_schema, is_strict=True)
            answers.append(f"{self._text(opening)} {value} {self._text(frame.answer_closing)}")
        if calls and shape.functions:
            # Kimi K3 frames an empty answer before its calls.
            lead = opening + frame.answer_closing if frame.answer_closing else ""
            answers.append(f"{self._text(lead)} {(called := self._calls(calls, shape))}")
            if shape.allows_text:
                words = f"{self._text(opening)} {_ANY_TEXT} {self._text(frame.answer_closing)}"
                answers.append(words if opening and not lead else f"{words} {called}?")
        start = self._rule(" | ".join(answers))
        if reasoning and stage is not Stage.ANSWERING:
            thought = self._text_before(reasoning.closing + reasoning.resumption)
            thought += "" if reasoning.resumption else f" {_BLANK_LINE}"
            if stage is Stage.FRESH:
                thought = f"({self._text(reasoning.opening)} {thought})?"
                thought = thought if reasoning.resumption else f"{_BLANK_LINE} {thought}"
            start = f"{thought} {start}"
        return "\n".join([f"start: {start}", *self._rules])

    def starts_with_token(self, calls: CallSyntax) -> bool:
        """Whether a special token opens a call, so that it can be told from free text."""
        pieces = self._pieces(calls.opening + calls.head)
        return bool(pieces) and isinstance(pieces[0], int)

    def _calls(self, syntax: CallSyntax, shape: Shape) -> str:
        bodies = {each["name"]: self._arguments(syntax, each) for each in shape.functions}

        def call(before: str, index: int) -> str:
            heads = {name: before + write_head(syntax, name, index) for name in bodies}
            return self._rule(" | ".join(f"{self._text(heads[n])} {bodies[n]}" for n in bodies))

        # Texts that meet are joined, as the lexer does not go back into a shorter one.
        is_single = shape.is_single or syntax.is_single
        more = "" if is_single else f"{call(syntax.tail + syntax.separator, 1)}*"
        ending = self._text(syntax.tail + syntax.closing)
        return self._rule(f"{call(syntax.opening, 0)} {more} {ending}")

    def _arguments(self, syntax: CallSyntax, function: Mapping[str, Any]) -> str:
        form, is_strict = syntax.arguments, function.get("strict") is True
        root = {"type": "object", **(function.get("parameters") or {})}
        if root.keys() <= {"type", "properties", "required"} and not root.get("properties"):
            root |= {"additionalProperties": False}
        if isinstance(form, Envelope):
            name = json.dumps(function["name"], ensure_ascii=False)
            opening = f'{{"{form.name_key}": {name}, "{form.arguments_key}": '
            return self._rule(f'{json.dumps(opening)} {self._json(root, root, is_strict)} "}}"')
        if isinstance(form, Literal) and not form.has_bare_keys:
            return self._json(root, root, is_strict)
        required = [key for each in branches(root, root) for key in each.get("required") or ()]
        separator = self._text(form.separator) if isinstance(form, Literal) else ""
        first = rest = ""  # the arguments from here on, before and after one has been written
        for key, schema in reversed(properties_of(root, root).items()):
            item = self._argument(form, key, schema, root, is_strict)
            skipped = "" if key in required else f" | {first}"
            first = self._rule(f"{item} {rest}{skipped}")
            rest = self._rule(f"({separator} {item}){'?' if skipped else ''} {rest}")
        opening = self._text(form.opening) if isinstance(form, Literal) else ""
        return self._rule(f"{opening} {first} {self._text(form.closing)}")

    def _argument(
        self, form: Literal | Tagged, key: str, schema: Any, root: Schema, is_strict: bool
    ) -> str:
        types = types_of(schema, root)
        is_raw = "string" in types and (isinstance(form, Tagged) or form.quote is not None)
        if isinstance(form, Tagged):
            before, after = write_item(form, key, "string" if is_raw else min(types or ["object"]))
        else:
            after = form.quote or "" if is_raw else ""
            before = key + form.assign + after
        if not is_raw:
            value = f"{self._json(schema, root, is_strict)} {self._text(after)}"
        elif choices := [each for each in choices_of(schema, root) if isinstance(each, str)]:
            value = f"({' | '.join(self._text(choice + after) for choice in choices)})"
        else:
            value = self._text_before(after, _string_pattern(schema, root))
        return self._rule(f"{self._text(before)} {value}")

    def _json(self, schema: Any, root: Schema, is_strict: bool) -> str:
        """Unless it `is_strict`, keywords that llguidance lacks are passed over."""
        shared = {key: root[key] for key in ("$defs", "definitions") if key in root}
        own = schema if isinstance(schema, Mapping) else {}
        whole = closed({**shared, **own} if "$ref" in json.dumps(own) else own)
        options = _SPACING | {"lenient": not is_strict, "coerce_one_of": not is_strict}
        return self._rule(f"%json {json.dumps({**whole, 'x-guidance': options})}")

    def _text_before(self, closing: str, text: str = _ANY_TEXT) -> str:
        """Return the rule of any `text` up to and with `closing`."""
        first, *others = self._pieces(closing)
        if isinstance(first, int):
            return f"{self._terminal(text)} {self._text(closing)}"
        ended = self._terminal(f"{text} {json.dumps(first)}")
        return f"{ended} {_written(others)}" if others else self._rule(ended, "[lazy]")

    def _text(self, text: str) -> str:
        return _written(self._pieces(text))

    def _pieces(self, text: str) -> list[str | int]:
        """Return runs of text, and the ids of the tokens that llguidance holds to be special."""
        pieces: list[str | int] = []
        for piece in self._marks.split(text):
            if isinstance(piece, int) and not self._is_special(piece):
                piece = self._marks.spelling(piece)
            if isinstance(piece, str) and pieces and isinstance(pieces[-1], str):
                piece = f"{pieces.pop()}{piece}"
            pieces.append(piece)
        return pieces

    def _rule(self, body: str, options: str = "") -> str:
        self._size += len(body)
        if self._size > _MOST_GROWTH * limits.SCHEMA_BYTES:
            raise MlxqError("The schema is too large: its definitions are used too many times.")
        self._rules.append(f"rule{len(self._rules)}{options}: {body}")
        return f"rule{len(self._rules) - 1}"

    def _terminal(self, body: str) -> str:
        self._rules.append(f"TEXT{len(self._rules)}: {body}")
        return f"TEXT{len(self._rules) - 1}"


def _written(pieces: Sequence[str | int]) -> str:
    return " ".join(f"<[{p}]>" if isinstance(p, int) else json.dumps(p) for p in pieces)


def _string_pattern(schema: Any, root: Schema) -> str:
    """Return the terminal of a raw string of the length and the pattern that `schema` sets."""
    stated = {key: value for each in branches(schema, root) for key, value in each.items()}
    least, most = (stated.get(key) for key in ("minLength", "maxLength"))
    text = f"/(?s:.){{{least if type(least) is int else 0},{most if type(most) is int else ''}}}/"
    if not isinstance(pattern := stated.get("pattern"), str):
        return text
    inner = regex_to_lark(pattern.removeprefix("^").removesuffix("$"), "dw")
    before, after = (
        "" if anchored else "(?s:.*)" for anchored in (pattern[:1] == "^", pattern[-1:] == "$")
    )
    return f"({text} & /{before}(?:{inner}){after}/)"
