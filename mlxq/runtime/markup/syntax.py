"""The terms in which a family's reasoning and tool calls are declared.

One declaration serves to read an answer, to write an earlier call and to force a new one. Its texts
are written as they stand, and read with any spacing. They may hold $name, $key, $id, $index, $type
and $is_string, and $any for whatever stands there on one line.
"""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from string import Template
from typing import Any

from mlxq.runtime.markup.schemas import type_name


@dataclass(frozen=True)
class ReasoningSyntax:
    opening: str
    closing: str
    resumption: str = ""  # between the reasoning and what follows
    answer_opening: str = ""  # before an answer in words
    answer_closing: str = ""
    ignored: tuple[str, ...] = ()  # other marks that are no part of the answer
    repeats: bool = False  # it is a channel, which may open anywhere


@dataclass(frozen=True)
class Literal:
    """Arguments as JSON, or with bare keys as Gemma and Python write them."""

    opening: str = "{"
    closing: str = "}"
    assign: str = ":"
    separator: str = ", "
    quote: str | None = None  # around a string in which nothing is escaped
    has_bare_keys: bool = False


@dataclass(frozen=True)
class Envelope:
    """One JSON object holds both the name and the arguments."""

    name_key: str = "name"
    arguments_key: str = "arguments"


@dataclass(frozen=True)
class Tagged:
    """Each argument is raw text between two tags, so only its schema tells its type."""

    item: str
    item_closing: str
    closing: str
    padding: tuple[str, str] = ("", "")  # around a value, and no part of it
    nests: bool = False  # objects and lists are in the same tags


@dataclass(frozen=True)
class CallSyntax:
    """A run of calls is `opening`, then each as head, arguments and tail, and then `closing`."""

    arguments: Literal | Envelope | Tagged
    opening: str = ""
    head: str = ""
    tail: str = ""
    separator: str = ""
    closing: str = ""
    is_single: bool = False  # a turn has one call
    is_marked: bool = True  # if not, it must start the answer and name an offered tool

    def renamed(self, old: str, new: str) -> "CallSyntax":
        """Return the syntax with `old` replaced in all of its texts."""

        def swapped(declared: Any) -> Any:
            texts = {k: v.replace(old, new) for k, v in vars(declared).items() if type(v) is str}
            return replace(declared, **texts)

        return replace(swapped(self), arguments=swapped(self.arguments))  # type: ignore[no-any-return]


@dataclass(frozen=True)
class Family:
    spellings: tuple[CallSyntax, ...]  # all are read
    call_id: str = ""  # the form, with $name and $index, that its templates need of an id


def filled(text: str, **values: object) -> str:
    return Template(text).safe_substitute(values)


def write_head(syntax: CallSyntax, name: str, index: int) -> str:
    return filled(syntax.head, name=name, index=index, id=f"call{index:05}")


def write_item(tagged: Tagged, key: str, json_type: str) -> tuple[str, str]:
    """Return the texts before and after one argument's value."""
    json_type = "number" if json_type == "integer" else json_type
    values = {"key": key, "type": json_type, "is_string": json.dumps(json_type == "string")}
    before, after = (
        tagged.padding if json_type == "string" or tagged.padding[0] == "\n" else ("", "")
    )
    return filled(tagged.item, **values) + before, after + filled(tagged.item_closing, **values)


def write_calls(syntax: CallSyntax, functions: Sequence[Mapping[str, Any]]) -> str:
    """Return calls as the model would write them, for a template that leaves them out."""
    written = (
        write_head(syntax, each["name"], index) + _arguments(syntax, each) + syntax.tail
        for index, each in enumerate(functions)
    )
    return syntax.opening + syntax.separator.join(written) + syntax.closing


def _arguments(syntax: CallSyntax, function: Mapping[str, Any]) -> str:
    form, given = syntax.arguments, function["arguments"]
    if isinstance(form, Envelope):
        return _json({form.name_key: function["name"], form.arguments_key: given})
    if isinstance(form, Tagged):
        return "".join(_tagged(form, key, value) for key, value in given.items()) + form.closing
    if not form.has_bare_keys:
        return _json(given)
    items = (
        key
        + form.assign
        + (f"{form.quote}{v}{form.quote}" if form.quote and type(v) is str else _json(v))
        for key, v in given.items()
    )
    return form.opening + form.separator.join(items) + form.closing


def _tagged(form: Tagged, key: str, value: Any) -> str:
    before, after = write_item(form, key, type_name(value))
    return before + (value if isinstance(value, str) else _json(value)) + after


def _json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)
