"""From a request to the orders that the engine takes. All that can be refused is refused here."""

import functools
import itertools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from http import HTTPStatus
from pathlib import PurePath
from typing import Any

from mlxq import limits
from mlxq.errors import MlxqError
from mlxq.listener import Listener
from mlxq.models.context_limit import Overflow
from mlxq.models.mlx_vlm_bridge import PICTURE_PLACE, require
from mlxq.runtime.generation import check_prompt
from mlxq.runtime.kv_cache import shared_length
from mlxq.runtime.markup.reader import PlainReader
from mlxq.runtime.messages import TemplateInputs
from mlxq.runtime.model import LoadedModel
from mlxq.runtime.options import UNLIMITED, GenerationOptions
from mlxq.runtime.prompts import (
    Prompt,
    chat_prompt,
    constraint_for,
    open_pictures,
    prompt_of_ids,
    raw_prompt,
)
from mlxq.runtime.steering import Steering
from mlxq.runtime.text_stream import Detokenizer
from mlxq.server.engine import Engine
from mlxq.server.job import Order
from mlxq.server.refusals import Refusal, too_large, too_long
from mlxq.server.request import ANY_MODEL, Chat, Request
from mlxq.server.response_store import ResponseStore
from mlxq.text.tokenizer import Tokenizer
from mlxq.vision.opening import count_pixels

_COUNTED_AT_ONCE = 2**15  # characters
_CUT_TOKENS = 8  # more than a cut through a text can add


@dataclass(frozen=True)
class _BoundedTokenizer(Tokenizer):
    """Counts a long text in pieces first. At once, tokenizing takes 350 times its size."""

    positions: int

    def encode(self, text: str, special_tokens: bool = True) -> list[int]:
        count, starts = 0, range(0, len(text), _COUNTED_AT_ONCE)
        for start in starts if len(text) > max(self.positions, _COUNTED_AT_ONCE) else ():
            count += len(super().encode(text[start : start + starts.step], False)) - _CUT_TOKENS
            if count > self.positions:
                raise too_long(
                    f"The prompt is too long: it has over {count} tokens, and the context length "
                    f"is {self.positions}."
                )
        return super().encode(text, special_tokens)


class Service:
    """What all requests share."""

    def __init__(
        self,
        model: LoadedModel,
        defaults: GenerationOptions,
        inputs: TemplateInputs,
        listener: Listener,
    ) -> None:
        inputs.check(model.tokenizer, listener)
        self.engine = Engine(model)
        stated = model.limit.length if model.limit else limits.REQUEST_TOKENS
        self._slides = bool(model.limit and model.limit.overflow is Overflow.SLIDES)
        self.positions = self.engine.memory.most_tokens(min(stated, limits.REQUEST_TOKENS))
        if model.limit and self.positions < min(stated, limits.REQUEST_TOKENS):
            listener.note(
                f"The memory holds {self.positions:,} of the model's {stated:,} positions."
            )
        own = model.tokenizer
        bounded = _BoundedTokenizer(own.backend, own.stop_ids, own.name, self.positions)
        self.model = replace(model, tokenizer=bounded)
        self.listener, self._defaults, self._inputs = listener, defaults, inputs
        self.responses = ResponseStore()
        self.spelling = functools.lru_cache(2**14)(self._spelling)

    def check_model(self, asked: str) -> None:
        name = self.model.name
        if asked not in (name, name.rstrip("/"), PurePath(name).name, ANY_MODEL, ""):
            message = f"This server has only the model {name!r}, and not {asked!r:.200}."
            raise Refusal(HTTPStatus.NOT_FOUND, message, "model_not_found")

    def prompts(self, request: Request, size: int) -> list[Prompt]:
        """Return the prompts of a request whose body had `size` bytes."""
        asked = request.asked
        self.check_model(request.body.model)
        pictures = asked.pictures if isinstance(asked, Chat) else ()
        if size - sum(len(url) for _, url in pictures) > limits.REQUEST_TEXT_BYTES:
            raise too_large("Less its pictures, the request", limits.REQUEST_TEXT_BYTES)
        if isinstance(asked, Chat):
            return [self._chat_prompt(asked, request.body.chat_template_kwargs)]
        if request.body.chat_template_kwargs:
            raise MlxqError("Tools and template options need /v1/chat/completions.")
        if len(asked) * request.choices > limits.REQUEST_CHOICES:
            raise MlxqError(f"The request is over the limit of {limits.REQUEST_CHOICES} answers.")
        tokenizer = self.model.tokenizer
        return [
            raw_prompt(tokenizer, each) if isinstance(each, str) else self._given_ids(each)
            for each in asked
        ]

    def orders(self, request: Request, size: int) -> list[Order]:
        options, body = request.options(self._defaults), request.body
        self._check_ids([*body.logit_bias], "logit_bias")
        prompts = self.prompts(request, size)
        if request.choices * sum(len(each.ids) for each in prompts) > limits.REQUEST_TOKENS:
            raise too_long(f"The prompts are over the limit of {limits.REQUEST_TOKENS:,} tokens.")
        return [
            order
            for place, prompt in enumerate(prompts)
            for order in self._orders(request, place, prompt, self._fitted(options, prompt))
        ]

    def _orders(
        self, request: Request, place: int, prompt: Prompt, options: GenerationOptions
    ) -> list[Order]:
        model, body, asked = self.model, request.body, request.asked
        check_prompt(model, prompt, self.listener)
        chat = asked if isinstance(asked, Chat) else None
        constraint = constraint_for(model, prompt, chat.shape) if chat and chat.shape else None
        system_tokens = self._system_tokens(chat, body.chat_template_kwargs, prompt) if chat else 0
        echo = None
        if request.echoes and not isinstance(asked, Chat):
            echo = text if isinstance(text := asked[place], str) else model.tokenizer.decode(text)
        steered = body.logit_bias, body.presence_penalty, body.frequency_penalty
        return [
            Order(
                prompt,
                options if options.seed is None else replace(options, seed=options.seed + choice),
                Steering(*steered, request.top_logprobs, constraint and constraint.copy()),
                model.markup.reader(prompt.ids, prompt.stage, chat.tools)
                if chat
                else PlainReader(),
                system_tokens,
                is_single=bool(chat and chat.is_single),
                echo=echo,
                only_echoes=request.max_tokens == 0,
            )
            for choice in range(request.choices)
        ]

    def _chat_prompt(self, chat: Chat, given_options: Mapping[str, Any]) -> Prompt:
        model, inputs = self.model, self._template_inputs(chat, given_options)
        inputs.check(model.tokenizer, self.listener)
        if chat.tools and not model.markup.calls:
            raise MlxqError(f"mlxq cannot read the tool calls of {model.name}. Leave out tools.")
        if not chat.pictures:
            return chat_prompt(model, chat.messages, (), inputs)
        require()
        if sum(count_pixels(url) for _, url in chat.pictures) > limits.PICTURE_PIXELS:
            raise MlxqError(f"The pictures are over the limit of {limits.PICTURE_PIXELS:,} pixels.")
        # The processor has a tokenizer of its own, with no bound.
        words = [{**m, "content": m["content"].replace(PICTURE_PLACE, "")} for m in chat.messages]
        chat_prompt(model, words, (), inputs)
        opened = [(place, open_pictures([url])[0]) for place, url in chat.pictures]
        return self.engine.call(lambda: chat_prompt(model, chat.messages, opened, inputs))

    def _template_inputs(self, chat: Chat, given: Mapping[str, Any]) -> TemplateInputs:
        """Return the server's options, under the API's own fields, under chat_template_kwargs."""
        template = str(self.model.tokenizer.backend.chat_template)
        switch = "enable_thinking" if "enable_thinking" in template else "thinking"
        asked = {switch: chat.thinks, "reasoning_effort": chat.effort}
        used = {
            name: value for name, value in asked.items() if value is not None and name in template
        }
        return TemplateInputs(
            self.model.markup.described(chat.tools), {**self._inputs.options, **used, **given}
        )

    def _system_tokens(self, chat: Chat, given_options: Mapping[str, Any], prompt: Prompt) -> int:
        """Return how much of the prompt another chat with its system messages and tools shares."""
        opening = [*itertools.takewhile(lambda each: each["role"] == "system", chat.messages)]
        if self.engine.can_cut_caches or prompt.opening or not (opening or chat.tools):
            return 0
        inputs = self._template_inputs(chat, given_options)
        other = chat_prompt(self.model, [*opening, {"role": "user", "content": "\a"}], (), inputs)
        return shared_length(other.ids, prompt.ids)

    def _given_ids(self, ids: list[int]) -> Prompt:
        if not ids:
            raise MlxqError("The prompt is empty.")
        self._check_ids(ids, "The prompt")
        return prompt_of_ids(self.model.tokenizer, ids)

    def _check_ids(self, ids: Sequence[int], where: str) -> None:
        size = self.model.vocabulary
        if (beyond := next((token for token in ids if not 0 <= token < size), None)) is not None:
            raise MlxqError(f"{where} has {beyond}, and the ids end at {size - 1}.")

    def _fitted(self, options: GenerationOptions, prompt: Prompt) -> GenerationOptions:
        """No text runs past the context: a client would not see the warning that it is poor."""
        if (length := len(prompt.ids)) > self.positions:
            raise too_long(
                f"The prompt is too long: it has {length} tokens, and the context length is "
                f"{self.positions}."
            )
        room = limits.REQUEST_TOKENS if self._slides else self.positions + 1 - length
        wanted = room if options.max_tokens == UNLIMITED else options.max_tokens
        return replace(options, max_tokens=min(wanted, room))

    def _spelling(self, token: int) -> str:
        """Return a token's text within a sentence, where SentencePiece keeps its space."""
        tokenizer = self.model.tokenizer
        return Detokenizer(tokenizer, [token]).add(token) or tokenizer.decode([token])
