"""A chat: its messages, and the cache that is kept between its turns."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

from mlxq.errors import MlxqError
from mlxq.listener import Listener
from mlxq.pictures.processor import PictureChat
from mlxq.runtime.generation import Generation
from mlxq.runtime.model import LoadedModel
from mlxq.runtime.options import GenerationOptions
from mlxq.runtime.prompts import Prompt, chat_prompt, opening_messages, picture_prompt
from mlxq.text.tokenizer import Message

if TYPE_CHECKING:
    from PIL.Image import Image


@dataclass(frozen=True)
class _Question:
    text: str
    pictures: Sequence["Image"] = ()


class MessageTooLong(MlxqError):
    """The chat is unchanged, and can go on."""


class Conversation:
    def __init__(
        self,
        model: LoadedModel,
        options: GenerationOptions,
        system_prompt: str | None,
        listener: Listener,
    ) -> None:
        if not model.tokenizer.has_chat_template:
            raise MlxqError(
                f"{model.name} has no chat template, so it cannot chat. "
                "Use `mlxq generate` to continue a text with it."
            )
        self._model, self._options, self._listener = model, options, listener
        self._opening = opening_messages(system_prompt)
        self._turns: list[tuple[_Question, Generation]] = []
        self._context = model.new_context()
        # A template that fails does so now, before the user has typed.
        self._prompt(_Question("Hello"))

    def ask(self, text: str, pictures: Sequence["Image"] = ()) -> Generation:
        """The answer, to be read by the caller. As much as was read becomes part of the chat."""
        prompt = self._fitting_prompt(question := _Question(text, pictures))
        answer = Generation(self._model, prompt, self._options, self._listener, self._context)
        self._context = answer.context
        self._turns.append((question, answer))
        return answer

    def reset(self) -> None:
        self._turns.clear()

    def _fitting_prompt(self, question: _Question) -> Prompt:
        """When the context is full, leave out enough old turns that the cache lasts a while."""
        prompt, limit = self._prompt(question), self._model.limit
        if limit is None or len(prompt.ids) <= limit.length * 7 // 8:
            return prompt
        if len(self._prompt(question, len(self._turns)).ids) > limit.length:
            raise MessageTooLong(
                f"That message does not fit the {limit.length} positions of {self._model.name}."
            )
        if not self._turns:
            return prompt
        while self._turns and len(prompt.ids) > limit.length // 2:
            del self._turns[0]
            prompt = self._prompt(question)
        self._listener.warn(
            f"The chat has outgrown the {limit.length} positions of {self._model.name}, "
            "so its oldest turns are left out."
        )
        return prompt

    def _prompt(self, question: _Question, first_turn: int = 0) -> Prompt:
        messages: list[Message] = list(self._opening)
        pictures = []
        for asked, answer in (*self._turns[first_turn:], (question, None)):
            pictures += [(len(messages), picture) for picture in asked.pictures]
            messages.append({"role": "user", "content": asked.text})
            if answer:
                messages.append({"role": "assistant", "content": answer.text})
        if pictures:
            return picture_prompt(self._model, PictureChat(messages, pictures))
        return chat_prompt(self._model.tokenizer, messages)
