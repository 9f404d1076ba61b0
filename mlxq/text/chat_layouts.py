"""The ways in which data sets spell a chat, each turned into messages with a role and content."""

import json
from collections.abc import Iterator, Mapping
from contextlib import suppress
from itertools import zip_longest
from typing import Any

from mlxq.errors import MlxqError

Message = dict[str, Any]

CHAT_KEYS = ("messages", "conversations", "conversation", "chosen")
_ANSWER_KEYS = ("chosen", "response", "output", "answer")  # beside a chat that ends in a question
# In the order of preference: Alpaca's, and then plain pairs.
PAIR_KEYS = (
    *(("instruction", answer) for answer in ("output", "response")),
    *(("prompt", answer) for answer in ("completion", "response", "chosen", "output")),
    *(("question", answer) for answer in ("answer", "response")),
    ("query", "response"),
    ("input", "output"),
)
_ROLES = {
    "human": "user",
    **dict.fromkeys(("gpt", "bot", "model", "function_call"), "assistant"),
    **dict.fromkeys(("observation", "function", "function_response"), "tool"),
}


def given_fields(value: Any) -> dict[str, Any]:
    """Drop the nulls that an exported table has in the columns that a row does not use."""
    items = value.items() if isinstance(value, dict) else ()
    return {key.lower(): item for key, item in items if item is not None}


def is_message(value: Any) -> bool:
    fields = given_fields(value)
    if isinstance(fields.get("from"), str):
        return "value" in fields
    has_content = not {"content", "tool_calls", "function_call"}.isdisjoint(
        map(str.lower, fields and value)
    )
    return isinstance(fields.get("role"), str) and has_content


def messages_in(fields: Mapping[str, Any], where: str) -> list[Message] | None:
    """Return a record's chat, with what it gives beside it as `system`; None if it has none."""
    pair = next((pair for pair in PAIR_KEYS if set(pair) <= fields.keys()), None)
    is_usual = "messages" in fields or pair == ("prompt", "completion")
    if "text" in fields and not is_usual:
        return None  # the publisher's own rendering
    key = next((key for key in CHAT_KEYS if key in fields), None)
    if pair and key in (None, "chosen"):
        messages = _pair(fields, *pair, where)
    elif key == "chosen" and isinstance(fields[key], str):
        messages = _turns(fields[key], "assistant", where)
    elif key:
        messages = _messages(_as_turns(parsed_if_json(fields[key]), where), where)
        answer = next(
            (fields[name] for name in _ANSWER_KEYS if name in fields.keys() - {key}), None
        )
        if answer and messages and messages[-1]["role"] == "user":
            messages += _turns(answer, "assistant", where)
    else:
        return None
    system = fields.get("system") or fields.get("system_prompt")
    if system and not any(m["role"] == "system" and m.get("content") == system for m in messages):
        messages.insert(0, {"role": "system", "content": system})
    return messages


def parsed_if_json(value: Any) -> Any:
    """A table's cell often holds a list as JSON text."""
    with suppress(ValueError, RecursionError):
        return json.loads(value) if isinstance(value, str) else value
    return value


def _pair(fields: Mapping[str, Any], asking: str, answering: str, where: str) -> list[Message]:
    asked, more = fields[asking], fields.get("input") or fields.get("context")
    if asking in ("instruction", "question") and isinstance(asked, str) and isinstance(more, str):
        asked = f"{asked}\n\n{more}"
    earlier = parsed_if_json(fields.get("history") or [])
    if not isinstance(earlier, list) or any(type(t) is not list or len(t) != 2 for t in earlier):
        raise MlxqError(f'"history" in {where} must be a list of questions with their answers.')
    messages = []
    for question, answer in (*earlier, (asked, fields[answering])):
        asks, answers = _turns(question, "user", where), _turns(answer, "assistant", where)
        messages += answers if asks and asks[-1] in answers else asks + answers
    return messages


def _turns(value: Any, role: str, where: str) -> list[Message]:
    if isinstance(value, list) and value and all(isinstance(each, str) for each in value):
        value = value[0]  # of several answers that count as right
    if isinstance(value, list) or is_message(value):
        return _messages(value if isinstance(value, list) else [value], where)
    return [{"role": role, "content": value}]


def _as_turns(chat: Any, where: str) -> Any:
    """Return a list of messages for a chat that is stored by columns, or as XTuner's pairs."""
    if isinstance(chat, dict) and chat and all(isinstance(v, list) for v in chat.values()):
        return [dict(zip(chat, row, strict=True)) for row in zip_longest(*chat.values())]
    if isinstance(chat, list) and all({"input", "output"} <= given_fields(t).keys() for t in chat):
        pairs = (
            {key: turn.get(key) for key in ("system", "input", "output")}
            for turn in map(given_fields, chat)
        )
        return [
            message for pair in pairs for message in messages_in(given_fields(pair), where) or ()
        ]
    return chat


def _messages(value: Any, where: str) -> list[Message]:
    if not isinstance(value, list) or not all(map(is_message, value)):
        raise MlxqError(
            f'The chat in {where} must be a list of objects with "role" and "content", or "from" '
            'and "value".'
        )
    return [message for each in value for message in _plain(given_fields(each))]


def _plain(fields: Message) -> Iterator[Message]:
    """Yield a message, with its `tool_use` parts as calls and its `tool_result` parts before it."""
    stated = str(fields.pop("from", None) or fields["role"]).strip().lower()
    content, calls = fields.pop("value", fields.get("content")), []
    call = parsed_if_json(content) if stated == "function_call" else None
    if isinstance(call, dict) and "name" in call:
        content, calls = "", [_call(call, "arguments")]
    elif isinstance(call := fields.pop("function_call", None), dict):
        calls = [_call(call, "arguments")]
    elif isinstance(content, list):
        kinds = [part.get("type") if isinstance(part, dict) else None for part in content]
        parts = list(zip(kinds, content, strict=True))
        for result in (part for kind, part in parts if kind == "tool_result"):
            answer = {"role": "tool", "content": result.get("content")}
            yield answer | {"tool_call_id": result.get("tool_use_id")}
        calls = [_call(part, "input") for kind, part in parts if kind == "tool_use"]
        content = [part for kind, part in parts if kind not in ("tool_use", "tool_result")]
        if "tool_result" in kinds and not (content or calls):
            return
    message = fields | {"role": _ROLES.get(stated, stated), "content": content}
    yield message | ({"tool_calls": calls} if calls else {})


def _call(part: Mapping[str, Any], arguments_key: str) -> dict[str, Any]:
    function = {"name": part.get("name"), "arguments": part.get(arguments_key, {})}
    return {"type": "function", "function": function} | ({"id": part["id"]} if "id" in part else {})
