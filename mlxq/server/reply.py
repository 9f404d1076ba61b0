"""The answer to one request, as the worker's thread generates it."""

import contextlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from http import HTTPStatus
from typing import TYPE_CHECKING, Any

from mlxq import limits
from mlxq.errors import MlxqError, system_faults
from mlxq.listener import Listener
from mlxq.models.context_limit import Overflow
from mlxq.models.server_bridge import Abandoned, Markup, Opening, Step
from mlxq.runtime.generation import Generation
from mlxq.runtime.messages import TemplateInputs
from mlxq.runtime.model import LoadedModel
from mlxq.runtime.options import UNLIMITED, GenerationOptions
from mlxq.runtime.prompt_cache import PromptCache
from mlxq.runtime.prompts import Prompt, chat_prompt, encode_prompt, open_pictures
from mlxq.server.requests import Refusal, Request
from mlxq.server.steering import Scored, SteeredSampler

if TYPE_CHECKING:
    from PIL.Image import Image


@dataclass(frozen=True)
class Service:
    """What all requests share."""

    model: LoadedModel
    markup: Markup
    defaults: GenerationOptions
    template_options: TemplateInputs
    listener: Listener
    cache: PromptCache = field(default_factory=PromptCache)


class Reply(Listener):
    def __init__(self, service: Service, request: Request, is_awaited: Callable[[], bool]) -> None:
        self.request = request
        self.generation: Generation | None = None  # once the request is accepted
        self.logprobs: list[tuple[Scored, list[Scored]]] = []
        self.unread_calls: list[str] = []  # the text of calls that are cut short or malformed
        self._service, self._is_awaited = service, is_awaited

    def run(self, send: Callable[[Step], None]) -> None:
        self._send = send
        self._check_awaited()
        service, request = self._service, self.request
        with system_faults():
            prompt = self._prompt()
            options = self._fitting_options(len(prompt.ids))
            sampler = SteeredSampler(options, request.steering) if request.steering else None
            self.generation = Generation(
                service.model, prompt, options, self, service.cache, sampler
            )
            start, has_tools = _open_turn(prompt), bool(request.inputs.tools)
            splitter = service.markup.splitter(start, has_tools) if request.is_chat else None
            send(Opening(prompt.ids, splitter, self._read_call))
            with contextlib.closing(self.generation.pieces()) as pieces:
                for piece in pieces:
                    self._check_awaited()
                    send(piece)
        self.logprobs = sampler.logprobs[: len(self.generation.tokens)] if sampler else []

    def warn(self, message: str) -> None:
        self._service.listener.warn(message)

    def progress(self, task: str, done: int, total: int) -> None:
        self._check_awaited()
        self._send((done, total))

    def _check_awaited(self) -> None:
        if not self._is_awaited():
            raise Abandoned("The client has closed its connection.")

    def _prompt(self) -> Prompt:
        service, request, model = self._service, self.request, self._service.model
        if beyond := [
            token for token in request.steering.biases if not 0 <= token < model.vocabulary
        ]:
            raise MlxqError(
                f"logit_bias has {beyond[0]}, and the ids end at {model.vocabulary - 1}."
            )
        if not request.is_chat:
            if request.inputs:
                raise MlxqError("Tools and template options need /v1/chat/completions.")
            return encode_prompt(model.tokenizer, request.messages, raw=True)
        options = {**service.template_options.options, **request.inputs.options}
        inputs = replace(request.inputs, options=options)
        inputs.check(model.tokenizer, self)
        if inputs.tools and not service.markup.reads_calls:
            self.warn(f"mlx-lm cannot read the tool calls of {model.name}, so they come as text.")
        return chat_prompt(model, request.messages, _opened(request.pictures), inputs)

    def _fitting_options(self, prompt_tokens: int) -> GenerationOptions:
        """No text runs past the context: a client would not see the warning that it is poor."""
        limit, options = self._service.model.limit, self.request.options
        positions = limit.length if limit else limits.REQUEST_TOKENS
        if prompt_tokens > positions:
            raise Refusal(
                HTTPStatus.BAD_REQUEST,
                f"The prompt has {prompt_tokens} tokens, and the context length is {positions}.",
                "context_length_exceeded",
            )
        slides = limit and limit.overflow is Overflow.SLIDES
        room = limits.REQUEST_TOKENS if slides else positions + 1 - prompt_tokens
        wanted = room if options.max_tokens == UNLIMITED else options.max_tokens
        return replace(options, max_tokens=min(wanted, room))

    def _read_call(self, text: str, tools: Any) -> list[dict[str, Any]]:
        """Return the calls in `text`. If there are none, the client gets that text instead."""
        if not (calls := self._service.markup.read_calls(text, tools)):
            self.unread_calls.append(text)
        return calls


def _open_turn(prompt: Prompt) -> list[int]:
    """Return the ids after the last turn's end. Before it, a user may have written <think> too."""
    ends = (place for place, token in enumerate(prompt.ids) if token in prompt.stop_ids)
    return prompt.ids[max(ends, default=0) :]


def _opened(pictures: Sequence[tuple[int, str]]) -> list[tuple[int, "Image"]]:
    opened: list[tuple[int, Image]] = []
    for place, url in pictures:
        opened.append((place, open_pictures([url])[0]))
        if sum(picture.width * picture.height for _, picture in opened) > limits.PICTURE_PIXELS:
            raise MlxqError(f"The pictures are over the limit of {limits.PICTURE_PIXELS:,} pixels.")
    return opened
