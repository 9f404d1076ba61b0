"""Questions as a model's tokens: a prompt, and each continuation that is to be scored after it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import takewhile
from typing import Any

from mlxq.errors import MlxqError
from mlxq.listener import Listener
from mlxq.text.assistant_turns import tokenized_turn
from mlxq.text.multiple_choice import MultipleChoice
from mlxq.text.questions import FreeAnswer, Question
from mlxq.text.records import Chat
from mlxq.text.tokenizer import Tokenizer
from mlxq.text.windows import encode, shared_start

Ids = tuple[int, ...]


@dataclass(frozen=True)
class Continuation:
    prompt: Ids
    ids: Ids
    ends_turn: bool = False  # a stop token follows, where in plain text any new word may


@dataclass(frozen=True)
class TokenizedQuestion:
    question: Question
    continuations: tuple[Continuation, ...]  # each choice or right answer; else one with no ids


def tokenize_questions(
    tokenizer: Tokenizer, questions: Sequence[Question], longest: int, listener: Listener
) -> list[TokenizedQuestion]:
    """Return the questions that fit in `longest` tokens, and warn of the others."""
    fitting, too_long = [], []
    for question in questions:
        try:
            found = _continuations(tokenizer, question)
        except MlxqError as error:
            raise MlxqError(f"The question in {question.where} cannot be asked. {error}") from error
        if any(len(each.prompt) + max(1, len(each.ids)) > longest for each in found):
            too_long.append(question.where)
        else:
            fitting.append(TokenizedQuestion(question, found))
    if not fitting:
        raise MlxqError(f"Every question, such as {too_long[0]}, has over {longest:,} tokens.")
    if too_long:
        listener.warn(
            f"Left out for having over {longest:,} tokens: {len(too_long):,} of "
            f"{len(questions):,} questions, the first in {too_long[0]}."
        )
    return fitting


def stop_ids(tokenizer: Tokenizer) -> frozenset[int]:
    return tokenizer.stop_ids | tokenizer.turn_end_ids


def _continuations(tokenizer: Tokenizer, question: Question) -> tuple[Continuation, ...]:
    if isinstance(question, MultipleChoice):
        texts = question.labels if question.by_label else question.choices
        return tuple(_plain(tokenizer, question.prompt, text) for text in texts)
    if tokenizer.has_chat_template:
        return tuple(_turn(tokenizer, question.chat, a) for a in question.answers or [None])
    return _without_template(tokenizer, question)


def _without_template(tokenizer: Tokenizer, question: FreeAnswer) -> tuple[Continuation, ...]:
    """Return the answers as text that goes on from the question, as `generate` would have it."""
    prompt = "\n".join(message["content"] for message in question.chat.messages)
    if not question.answers:
        return (Continuation((*tokenizer.opening_ids, *encode(tokenizer, prompt)), ()),)
    return tuple(_plain(tokenizer, prompt, answer["content"]) for answer in question.answers)


def _plain(tokenizer: Tokenizer, prompt: str, text: str) -> Continuation:
    """Tokenize the two as one text, since a word's token holds the space before it."""
    whole = encode(tokenizer, prompt + ("" if prompt[-1:].isspace() else " ") + text)
    start = shared_start(whole, encode(tokenizer, prompt))
    found = Continuation((*tokenizer.opening_ids, *whole[:start]), tuple(whole[start:]))
    if not (found.prompt and found.ids):
        raise MlxqError(f"The tokenizer of {tokenizer.name} has no tokens for it or its answer.")
    return found


def _turn(tokenizer: Tokenizer, chat: Chat, answer: Mapping[str, Any] | None) -> Continuation:
    if answer is None:
        return Continuation(tuple(tokenizer.encode_chat(chat.messages, chat.tools)), (), True)
    whole = Chat((*chat.messages, answer), chat.tools)
    turn, stops = tokenized_turn(tokenizer, whole, len(chat.messages), False), stop_ids(tokenizer)
    ids = tuple(takewhile(lambda token: token not in stops, turn.ids[turn.start :]))
    if not (turn.start and ids):
        raise MlxqError(f"The chat template of {tokenizer.name} leaves out it or its answer.")
    return Continuation(tuple(turn.ids[: turn.start]), ids, turn.start + len(ids) < len(turn.ids))
