"""One record of a JSONL file: a text or a chat, and how a model would see it."""

import json
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from datetime import datetime
from pathlib import Path
from typing import Any

from mlxq.errors import MlxqError
from mlxq.text.chat_layouts import (
    CHAT_KEYS,
    PAIR_KEYS,
    given_fields,
    is_message,
    messages_in,
    parsed_if_json,
)
from mlxq.text.tokenizer import Tokenizer

OTHER_WORDS = "\u2400"  # an answer that starts as no real one does
_ASK_FOR_CAPTION = "Describe this picture."
_PICTURES = ("image", "image_url", "input_image")
_LLAVA_MARK = re.compile(r"\n?<image>$|<image>\n?")
_TODAY = re.compile(r"""strftime_now\(\s*(["'])([ -~]*?)\1\s*\)""")
_ONE_DAY = datetime(2026, 12, 30)


@dataclass(frozen=True)
class Chat:
    messages: tuple[Mapping[str, Any], ...]
    tools: list[Any] | None = None
    pictures: tuple[tuple[int, str], ...] = ()  # a message's place, and a file name or data URL
    folder: Path = Path()  # from which those names start

    @property
    def first_answer(self) -> int | None:
        """The place of the assistant's first turn."""
        return next((n for n, m in enumerate(self.messages) if m["role"] == "assistant"), None)


Record = str | Chat


def parse_record(value: Any, where: str) -> Record:
    """The text or chat in a JSON value. `where` is for the message."""
    if isinstance(value, str):
        return value
    fields = given_fields({"messages": value} if isinstance(value, list) else value)
    if (messages := messages_in(fields, where)) is not None:
        tools = parsed_if_json(fields.get("tools", fields.get("functions")))
        return _chat(messages, tools if isinstance(tools, list) else None, fields)
    if "text" in fields:
        if not isinstance(fields["text"], str):
            raise MlxqError(f'"text" in {where} must be a string.')
        return fields["text"]
    if isinstance(value, dict) and "text" in map(str.lower, value):
        return ""  # a null: an empty cell of an exported table
    found = f" It has {', '.join(map(repr, list(fields)[:8]))[:200]}." if fields else ""
    raise MlxqError(
        f'{where} must be an object with "text", "messages" or "conversations", or with a pair '
        f'such as "prompt" and "completion" or "instruction" and "output".{found}'
    )


def picture_chat(value: Any, where: str) -> Chat | None:
    """Return a record as a chat about its pictures, if it has any. A text is their caption."""
    record = parse_record(value, where)
    if isinstance(record, str):
        turns = [
            {"role": "user", "content": _ASK_FOR_CAPTION},
            {"role": "assistant", "content": record},
        ]
        record = _chat(turns, None, given_fields(value))
    return record if record.pictures else None


def unused_keys(value: Any, record: Record) -> set[str]:
    """Return the keys with words of their own, which `record` does not have."""
    said = record if isinstance(record, str) else "\n".join(m["content"] for m in record.messages)
    read = {"image", "images"}
    if isinstance(record, Chat):
        read |= {*CHAT_KEYS, "history", *(("tools", "functions") if record.tools else ())}
    fields = {key: item for key, item in given_fields(value).items() if key not in read}
    return {
        key for key, item in fields.items() if any(text not in said for text in _sentences(item))
    }


def _sentences(value: Any) -> Iterator[str]:
    if isinstance(value, str) and " " in value.strip():
        yield _LLAVA_MARK.sub("", value).strip()
    for inner in (
        value.values() if isinstance(value, dict) else value if isinstance(value, list) else ()
    ):
        yield from _sentences(inner)


def is_record(value: Any) -> bool:
    if isinstance(value, list):
        return bool(value) and all(map(is_message, value))
    keys = given_fields(value).keys()
    has_pair = any(set(pair) <= keys for pair in PAIR_KEYS)
    return has_pair or not keys.isdisjoint({"text", "prompt", *CHAT_KEYS})


def render(record: Record, tokenizer: Tokenizer) -> str:
    """A chat through the model's template, or as plain text if there is none or it refuses."""
    if isinstance(record, str):
        return record
    if tokenizer.has_chat_template:
        with suppress(MlxqError):  # many templates refuse a system or tool turn
            options = _on_one_day(tokenizer.backend.chat_template)
            return tokenizer.render_chat(record.messages, record.tools, options=options)
    return "\n".join(_plain_turn(message) for message in record.messages)


def _on_one_day(template: object) -> dict[str, str]:
    """Return options that put a fixed date in place of today's, on which no weight may depend."""
    if not (isinstance(template, str) and _TODAY.search(template)):
        return {}
    return {"chat_template": _TODAY.sub(lambda m: json.dumps(_ONE_DAY.strftime(m[2])), template)}


def with_tool_turns_shown(record: Record, tokenizer: Tokenizer) -> Record:
    """Return the record, or if the template would leave out its calls, one with them as text."""
    if isinstance(record, str):
        return record
    said = [m["content"].strip()[:20] for m in record.messages if m["role"] == "tool"]
    without = [{k: v for k, v in m.items() if k != "tool_calls"} for m in record.messages]
    has_calls = any(message.get("tool_calls") for message in record.messages)
    if not (said or has_calls):
        return record
    text = render(record, tokenizer)
    shows_calls = not has_calls or text != render(replace(record, messages=(*without,)), tokenizer)
    if shows_calls and all(
        s in text or json.dumps(s, ensure_ascii=False)[1:-1] in text for s in said
    ):
        return record
    messages = (
        {"role": "user" if m["role"] == "tool" else m["role"], "content": _with_calls(m)}
        for m in record.messages
    )
    return replace(record, messages=(*messages,))


def _chat(
    messages: Sequence[Mapping[str, Any]],
    tools: list[Any] | None,
    fields: Mapping[str, Any],
) -> Chat:
    """Return the chat with its pictures, which are named in its messages or listed beside them."""
    beside = fields.get("images", fields.get("image", []))
    waiting = list(beside) if isinstance(beside, list) else [beside]
    pictures = []
    for place, message in enumerate(messages):
        for part in content if isinstance(content := message.get("content"), list) else ():
            if isinstance(part, dict) and part.get("type") in _PICTURES:
                pictures.append((place, _picture_name(part) or (waiting and waiting.pop(0))))
    first = next((n for n, message in enumerate(messages) if message["role"] == "user"), 0)
    pictures = sorted(pictures + [(first, name) for name in waiting], key=lambda pair: pair[0])
    texts = tuple({**message, "content": _text_of(message.get("content"))} for message in messages)
    texts = tuple(
        {**m, "tool_calls": [*map(_with_object, calls)]}
        if isinstance(calls := m.get("tool_calls"), list)
        else m
        for m in texts
    )
    if pictures:  # the model's own template marks where each goes
        texts = tuple({**m, "content": _LLAVA_MARK.sub("", m["content"])} for m in texts)
    return Chat(texts, tools, tuple((place, _picture_name(name)) for place, name in pictures))


def _with_object(call: Any) -> Any:
    """Return a call with its arguments as templates expect them. OpenAI's API has JSON text."""
    match call:
        case {"function": {"arguments": str(text)} as function}:
            return {**call, "function": {**function, "arguments": parsed_if_json(text)}}
    return call


def _picture_name(value: Any) -> str:
    """Return "" for a picture that has no name. Only a model that sees will miss it."""
    if isinstance(value, dict):
        names = (
            _picture_name(value.get(key)) for key in ("image", "image_url", "url", "bytes", "path")
        )
        return next(filter(None, names), "")
    return value if isinstance(value, str) else ""


def _text_of(content: Any) -> str:
    """Return a message's text. It may be absent beside a tool call, or among other parts."""
    if isinstance(content, list):
        return "\n".join(filter(None, map(_text_of_part, content)))
    if isinstance(content, str | None):
        return content or ""
    return json.dumps(content, ensure_ascii=False)


def _text_of_part(part: Any) -> str:
    if not isinstance(part, dict):
        return _text_of(part)
    if part.get("type") in (*_PICTURES, "audio", "input_audio", "video", "redacted_thinking"):
        return ""
    texts = [part[key] for key in ("text", "thinking", "refusal") if isinstance(part.get(key), str)]
    return texts[0] if texts else _text_of(part)


def _with_calls(message: Mapping[str, Any]) -> str:
    calls = message.get("tool_calls")
    return f"{message['content']}{json.dumps(calls, ensure_ascii=False) if calls else ''}"


def _plain_turn(message: Mapping[str, Any]) -> str:
    return f"{message['role'].capitalize()}: {_with_calls(message)}"
