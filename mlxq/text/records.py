"""One record of a JSONL file: a text or a chat, and how a model would see it."""

import json
import re
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from mlxq.errors import MlxqError
from mlxq.text.tokenizer import Tokenizer

_ASK_FOR_CAPTION = "Describe this picture."
_LLAVA_MARK = re.compile(r"\n?<image>$|<image>\n?")


@dataclass(frozen=True)
class Chat:
    messages: tuple[Mapping[str, Any], ...]
    tools: list[Any] | None = None
    pictures: tuple[tuple[int, str], ...] = ()  # a message's place, and a file name or data URL


Record = str | Chat


def parse_record(value: Any, where: str) -> Record:
    """The text or chat in a JSON value. `where` is for the message."""
    if isinstance(value, str):
        return value
    fields = _given_fields(value)
    tools = fields["tools"] if isinstance(fields.get("tools"), list) else None
    if "messages" in fields:
        return _chat(_messages(fields["messages"], where), tools, fields)
    if "prompt" in fields and "completion" in fields:
        prompt = _turns(fields["prompt"], "user", where)
        return _chat(prompt + _turns(fields["completion"], "assistant", where), tools, fields)
    if "text" in fields:
        if not isinstance(fields["text"], str):
            raise MlxqError(f'"text" in {where} must be a string.')
        return fields["text"]
    if isinstance(value, dict) and "text" in map(str.lower, value):
        return ""  # a null: an empty cell of an exported table
    found = f" It has {', '.join(map(repr, list(fields)[:8]))[:200]}." if fields else ""
    raise MlxqError(
        f'{where} must be an object with "text", "messages", or "prompt" and "completion".{found}'
    )


def picture_chat(value: Any, where: str) -> Chat | None:
    """Return a record as a chat about its pictures, if it has any. A text is their caption."""
    record = parse_record(value, where)
    if isinstance(record, str):
        turns = _turns(_ASK_FOR_CAPTION, "user", where) + _turns(record, "assistant", where)
        record = _chat(turns, None, _given_fields(value))
    return record if record.pictures else None


def is_record(value: Any) -> bool:
    return not _given_fields(value).keys().isdisjoint({"text", "messages", "prompt"})


def render(record: Record, tokenizer: Tokenizer) -> str:
    """A chat through the model's template, or as plain text if there is none or it refuses."""
    if isinstance(record, str):
        return record
    if tokenizer.has_chat_template:
        with suppress(MlxqError):  # many templates refuse a system or tool turn
            return tokenizer.render_chat(record.messages, record.tools)
    return "\n".join(_plain_turn(message) for message in record.messages)


def _given_fields(value: Any) -> dict[str, Any]:
    """Drop the nulls that a table exported as JSONL has in the columns that a row does not use."""
    items = value.items() if isinstance(value, dict) else ()
    return {key.lower(): item for key, item in items if item is not None}


def _turns(value: Any, role: str, where: str) -> tuple[Mapping[str, Any], ...]:
    if isinstance(value, str):
        return ({"role": role, "content": value},)
    return _messages(value, where)


def _messages(value: Any, where: str) -> tuple[Mapping[str, Any], ...]:
    if not isinstance(value, list) or not all(map(_is_message, value)):
        raise MlxqError(f'The chat in {where} must be a list of objects with "role" and "content".')
    return tuple({**message, "role": message["role"].strip().lower()} for message in value)


def _chat(
    messages: tuple[Mapping[str, Any], ...],
    tools: list[Any] | None,
    fields: Mapping[str, Any],
) -> Chat:
    """Return the chat with its pictures, which are named in its messages or listed beside them."""
    beside = fields.get("images", fields.get("image", []))
    waiting = list(beside) if isinstance(beside, list) else [beside]
    pictures = []
    for place, message in enumerate(messages):
        for part in content if isinstance(content := message.get("content"), list) else ():
            if isinstance(part, dict) and part.get("type") in ("image", "image_url", "input_image"):
                pictures.append((place, _picture_name(part) or (waiting and waiting.pop(0))))
    first = next((n for n, message in enumerate(messages) if message["role"] == "user"), 0)
    pictures = sorted(pictures + [(first, name) for name in waiting], key=lambda pair: pair[0])
    texts = tuple({**message, "content": _text_of(message.get("content"))} for message in messages)
    if pictures:  # the model's own template marks where each goes
        texts = tuple({**m, "content": _LLAVA_MARK.sub("", m["content"])} for m in texts)
    return Chat(texts, tools, tuple((place, _picture_name(name)) for place, name in pictures))


def _picture_name(value: Any) -> str:
    """Return "" for a picture that has no name. Only a model that sees will miss it."""
    if isinstance(value, dict):
        names = (_picture_name(value.get(key)) for key in ("image", "image_url", "url", "path"))
        return next(filter(None, names), "")
    return value if isinstance(value, str) else ""


def _is_message(value: Any) -> bool:
    return (
        isinstance(value, dict)
        and isinstance(value.get("role"), str)
        and ("content" in value or "tool_calls" in value)
    )


def _text_of(content: Any) -> str:
    """Return a message's text. It may be absent beside a tool call, or among other parts."""
    if isinstance(content, list):
        parts = (part.get("text") if isinstance(part, dict) else part for part in content)
        return "\n".join(part for part in parts if isinstance(part, str))
    if isinstance(content, str | None):
        return content or ""
    return json.dumps(content, ensure_ascii=False)


def _plain_turn(message: Mapping[str, Any]) -> str:
    calls = message.get("tool_calls")
    called = json.dumps(calls, ensure_ascii=False) if calls else ""
    return f"{message['role'].capitalize()}: {message['content']}{called}"
