"""A chat: its messages, and the cache that is kept between its turns."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import TYPE_CHECKING
from weakref import WeakKeyDictionary

from mlxq.errors import MlxqError
from mlxq.listener import Listener
from mlxq.runtime.generation import Generation
from mlxq.runtime.markup.detection import Tools
from mlxq.runtime.markup.events import Reasoning, Text
from mlxq.runtime.messages import TemplateInputs, read_messages
from mlxq.runtime.model import LoadedModel
from mlxq.runtime.options import GenerationOptions
from mlxq.runtime.prompts import Prompt, chat_prompt, opening_messages
from mlxq.text.tokenizer import Message

if TYPE_CHECKING:
    from PIL.Image import Image

_MARK = "ResultOfTheCall"
_HELLO = {"role": "user", "content": "Hello"}


@dataclass(frozen=True)
class _Question:
    text: str
    pictures: Sequence["Image"] = ()
    role: str = "user"  # or "tool", for a call's result


class Conversation:
    def __init__(
        self,
        model: LoadedModel,
        options: GenerationOptions,
        system_prompt: str | None,
        listener: Listener,
        inputs: TemplateInputs | None = None,
    ) -> None:
        if not model.tokenizer.has_chat_template:
            raise MlxqError(
                f"{model.name} has no chat template, so it cannot chat. "
                "Use `mlxq generate` to continue a text with it."
            )
        self._model, self._options, self._listener = model, options, listener
        self._inputs = inputs or TemplateInputs()
        self._inputs.check(model.tokenizer, listener)
        self._opening = opening_messages(system_prompt)
        self._turns: list[tuple[_Question, Generation]] = []
        self._read = WeakKeyDictionary[Generation, Message]()
        self._context = model.new_context()
        # A template that fails does so now, before the user has typed.
        self._prompt(_Question("Hello"))

    def ask(self, text: str, pictures: Sequence["Image"] = (), role: str = "user") -> Generation:
        """The answer, to be read by the caller. As much as was read becomes part of the chat.

        After a refusal the chat is unchanged, and can go on.
        """
        if role == "user" and not (text or pictures):
            raise MlxqError("The prompt is empty.")
        if role == "tool" and not self._turns:
            raise MlxqError("A tool's result must follow the answer that calls it.")
        prompt = self._fitting_prompt(question := _Question(text, pictures, role))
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
        # A tool's result stays with the question that led to its call.
        asked = (*(earlier for earlier, _ in self._turns), question)
        starts = [place for place, each in enumerate(asked) if each.role == "user"]
        if len(self._prompt(question, starts[-1]).ids) > limit.length:
            raise MlxqError(
                f"That message does not fit the {limit.length} positions of {self._model.name}."
            )
        if starts == [0]:
            return prompt
        for start in starts[1:]:
            if len((prompt := self._prompt(question, start)).ids) <= limit.length // 2:
                break
        del self._turns[:start]
        self._listener.warn(
            f"The chat has outgrown the {limit.length} positions of {self._model.name}, "
            "so its oldest turns are left out."
        )
        return prompt

    def _prompt(self, question: _Question, first_turn: int = 0) -> Prompt:
        messages: list[Message] = list(self._opening)
        pictures, previous = [], None
        for asked, answer in (*self._turns[first_turn:], (question, None)):
            pictures += [(len(messages), picture) for picture in asked.pictures]
            message: Message = {"role": asked.role, "content": asked.text}
            if previous and asked.role == "tool":
                messages[-1], message = self._as_call(previous, message, len(messages))
            messages.append(message)
            if answer:
                if answer not in self._read:
                    self._read[answer] = self._as_message(answer, ())
                messages.append(self._read[previous := answer])
        return chat_prompt(self._model, messages, pictures, self._inputs)

    def _as_message(self, answer: Generation, tools: Tools, place: int = 0) -> Message:
        """Return an answer with its reasoning set apart, and its calls of `tools`."""
        markup = self._model.markup
        if not (tools or markup.reasoning):
            return {"role": "assistant", "content": answer.text}
        tokens = self._model.tokenizer.encode(answer.text, special_tokens=False)
        read = markup.read_whole(markup.reader((), answer.stage, tools), tokens)
        calls = [
            {"id": f"{place:06}{n:03}", "function": {"name": call.name, "arguments": arguments}}
            for n, (call, arguments) in enumerate(read.calls)
        ]
        message = {"content": read.joined(Text), "reasoning": read.joined(Reasoning) or None}
        return read_messages([{"role": "assistant", "tool_calls": calls, **message}, _HELLO])[0][0]

    def _as_call(self, answer: Generation, result: Message, place: int) -> tuple[Message, Message]:
        """Return an answer with its calls parsed, and the result tied to them."""
        markup, tools = self._model.markup, self._inputs.tools
        message = self._as_message(answer, tools, place)
        if calls := message.get("tool_calls"):
            result = {**result, "tool_call_id": calls[0]["id"]}
        turns = markup.history([_HELLO, message, {**result, "content": _MARK}])
        with suppress(MlxqError):
            if _MARK in self._model.tokenizer.render_chat(turns, markup.described(tools), True):
                return message, result
        raise MlxqError(
            f"The chat template of {self._model.name} takes no result here"
            + ("." if calls else ": the last answer has no tool call that mlxq can read.")
        )
