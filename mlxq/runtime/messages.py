"""A caller's messages, tools and template options, checked and put as templates expect them."""

import contextlib
import inspect
import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from mlxq.errors import MlxqError
from mlxq.files.textfiles import parse_json
from mlxq.formatting.lists import listed
from mlxq.listener import Listener
from mlxq.models.mlx_vlm_bridge import PICTURE_PLACE
from mlxq.text.tokenizer import Message, Tokenizer

_ROLES = {role: role for role in ("system", "user", "assistant", "tool")} | {"developer": "system"}
# A processor may take all but the first as files and addresses to open.
_NOT_OPTIONS = ("messages", "image", "images", "audio", "audios", "video", "videos")
_SURROGATE = re.compile(r"(?i)\\ud[89a-f]")
_GREETING = [{"role": "user", "content": "Hello"}]


@dataclass(frozen=True)
class TemplateInputs:
    """What a chat template takes beside the messages."""

    tools: Sequence[Mapping[str, Any]] = ()
    options: Mapping[str, Any] = field(default_factory=dict)  # such as enable_thinking

    def __bool__(self) -> bool:
        return bool(self.tools or self.options)

    def check(self, tokenizer: Tokenizer, listener: Listener) -> None:
        """Refuse what would replace the template or be left out by it."""
        if self and not tokenizer.has_chat_template:
            raise MlxqError(
                f"Tools and template options need a chat template, and {tokenizer.name} has none."
            )
        own = inspect.signature(tokenizer.backend.apply_chat_template).parameters
        template = tokenizer.backend.chat_template
        for name in self.options:
            if name in {*own, *_NOT_OPTIONS} - {"documents", "thinking", "enable_thinking"}:
                raise MlxqError(f"{name!r} is not an option of a chat template: mlxq sets it.")
        if template and (unused := [name for name in self.options if name not in str(template)]):
            names = listed(map(repr, unused))
            listener.warn(f"The chat template of {tokenizer.name} does not use {names}.")
        if self.tools:
            shown = tokenizer.render_chat(_GREETING, self.tools, True, self.options)
            if shown == tokenizer.render_chat(_GREETING, None, True, self.options):
                raise MlxqError(f"The chat template of {tokenizer.name} has no place for tools.")


def read_tools(value: Any, where: str) -> list[dict[str, Any]]:
    """Return OpenAI's list of tools. A function may also stand without its wrapper."""
    if not isinstance(value, list):
        raise MlxqError(f"{where} must be a list of tools.")
    tools = []
    for place, tool in enumerate(value, 1):
        function = tool.get("function", tool) if isinstance(tool, Mapping) else None
        if not (
            isinstance(function, Mapping)
            and isinstance(function.get("name"), str)
            and isinstance(function.get("parameters") or {}, Mapping)
        ):
            raise MlxqError(
                f"Tool {place} of {where} must be like "
                '{"type": "function", "function": {"name": ..., "parameters": ...}}.'
            )
        given = {key: item for key, item in function.items() if item is not None}
        tools.append({"type": "function", "function": given})
    return tools


def read_messages(value: Sequence[Any]) -> tuple[list[Message], list[tuple[int, str]]]:
    """Return OpenAI's messages with plain text, and each picture's message and name or URL.

    In the text, PICTURE_PLACE stands where each picture did.
    """
    messages: list[Message] = []
    pictures = []
    for place, given in enumerate(value):
        where = f"messages[{place}]"
        role = given.get("role") if isinstance(given, Mapping) else None
        if not isinstance(role, str) or role not in _ROLES:
            raise MlxqError(f"{where} must have a role: system, user, assistant or tool.")
        message = {key: item for key, item in given.items() if item is not None}
        text, names = _content(message.get("content", ""), where)
        if names and role not in ("user", "tool"):
            raise MlxqError(f"{where} has a picture, which only a user's or a tool's message may.")
        pictures += [(place, name) for name in names]
        if calls := message.pop("tool_calls", None):
            message["tool_calls"] = _calls(calls, where)
        if thought := message.get("reasoning_content") or message.get("reasoning"):
            # gpt-oss's template has its own name for it, and takes words or thoughts with a call.
            message |= {"reasoning_content": thought} | (
                {} if calls and text else {"thinking": thought}
            )
        messages.append(message | {"role": _ROLES[role], "content": text})
    if messages and messages[-1].get("tool_calls"):
        raise MlxqError("The last message calls a tool. Add the result, with the role 'tool'.")
    if messages and messages[-1]["role"] == "assistant" and not messages[-1]["content"]:
        messages.pop()  # an answer with no start
    if not messages:
        raise MlxqError("There are no messages to answer.")
    return messages, pictures


def _content(content: Any, where: str) -> tuple[str, list[str]]:
    if isinstance(content, str):
        return checked_text(content), []
    if not isinstance(content, list | tuple):
        raise MlxqError(f"The content of {where} must be a string or a list of parts.")
    texts, names = [], []
    for part in content:
        match part:
            case {"type": "text", "text": str(text)}:
                texts.append(checked_text(text))
            case {"type": "refusal", "refusal": str(text)}:
                texts.append(checked_text(text))
            case {"type": "image_url", "image_url": {"url": str(name)} | str(name)}:
                texts.append(PICTURE_PLACE)
                names.append(name)
            case _:
                raise MlxqError(
                    f"A part of {where} is neither text nor an image_url: {part!r:.80}."
                )
    return "".join(texts), names


def _calls(calls: Any, where: str) -> list[dict[str, Any]]:
    """Return the calls with their arguments as objects. OpenAI's API holds those as JSON text."""
    read: list[dict[Any, Any]] = []
    for call in calls if isinstance(calls, list | tuple) else [None]:
        match call:
            case {"function": {"name": str(name), **rest}, **others}:
                arguments = rest.get("arguments") or {}
            case _:
                raise MlxqError(f"Each tool call of {where} must have a function with a name.")
        function = {"name": name, "arguments": _arguments(arguments)}
        read.append({"type": "function", **others, "function": function})
    return read


def _arguments(given: Any) -> Mapping[str, Any]:
    """Return an object, which templates need, also for a call that was cut short or malformed."""
    if isinstance(given, str):
        with contextlib.suppress(MlxqError):
            given = parse_mended_json(given, "The arguments")
    return given if isinstance(given, Mapping) else {"unreadable_arguments": given}


def parse_mended_json(text: str, name: str) -> Any:
    """Return the value in `text`, with U+FFFD for half an emoji, as JavaScript cuts strings."""
    value = parse_json(text, name)
    if not _SURROGATE.search(text):
        return value
    written = json.dumps(value, ensure_ascii=False).encode("utf-16", "surrogatepass")
    return json.loads(written.decode("utf-16", "replace"))


def checked_text(text: str) -> str:
    """Refuse lone surrogates, as which Python hands over an argument that is not UTF-8."""
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise MlxqError(f"The prompt is not UTF-8 text (character {error.start}).") from error
    return text
