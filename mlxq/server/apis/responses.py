"""OpenAI's /v1/responses."""

import itertools
import json
from collections.abc import Iterator, Mapping
from typing import Any

import msgspec

from mlxq import limits
from mlxq.errors import MlxqError
from mlxq.runtime.markup.events import CallStart, Part, Reasoning
from mlxq.server.apis.exchange import BlockExchange, Json, event, new_id
from mlxq.server.apis.openai_fields import read_format, read_tool_choice
from mlxq.server.apis.response_items import as_messages
from mlxq.server.refusals import Refusal, too_large
from mlxq.server.request import Body, Length, Request, read_body, read_chat

_UNSUPPORTED = {"background": (False,), "conversation": (), "prompt": (), "top_logprobs": (0,)}


class _Reasoning(msgspec.Struct):
    effort: str | None = None


class _Body(Body):
    input: str | list[Any] = []
    instructions: str | None = None
    previous_response_id: str | None = None
    store: bool = True
    max_output_tokens: Length | None = None
    tools: list[dict[str, Any]] = []
    tool_choice: Any = "auto"
    parallel_tool_calls: bool = True
    text: dict[str, Any] = {}
    reasoning: _Reasoning = msgspec.field(default_factory=_Reasoning)
    metadata: dict[str, str] = {}
    include: list[str] = []


class Responses(BlockExchange):
    def read(self, fields: Mapping[str, Any]) -> Request:
        body = self._body = read_body(fields, _Body, _UNSUPPORTED)
        if "message.output_text.logprobs" in body.include:
            raise MlxqError("/v1/responses gives no logprobs. Use /v1/chat/completions.")
        self._id, self._numbers = new_id("resp_"), itertools.count()
        self._items = self._with_stored(body)
        opening = [{"role": "system", "content": body.instructions}] if body.instructions else []
        chat = read_chat(
            [*opening, *as_messages(self._items)],
            [*map(_function, body.tools)],
            read_tool_choice(body.tool_choice, body.parallel_tool_calls),
            read_format(body.text.get("format")),
            None,
            body.reasoning.effort,
        )
        return Request(body, chat, body.max_output_tokens)

    def whole(self) -> Json:
        return self._finished(keeps_broken_calls=False)

    def opening(self, prompt_tokens: int) -> Iterator[str]:
        for name in ("response.created", "response.in_progress"):
            yield self._event(name, response=self._response("in_progress"))

    def opened(self, index: int, part: Part) -> Iterator[str]:
        item = self._item(index, part) | {"status": "in_progress"}
        empty: Json = {"arguments": ""} if isinstance(part.start, CallStart) else {"content": []}
        yield self._event("response.output_item.added", output_index=index, item=item | empty)
        if not isinstance(part.start, CallStart):
            yield self._within(
                "content_part.added", index, part, part=_content(part) | {"text": ""}
            )

    def grown(self, index: int, part: Part, text: str) -> Iterator[str]:
        yield self._within(f"{_kind(part)}.delta", index, part, delta=text)

    def closed(self, index: int, part: Part) -> Iterator[str]:
        if isinstance(part.start, CallStart):
            done = {"name": part.start.name, "arguments": part.text}
            yield self._within(f"{_kind(part)}.done", index, part, **done)
        else:
            yield self._within(f"{_kind(part)}.done", index, part, text=part.text)
            yield self._within("content_part.done", index, part, part=_content(part))
        yield self._event(
            "response.output_item.done", output_index=index, item=self._item(index, part)
        )

    def closing(self) -> Iterator[str]:
        response = self._finished(keeps_broken_calls=True)
        yield self._event(f"response.{response['status']}", response=response)

    def failing(self, refusal: Refusal) -> Iterator[str]:
        cause = {"code": "server_error", "message": str(refusal)}
        yield self._event("response.failed", response=self._response("failed") | {"error": cause})
        yield self._event("error", **cause, param=None, **self.error(refusal))

    def _with_stored(self, body: _Body) -> list[Any]:
        """Return the input's items, after the previous response's and with references looked up."""
        given = (
            [{"role": "user", "content": body.input}] if isinstance(body.input, str) else body.input
        )
        earlier: list[Json] = (
            [{"id": body.previous_response_id}] if body.previous_response_id else []
        )
        items, size = list[Any](), 0
        for item in (*earlier, *given):
            match item:
                case {"id": str(key), **rest} if rest in ({}, {"type": "item_reference"}):
                    size += len(stored := self.service.responses.get(key))
                    if size > limits.REQUEST_BYTES:
                        raise too_large("With what it refers to, the request", limits.REQUEST_BYTES)
                    items += json.loads(stored)
                case _:
                    items.append(item)
        return items

    def _finished(self, keeps_broken_calls: bool) -> Json:
        (finish,), parts = self.finishes, self.choices[0].answer.parts
        output = [
            self._item(n, part)
            for n, part in enumerate(parts)
            if part.is_whole or keeps_broken_calls
        ]
        if self._body.store:
            self.service.responses.put(self._id, self._items + output)
            for item in output:
                self.service.responses.put(item["id"], [item])
        is_cut = finish.reason == "length"
        return self._response("incomplete" if is_cut else "completed") | {
            "output": output,
            "incomplete_details": {"reason": "max_output_tokens"} if is_cut else None,
            "usage": {
                "input_tokens": finish.prompt_tokens,
                "input_tokens_details": {
                    "cached_tokens": finish.cached_tokens,
                    "cache_write_tokens": 0,
                },
                "output_tokens": finish.tokens,
                "output_tokens_details": {"reasoning_tokens": finish.reasoning_tokens},
                "total_tokens": finish.prompt_tokens + finish.tokens,
            },
        }

    def _response(self, status: str) -> Json:
        body = self._body
        echoed = (
            "instructions", "previous_response_id", "store", "max_output_tokens", "tools",
            "tool_choice", "parallel_tool_calls", "temperature", "top_p", "metadata",
        )  # fmt: skip
        return {
            "id": self._id,
            "object": "response",
            "created_at": self.created,
            "model": self.service.model.name,
            "status": status,
            "output": [],
            "error": None,
            "incomplete_details": None,
            "usage": None,
            "text": body.text | {"format": body.text.get("format") or {"type": "text"}},
            **{name: getattr(body, name) for name in echoed},
        }

    def _item(self, index: int, part: Part) -> Json:
        item: Json = {
            "id": self._item_id(index, part),
            "status": "completed" if part.is_whole else "incomplete",
        }
        if isinstance(call := part.start, CallStart):
            return item | {
                "type": "function_call",
                "call_id": call.id,
                "name": call.name,
                "arguments": part.text,
            }
        if isinstance(part.start, Reasoning):
            return item | {"type": "reasoning", "summary": [], "content": [_content(part)]}
        return item | {"type": "message", "role": "assistant", "content": [_content(part)]}

    def _item_id(self, index: int, part: Part) -> str:
        prefix = {"function_call_arguments": "fc", "reasoning_text": "rs", "output_text": "msg"}
        return f"{prefix[_kind(part)]}_{self._id.removeprefix('resp_')}{index}"

    def _within(self, name: str, index: int, owner: Part, /, **fields: Any) -> str:
        """Return an event about the one content of an item."""
        place: Json = {"item_id": self._item_id(index, owner), "output_index": index}
        place |= {} if isinstance(owner.start, CallStart) else {"content_index": 0}
        place |= {"logprobs": []} if name.startswith("output_text") else {}
        return self._event(f"response.{name}", **place, **fields)

    def _event(self, kind: str, **fields: Any) -> str:
        return event({"type": kind, "sequence_number": next(self._numbers), **fields}, kind)


def _kind(part: Part) -> str:
    if isinstance(part.start, CallStart):
        return "function_call_arguments"
    return "reasoning_text" if isinstance(part.start, Reasoning) else "output_text"


def _content(part: Part) -> Json:
    extras: Json = {} if isinstance(part.start, Reasoning) else {"annotations": [], "logprobs": []}
    return {"type": _kind(part), "text": part.text, **extras}


def _function(tool: Json) -> Json:
    if tool.get("type") != "function":
        raise MlxqError(
            f"mlxq serve has no tool of the type {tool.get('type')!r:.80}, only functions."
        )
    return {key: value for key, value in tool.items() if key != "type"}
