"""Anthropic's /v1/messages."""

import json
import re
from collections.abc import Iterator, Mapping
from typing import Any, Literal

import msgspec

from mlxq.errors import MlxqError
from mlxq.runtime.markup.events import CallStart, Part, Reasoning
from mlxq.server.apis.exchange import BlockExchange, Json, event, new_id
from mlxq.server.apis.openai_fields import read_format
from mlxq.server.refusals import Refusal
from mlxq.server.request import (
    Body,
    Length,
    Request,
    Stops,
    ToolChoice,
    Unsupported,
    read_body,
    read_chat,
)

_UNSUPPORTED: Unsupported = {"container": (), "mcp_servers": ([],)}
_STOP_REASONS = {"stop": "end_turn", "length": "max_tokens", "tool_calls": "tool_use"}
_ERROR_TYPES = {
    400: "invalid_request_error",
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    413: "request_too_large",
    429: "rate_limit_error",
    503: "overloaded_error",
}
# Claude Code starts with this line, which changes with each request and would defeat the cache.
_BILLING = re.compile(r"x-anthropic-billing-header:.*\s*")
_SIGNATURE = "unsigned"  # clients drop a thinking block whose signature is empty


class _Message(msgspec.Struct):
    role: Literal["user", "assistant", "system"]
    content: str | list[Any]


class _ToolChoice(msgspec.Struct):
    type: Literal["auto", "any", "tool", "none"] = "auto"
    name: str = ""
    disable_parallel_tool_use: bool = False


class _Thinking(msgspec.Struct):
    type: str


class _OutputConfig(msgspec.Struct):
    format: Any = None
    effort: str | None = None


class _Body(Body):
    messages: list[_Message] = []
    system: str | list[Any] = ""
    max_tokens: Length | None = None
    stop_sequences: Stops = []
    tools: list[dict[str, Any]] = []
    tool_choice: _ToolChoice = msgspec.field(default_factory=_ToolChoice)
    thinking: _Thinking | None = None
    output_config: _OutputConfig = msgspec.field(default_factory=_OutputConfig)
    output_format: Any = None  # the earlier name of output_config.format


class Messages(BlockExchange):
    def read(self, fields: Mapping[str, Any]) -> Request:
        body, self._id = read_body(fields, _Body, _UNSUPPORTED), new_id("msg_")
        given = [*([_Message("system", body.system)] if body.system else []), *body.messages]
        chat = read_chat(
            [turn for message in given for turn in _turns(message)],
            [*map(_function, body.tools)],
            _tool_choice(body.tool_choice),
            read_format(body.output_config.format or body.output_format),
            body.thinking.type != "disabled" if body.thinking else None,
            body.output_config.effort,
        )
        return Request(body, chat, body.max_tokens, body.stop_sequences)

    def whole(self) -> Json:
        blocks = [_block(part, part.text) for part in self.choices[0].answer.parts if part.is_whole]
        return self._message(self._usage()) | {"content": blocks} | self._ending()

    def opening(self, prompt_tokens: int) -> Iterator[str]:
        usage = {"input_tokens": prompt_tokens, "output_tokens": 0}
        yield _event("message_start", message=self._message(usage))

    def opened(self, index: int, part: Part) -> Iterator[str]:
        block = _block(part, "") | ({"signature": ""} if isinstance(part.start, Reasoning) else {})
        yield _event("content_block_start", index=index, content_block=block)

    def grown(self, index: int, part: Part, text: str) -> Iterator[str]:
        kind = "thinking" if isinstance(part.start, Reasoning) else "text"
        delta = {"type": f"{kind}_delta", kind: text}
        if isinstance(part.start, CallStart):
            delta = {"type": "input_json_delta", "partial_json": text}
        yield _event("content_block_delta", index=index, delta=delta)

    def closed(self, index: int, part: Part) -> Iterator[str]:
        if isinstance(part.start, Reasoning):
            delta = {"type": "signature_delta", "signature": _SIGNATURE}
            yield _event("content_block_delta", index=index, delta=delta)
        yield _event("content_block_stop", index=index)

    def closing(self) -> Iterator[str]:
        yield _event("message_delta", delta=self._ending(), usage=self._usage())
        yield _event("message_stop")

    def failing(self, refusal: Refusal) -> Iterator[str]:
        yield event(self.error(refusal), "error")

    @staticmethod
    def error(refusal: Refusal) -> Json:
        kind = _ERROR_TYPES.get(refusal.status, "api_error")
        return {"type": "error", "error": {"type": kind, "message": str(refusal)}}

    def _message(self, usage: Json) -> Json:
        return {
            "id": self._id,
            "type": "message",
            "role": "assistant",
            "model": self.service.model.name,
            "content": [],
            "stop_reason": None,
            "stop_sequence": None,
            "usage": usage,
        }

    def _ending(self) -> Json:
        (finish,) = self.finishes
        reason = "stop_sequence" if finish.stop else _STOP_REASONS[finish.reason]
        return {"stop_reason": reason, "stop_sequence": finish.stop}

    def _usage(self) -> Json:
        (finish,) = self.finishes
        return {
            "input_tokens": finish.prompt_tokens - finish.cached_tokens,  # here the two add up
            "cache_read_input_tokens": finish.cached_tokens,
            "cache_creation_input_tokens": 0,
            "output_tokens": finish.tokens,
        }


def _event(kind: str, **fields: Any) -> str:
    return event({"type": kind, **fields}, kind)


def _block(part: Part, text: str) -> Json:
    if isinstance(call := part.start, CallStart):
        return {
            "type": "tool_use",
            "id": call.id,
            "name": call.name,
            "input": json.loads(text or "{}"),
        }
    if isinstance(part.start, Reasoning):
        return {"type": "thinking", "thinking": text, "signature": _SIGNATURE}
    return {"type": "text", "text": text}


def _turns(message: _Message) -> list[Json]:
    """Return a message as chat completions has it, after a message for each tool's result in it."""
    results: list[Json] = []
    turn: Json = {"role": message.role, "content": []}
    for block in _blocks(message.content):
        match block:
            case {"type": "thinking", "thinking": str(thought)}:
                turn["reasoning"] = turn.get("reasoning", "") + thought
            case {"type": "redacted_thinking"}:
                continue
            case {"text": str(text)} if message.role == "system" and (line := _BILLING.match(text)):
                if rest := text[line.end() :]:  # a proxy may have joined the blocks
                    turn["content"].append(block | {"text": rest})
            case {"type": "tool_use", "id": str(call_id), "name": name}:
                function = {"name": name, "arguments": block.get("input")}
                turn.setdefault("tool_calls", []).append({"id": call_id, "function": function})
            case {"type": "tool_result", "tool_use_id": str(call_id)}:
                parts = _parts(_blocks(block.get("content") or []))
                flag = [{"type": "text", "text": "Error: "}] if block.get("is_error") else []
                results.append({"role": "tool", "tool_call_id": call_id, "content": flag + parts})
            case _:
                turn["content"].append(block)
    turn["content"] = _parts(turn["content"])
    return results if results and not turn["content"] else [*results, turn]


def _blocks(content: Any) -> list[Any]:
    return content if isinstance(content, list) else [{"type": "text", "text": content}]


def _parts(blocks: list[Any]) -> list[Json]:
    """Return text and pictures. Blocks of text are paragraphs, and not pieces of one."""
    parts: list[Json] = []
    for block in blocks:
        match block:
            case {"type": "text", "text": str(text)} | {
                "type": "document",
                "source": {"type": "text", "data": str(text)},
            }:
                gap = "\n\n" if parts and "text" in parts[-1] else ""
                parts.append({"type": "text", "text": gap + text})
            case {"type": "image", "source": {"type": "base64", "data": str(data)}}:
                parts.append({"type": "image_url", "image_url": f"data:;base64,{data}"})
            case {"type": "image", "source": {"type": "url", "url": str(url)}}:
                parts.append({"type": "image_url", "image_url": url})
            case _:
                raise MlxqError(f"A block is neither text nor a picture: {block!r:.80}.")
    return parts


def _function(tool: Json) -> Json:
    if tool.get("type") not in (None, "custom"):
        raise MlxqError(
            f"mlxq serve has no tool of the type {tool['type']!r:.80}, only custom ones."
        )
    named = {key: tool.get(key) for key in ("name", "description")}
    return named | {"parameters": tool.get("input_schema"), "strict": tool.get("strict")}


def _tool_choice(given: _ToolChoice) -> ToolChoice:
    if given.type == "tool":
        return ToolChoice("required", [given.name], is_single=True)
    return ToolChoice(
        "required" if given.type == "any" else given.type, None, given.disable_parallel_tool_use
    )
