"""Arguments that stand as raw text between tags, typed by their schema and passed on as JSON."""

import ast
import contextlib
import json
from typing import Any

import regex

from mlxq import limits
from mlxq.patches import without_warnings
from mlxq.runtime.markup.literals import Emit, escaped
from mlxq.runtime.markup.marks import END, GAP, Marks
from mlxq.runtime.markup.scanner import Malformed, Match, Parser, Scanner
from mlxq.runtime.markup.schemas import Schema, choices_of, items_of, properties_of, types_of
from mlxq.runtime.markup.syntax import CallSyntax, Tagged, filled

_LONGEST_NULL = 8  # characters, with the spaces around it
_UNREADABLE = (ValueError, SyntaxError, TypeError, RecursionError, MemoryError)
_PYTHON_TYPES = {
    "integer": (int,),
    "number": (int, float),
    "boolean": (bool,),
    "null": (type(None),),
    "array": (list, tuple),
    "object": (dict,),
}


class TaggedParser:
    """Reads one call's arguments. A closing tag ends a value only if the call can go on from it."""

    def __init__(
        self, scanner: Scanner, marks: Marks, syntax: CallSyntax, form: Tagged, parameters: Schema
    ) -> None:
        self._scanner, self._marks, self._form, self._root = scanner, marks, form, parameters
        self._properties = properties_of(parameters, parameters)
        self._item, closing = marks.pattern(form.item), marks.pattern(form.closing)
        tail = marks.pattern(syntax.tail)
        onward = f"{marks.pattern(syntax.head)}|{marks.pattern(syntax.closing)}"
        after = tail or (onward if syntax.closing else "")
        self._closing = rf"{closing}{GAP}(?:{after}|{END})"
        self._seen: set[str] = set()

    def arguments(self, emit: Emit) -> Parser[None]:
        scanner = self._scanner
        emit("{")
        while not (yield from scanner.take(rf"\s*(?:{self._marks.pattern(self._form.closing)})")):
            if self._seen and (yield from scanner.peek(rf"\s*{END}")):
                break
            item = yield from scanner.expect(rf"\s*{self._item}")
            key = item["key"].strip()
            emit(f'{", " if self._seen else ""}"{escaped(key)}": ')
            self._seen.add(key)
            yield from self._value(emit, key, item.groupdict().get("type"))
        emit("}")

    def _value(self, emit: Emit, key: str, stated_type: str | None) -> Parser[None]:
        schema = self._properties.get(key)
        types = types_of(schema, self._root)
        if stated_type in ("string", "true") and (not types or "string" in types):
            types = {"string"}
        is_text = "string" in types and types <= {"string", "null"}
        held, is_streaming = "", False

        def receive(text: str) -> None:
            nonlocal held, is_streaming
            held += text
            if is_text and (is_streaming or len(held) > _LONGEST_NULL):
                emit(("" if is_streaming else '"') + escaped(self._marks.spelt(held)))
                held, is_streaming = "", True

        yield from self._raw_value(key, receive)
        emit(
            '"'
            if is_streaming
            else json.dumps(self._typed(held, schema, types), ensure_ascii=False)
        )

    def _raw_value(self, key: str, receive: Emit) -> Parser[None]:
        scanner, form = self._scanner, self._form
        before, after = map(regex.escape, form.padding)
        is_padded = yield from scanner.take(before)
        closer = self._marks.pattern(filled(form.item_closing, key=key))
        opener = self._marks.pattern(filled(form.item, key=key)) if form.nests else self._item
        padding = f"(?:{after})?" if is_padded or form.padding[1] == "\n" else ""
        ending = rf"(?P<end>{padding}{closer}){GAP}(?:{self._item}|{self._closing}|{END})"
        start = scanner.at

        def is_balanced(end: Match) -> bool:
            value = scanner.text[start : end.start()]
            return len(regex.findall(opener, value)) <= len(regex.findall(closer, value))

        while found := (yield from scanner.until(ending, receive)):
            if found["key"] and self._may_follow(found["key"]):
                break
            if not found["key"]:  # the call seems to end, unless a second closing tag belies that
                tag = yield from scanner.find(f"(?P<stray>{closer})|{opener}", found.end("end"))
                if not (tag and tag["stray"]):
                    break
            receive(found["end"])
            scanner.at = found.end("end")
        else:
            raise Malformed
        if not is_balanced(found):  # the value itself may show a call
            later = yield from scanner.find_all(ending)
            found = next(filter(is_balanced, later[: limits.JSON_DEPTH]), found)
            receive(scanner.text[scanner.at : found.start()])
        scanner.at = found.end("end")

    def _may_follow(self, key: str) -> bool:
        is_closed = self._root.get("additionalProperties") is False
        return key not in self._seen and (key in self._properties or not is_closed)

    def _typed(self, raw: str, schema: Any, types: set[str], depth: int = 0) -> Any:
        may_nest = self._form.nests and types != {"string"} and depth < limits.JSON_DEPTH
        if may_nest and (children := self._children(raw)) is not None:
            return self._nested(children, schema, types, depth)
        text = self._marks.spelt(raw)
        return text if text in choices_of(schema, self._root) else typed(text, types)

    def _children(self, raw: str) -> list[tuple[str, str]] | None:
        """Return each tag's name and text, if `raw` is nothing but tags."""
        opener, closer = self._item, self._marks.pattern(filled(self._form.item_closing, key="$id"))
        children, depth, at, key = [], 0, 0, ""
        for tag in regex.finditer(f"{closer}|{opener}", raw):
            if depth == 0:
                if raw[at : tag.start()].strip() or not tag["key"]:
                    return None
                key, at = tag["key"], tag.end()
            depth += 1 if tag["key"] else -1
            if depth == 0:
                children.append((key, raw[at : tag.start()]))
                at = tag.end()
        return children if children and not depth else None

    def _nested(
        self, children: list[tuple[str, str]], schema: Any, types: set[str], depth: int
    ) -> Any:
        def child(raw: str, inner: Any) -> Any:
            return self._typed(raw, inner, types_of(inner, self._root), depth + 1)

        if "object" not in types and all(key == "item" for key, _ in children):
            return [child(raw, items_of(schema, self._root)) for _, raw in children]
        properties = properties_of(schema, self._root)
        return {key: child(raw, properties.get(key)) for key, raw in children}


def typed(text: str, types: set[str]) -> Any:
    """Return the value of one of `types` that `text` spells in JSON or Python, or else `text`."""
    wanted = {kind for name in types or _PYTHON_TYPES for kind in _PYTHON_TYPES.get(name, ())}
    word = text.strip()
    if not word and "string" not in types and types & {"array", "object"}:
        return [] if "array" in types else {}
    for read in (json.loads, ast.literal_eval) if wanted else ():
        with contextlib.suppress(*_UNREADABLE), without_warnings:
            value = read(word)
            if isinstance(value, float) and value.is_integer() and float not in wanted:
                value = int(value)
            json.dumps(value, ensure_ascii=False, allow_nan=False).encode()
            # Where a string would do, "1,2" and "1.50" keep their characters.
            is_plain = word[0] in "[{" or text in (json.dumps(value), repr(value))
            if type(value) in wanted and (is_plain or (types and "string" not in types)):
                return value
    return text
