"""A user's file of questions: multiple choice, questions with answers, or questions alone."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from itertools import groupby, islice
from pathlib import Path
from typing import Any

from mlxq import limits
from mlxq.errors import MlxqError
from mlxq.files.textfiles import parse_json
from mlxq.formatting.lists import listed
from mlxq.listener import Listener
from mlxq.text.chat_layouts import CHAT_KEYS, PAIR_KEYS, Message, given_fields, is_message
from mlxq.text.file_parts import Layouts, Part, parts_of
from mlxq.text.multiple_choice import MultipleChoice, has_choices, multiple_choice
from mlxq.text.records import Chat, is_record, parse_record
from mlxq.text.tables import mmlu_header

_ASKING = ("instruction", "prompt", "question", "query", "problem", "input", "q", "text")
_ANSWERING = (
    *dict.fromkeys(answering for _, answering in PAIR_KEYS),
    *("answers", "target", "ideal", "expected", "label", "a"),
)
_PLAIN_LINE = "text line"
_AROUND = ("system", "system_prompt", "history", "tools", "functions", "image", "images")


@dataclass(frozen=True)
class FreeAnswer:
    where: str  # its place in the file
    chat: Chat  # up to where the answer starts
    answers: tuple[Mapping[str, Any], ...]  # the assistant's turns that count as right, if any

    @property
    def asked(self) -> str:
        return str(self.chat.messages[-1]["content"])


Question = MultipleChoice | FreeAnswer


def read_questions(path: Path, listener: Listener) -> list[Question]:
    """Return every question in a file or folder. Plain text has one to a line, with no answers."""
    records = list(islice(_records(path, listener), limits.QUESTIONS + 1))
    if not records:
        raise MlxqError(f"{path} holds no questions.")
    if len(records) > limits.QUESTIONS:
        raise MlxqError(f"{path} has over the limit of {limits.QUESTIONS:,} questions.")
    offered = iter(multiple_choice([record for record in records if has_choices(record[0])]))
    questions: list[Question] = [
        next(offered) if has_choices(fields) else _free_answer(fields, where)
        for fields, where in records
    ]
    unanswered = [
        fields
        for (fields, _), question in zip(records, questions, strict=True)
        if not has_answer(question)
    ]
    if any(len(fields) > 1 for fields in unanswered):
        keys = listed(dict.fromkeys(repr(key[:40]) for fields in unanswered for key in fields), 8)
        listener.warn(
            f'{path}: {len(unanswered):,} of {len(questions):,} questions have no "answer", so '
            f"they are only compared with the source. They have {keys}."
        )
    return questions


def has_answer(question: Question) -> bool:
    if isinstance(question, MultipleChoice):
        return question.right is not None
    return bool(question.answers)


def _records(path: Path, listener: Listener) -> Iterator[tuple[dict[str, Any], str]]:
    layouts = Layouts(_is_question, 'a column "question", "prompt" or "messages"', mmlu_header)
    for part in _by_line(parts_of(path, listener, layouts)):
        value = part.text if part.unit == _PLAIN_LINE else parse_json(part.text, part.where)
        match value:
            case {"examples": list(examples)}:  # BIG-Bench's
                for number, example in enumerate(examples, 1):
                    yield _fields(example), f"example {number} of {part.file}"
            case _:
                yield _fields(value), part.where


def _is_question(value: Any) -> bool:
    keys = {key.strip() for key in given_fields(value)}
    return is_record(value) or not keys.isdisjoint({*_ASKING, "question_stem", "ctx", "examples"})


def _by_line(parts: Iterator[Part]) -> Iterator[Part]:
    """Yield records as they are, and plain text as its lines."""
    for (file, unit), some in groupby(parts, lambda part: (part.file, part.unit)):
        if unit:
            yield from some
            continue
        lines = map(str.strip, "".join(part.text for part in some).split("\n"))
        yield from (Part(line, file, _PLAIN_LINE, n) for n, line in enumerate(lines, 1) if line)


def _fields(value: Any) -> dict[str, Any]:
    """Return a record's fields, less a table's empty cells."""
    if not isinstance(value, dict):
        return {"messages" if isinstance(value, list) else "question": value}
    items = given_fields(value).items()
    return {key.strip(): v for key, v in items if not isinstance(v, str) or v.strip()}


def _free_answer(fields: Mapping[str, Any], where: str) -> FreeAnswer:
    given = next((fields[key] for key in _ANSWERING if key in fields), "")
    given = given.get("text", given) if isinstance(given, dict) and "answers" in fields else given
    is_several = isinstance(given, list) and not any(map(is_message, given))
    chats = [_chat(fields, each, where) for each in ((given or [""]) if is_several else [given])]
    if chats[0].pictures:
        raise MlxqError(f"{where} has a picture. --answers takes questions in text alone.")
    turns = [chat.messages[-1] for chat in chats if chat.messages]
    is_answered = bool(turns) and turns[0]["role"] == "assistant"
    before = chats[0].messages[: -1 if is_answered else None]
    if not any(message["role"] == "user" and message["content"].strip() for message in before):
        raise MlxqError(f"{where} has no question.")
    answers: list[Message] = [{**turn, "content": turn["content"].strip()} for turn in turns]
    answers = [turn for turn in answers if turn["content"] or turn.get("tool_calls")]
    return FreeAnswer(where, replace(chats[0], messages=before), (*answers,) if is_answered else ())


def _chat(fields: Mapping[str, Any], answer: Any, where: str) -> Chat:
    """Return a record's chat, with `answer` last unless it has its own."""
    answer = answer if isinstance(answer, str | list | dict) else str(answer)
    record = {key: fields[key] for key in _AROUND if key in fields} | {"answer": answer}
    chat_key = next((key for key in CHAT_KEYS if key in fields), None)
    asking = next((key for key in _ASKING if key in fields), None)
    if chat_key and not (chat_key == "chosen" and asking):
        record[chat_key] = fields[chat_key]
    elif asking:
        record |= {
            key: fields[key] for key in ("input", "context") if key in fields.keys() - {asking}
        }
        asked = fields[asking]
        is_typed = isinstance(asked, str) and asking != "prompt"  # which is kept as trained on
        record["question"] = asked.strip() if is_typed else asked
    else:
        found = f" It has {listed((repr(key[:40]) for key in fields), 8)}." if fields else ""
        raise MlxqError(
            f'{where} must have "question" and "answer", "prompt" and "completion", or '
            f'"messages".{found}'
        )
    chat = parse_record(record, where)
    assert isinstance(chat, Chat)
    return chat
