"""The Responses API's items as the messages of a chat."""

from collections.abc import Sequence
from typing import Any

from mlxq.errors import MlxqError
from mlxq.server.apis.exchange import Json


def as_messages(items: Sequence[Any]) -> list[Json]:
    """Return `items` with each answer's reasoning, words and calls in one message."""
    messages: list[Json] = []

    def answer() -> Json:
        if not messages or messages[-1]["role"] != "assistant":
            messages.append({"role": "assistant", "content": []})
        return messages[-1]

    for place, item in enumerate(items):
        match item:
            case {"type": "reasoning"}:
                thoughts = _parts(item.get("content") or item.get("summary") or [])
                text = "\n\n".join(part["text"] for part in thoughts if "text" in part)
                answer()["reasoning"] = answer().get("reasoning", "") + text
            case {"type": "function_call", "call_id": str(call_id), "name": name}:
                function = {"name": name, "arguments": item.get("arguments")}
                answer().setdefault("tool_calls", []).append({"id": call_id, "function": function})
            case {"type": "function_call_output", "call_id": str(call_id), "output": output}:
                messages.append(
                    {"role": "tool", "tool_call_id": call_id, "content": _parts(output)}
                )
            case {"role": "assistant", "content": content}:
                answer()["content"] += _parts(content or "")
            case {"role": role, "content": content}:
                messages.append({"role": role, "content": _parts(content)})
            case _:
                raise MlxqError(
                    f"input[{place}] is no message, reasoning, function call or its output: "
                    f"{item!r:.80}."
                )
    return messages


def _parts(content: Any) -> list[Json]:
    return [*map(_part, content if isinstance(content, list) else [content])]


def _part(given: Any) -> Json:
    match given:
        case str(text) | {"text": str(text)} | {"type": "refusal", "refusal": str(text)}:
            return {"type": "text", "text": text}
        case {"type": "input_image", "image_url": str(url) | {"url": str(url)}}:
            return {"type": "image_url", "image_url": url}
    raise MlxqError(f"A part of the input is neither text nor an image_url: {given!r:.80}.")
