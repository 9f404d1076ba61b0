"""A chat's messages in the shape that one model's template takes."""

import hashlib
import itertools
import json
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from mlxq.runtime.markup.events import CALL_ID_LENGTH
from mlxq.runtime.markup.syntax import CallSyntax, filled, write_calls
from mlxq.text.tokenizer import Message

_PLAIN_ID = re.compile(rf"[A-Za-z0-9]{{{CALL_ID_LENGTH}}}")


@dataclass(frozen=True)
class CallStyle:
    """How a template wants an earlier call."""

    id_form: str = ""  # with $id, $name and $index; empty for any
    arguments_as_text: bool = False
    empty_content: str | None = ""
    written_as: CallSyntax | None = None  # into the content, as the template leaves calls out


def with_turns_joined(messages: Sequence[Message], shows: Callable[..., bool]) -> list[Message]:
    """Return `messages` in an order of roles that the template `shows`, with every text in place.

    System messages at the start are joined. One that the template would refuse or drop becomes the
    user's, and turns of one role are joined if it needs roles to alternate.
    """
    turns = _joined(messages, lambda role, place: role == "system" and place == 0)
    for place, turn in enumerate(turns):
        probe = ("user", "assistant", "system", "user") if place else ("system", "user")
        if turn["role"] == "system" and not shows(*probe):
            turns[place] = {**turn, "role": "user"}
    return _joined(
        turns, lambda role, _: role in ("user", "assistant") and not shows("user", "user")
    )


def _joined(messages: Sequence[Message], joins: Callable[[str, int], bool]) -> list[Message]:
    turns: list[Message] = []
    for role, run in itertools.groupby(messages, lambda message: message["role"]):
        group = list(run)
        has_calls = any(each.get("tool_calls") for each in group[:-1])
        if group[1:] and not has_calls and joins(role, len(turns)):
            content = "\n\n".join(each["content"] for each in group if each["content"])
            pictures = [picture for each in group for picture in each.get("pictures", ())]
            group = [
                {**group[-1], "content": content} | ({"pictures": pictures} if pictures else {})
            ]
        turns += group
    return turns


def with_calls_styled(messages: Sequence[Message], style: CallStyle) -> list[Message]:
    """Return `messages` with their calls in `style`, and each result tied to its call."""
    turns: list[Message] = []
    made: dict[str, tuple[str, str]] = {}  # by the client's id: ours, and the tool's name
    indices = itertools.count()
    for message in messages:
        turn = dict(message)
        if calls := turn.get("tool_calls"):
            turn["tool_calls"] = [_styled(call, style, next(indices), made) for call in calls]
            if style.written_as:
                turn["content"] += write_calls(style.written_as, [c["function"] for c in calls])
            turn["content"] = turn["content"] or style.empty_content
        elif (given := str(turn.get("tool_call_id"))) in made:
            turn = {"name": made[given][1], **turn, "tool_call_id": made[given][0]}
        turns.append(turn)
    return turns


def _styled(call: Message, style: CallStyle, index: int, made: dict[str, tuple[str, str]]) -> Any:
    given, function = str(call.get("id", index)), dict(call["function"])
    digest = hashlib.sha256(given.encode()).hexdigest()[:CALL_ID_LENGTH]
    plain = given if _PLAIN_ID.fullmatch(given) else digest
    own = filled(style.id_form, id=plain, name=function["name"], index=index) or given
    made[given] = own, function["name"]
    if style.arguments_as_text:
        function["arguments"] = json.dumps(function["arguments"], ensure_ascii=False)
    return {**call, "function": function} | ({"id": own} if style.id_form else {})
