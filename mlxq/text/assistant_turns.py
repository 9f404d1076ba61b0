"""The assistant's turns in chats, each after the prompt that a model would be given for it."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from mlxq.errors import MlxqError
from mlxq.text.records import OTHER_WORDS, Chat, Record, render, with_tool_turns_shown
from mlxq.text.shipped import HELD_OUT, shipped_records
from mlxq.text.tokenizer import Tokenizer
from mlxq.text.user_file import UserText
from mlxq.text.windows import encode, shared_start

_CALL_TAG = "<tool_call>"  # in data sets that write their calls as text
_SAID = ("content", "reasoning_content", "reasoning", "thinking")
_MOST_TURNS = 4096  # that are tried


@dataclass(frozen=True)
class Turn:
    ids: list[int]  # the prompt, then the answer
    start: int  # of the answer
    call_start: int | None  # of its tool calls, which run to its end


@dataclass(frozen=True)
class Turns:
    turns: list[Turn]
    too_long: int  # how many were passed over for their length
    refused: int  # and because the chat template refuses them


def turns_to_score(tokenizer: Tokenizer, file: UserText | None, tokens: int, longest: int) -> Turns:
    """Return turns from all through the chats: about `tokens` tokens, their prompts included.

    None has more than `longest`. Turns that call tools and those that do not are taken by turns.
    """
    records: Sequence[Record] = [] if file is None else file.content
    if file is None and tokenizer.has_chat_template:
        records = [record for kind in shipped_records(HELD_OUT).values() for record in kind]
    turns: dict[bool, list[tuple[Chat, int]]] = {True: [], False: []}
    chats = [] if isinstance(records, str) else [r for r in records if isinstance(r, Chat)]
    for chat in chats:
        for place, message in enumerate(chat.messages):
            if message["role"] == "assistant" and place:
                calls = bool(message.get("tool_calls")) or _CALL_TAG in message["content"]
                turns[calls].append((chat, place))
    order = sorted(
        (turn, not calls, index)
        for calls, some in turns.items()
        for turn, index in zip(range(_MOST_TURNS), spread(len(some)), strict=False)
    )
    found, too_long, refused = [], 0, 0
    for _, is_plain, index in order:
        try:
            answer = tokenized_turn(tokenizer, *turns[not is_plain][index], calls=not is_plain)
        except MlxqError:
            refused += 1
            continue
        if len(answer.ids) > longest and is_plain:
            answer = replace(answer, ids=answer.ids[: max(longest, answer.start + 1)])
        if len(answer.ids) > longest:
            too_long += 1
        elif 0 < answer.start < len(answer.ids):
            found.append(answer)
            if (tokens := tokens - len(answer.ids)) <= 0:
                break
    return Turns(found, too_long, refused)


def spread(size: int) -> Iterator[int]:
    """Yield 0 to `size`, in an order of which any start is spread over them all."""
    width = max(1, (size - 1).bit_length())
    backwards = (int(f"{number:0{width}b}"[::-1], 2) for number in range(2**width))
    return (number for number in backwards if number < size)


def tokenized_turn(tokenizer: Tokenizer, chat: Chat, place: int, calls: bool) -> Turn:
    """Return the chat through its turn `place`, which starts where other endings part from it."""
    own = chat.messages[place]
    shown = with_tool_turns_shown(replace(chat, messages=chat.messages[: place + 1]), tokenizer)
    assert isinstance(shown, Chat)

    def ids_of(last: Mapping[str, Any]) -> list[int]:
        turns = (*shown.messages[:-1], last)
        if tokenizer.has_chat_template:  # and not `render`, which would fall back on plain text
            text = tokenizer.render_chat(turns, shown.tools)
        else:
            text = render(Chat(turns), tokenizer)
        ids, opening = encode(tokenizer, text.rstrip()), tokenizer.opening_ids
        return ids if ids[: len(opening)] == opening else opening + ids

    def parts_at(other: Mapping[str, Any]) -> int:
        return min(shared_start(ids, ids_of(other)), len(ids) - 1)

    ids = ids_of(last := shown.messages[-1])
    start = parts_at({"role": "assistant", "content": OTHER_WORDS})
    if not calls:
        return Turn(ids, start, None)
    words = own["content"].partition(_CALL_TAG)[0]
    rest = {key: value for key, value in last.items() if key != "tool_calls"}
    call_start = max(start, parts_at(rest | {"content": words + OTHER_WORDS}))
    # Some templates mark all of a turn that calls in another way. Then the call starts at its name.
    said = [text.strip()[-20:] for text in map(own.get, _SAID) if isinstance(text, str)]
    if last.get("tool_calls") and any(s and s in tokenizer.decode(ids[call_start:]) for s in said):
        renamed = {"type": "function", "function": {"name": OTHER_WORDS, "arguments": {}}}
        first = last["tool_calls"][0] if isinstance(last["tool_calls"], list) else None
        calling = [(first if isinstance(first, dict) else {}) | renamed]
        call_start = max(start, parts_at({**last, "tool_calls": calling}))
    return Turn(ids, start, call_start)
