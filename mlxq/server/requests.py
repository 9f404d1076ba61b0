"""A request's body, read and held to its limits before the model sees any of it."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from http import HTTPStatus
from typing import Annotated, Any

import msgspec
from msgspec import Meta

from mlxq import limits
from mlxq.errors import MlxqError
from mlxq.files.textfiles import decode_text, parse_json
from mlxq.runtime.messages import TemplateInputs, read_messages, read_tools
from mlxq.runtime.options import UNLIMITED, GenerationOptions
from mlxq.server.steering import Steering
from mlxq.text.tokenizer import Message

ANY_MODEL = "default_model"  # mlx-lm's name for the one that its server was given
_LEAST_PENALTY = 0.01  # logits are divided by it

_Fraction = Annotated[float, Meta(ge=0, le=1)]
_Penalty = Annotated[float, Meta(ge=-2, le=2)]
_Length = Annotated[int, Meta(ge=UNLIMITED, le=limits.REQUEST_TOKENS)]
_Alternatives = Annotated[int, Meta(ge=0, le=limits.REQUEST_LOGPROBS)]
_Stop = Annotated[str, Meta(max_length=limits.REQUEST_STOP_CHARACTERS)]
_Biases = dict[int, Annotated[float, Meta(ge=-100, le=100)]]

# Fields that would change the answer and that mlxq lacks, each with the values that change nothing.
_ONLY: dict[str, tuple[Any, ...]] = {
    "adapters": (),
    "draft_model": (ANY_MODEL,),
    "n": (1,),
    "best_of": (1,),
    "echo": (False,),
    "suffix": ("",),
    "functions": ([],),
    "modalities": (["text"],),
    "response_format": ({"type": "text"},),
    "tool_choice": ("auto", "none"),
    "role_mapping": (),
    "xtc_probability": (0,),
    "repetition_context_size": (20,),
    "presence_context_size": (),
    "frequency_context_size": (),
}


class Refusal(MlxqError):
    """A request that gets another status than 400, or a code that clients act on."""

    def __init__(self, status: HTTPStatus, message: str, code: str | None = None) -> None:
        super().__init__(message)
        self.status, self.code = status, code


class _StreamOptions(msgspec.Struct):
    include_usage: bool | None = None


class _Body(msgspec.Struct):
    model: str = ANY_MODEL
    messages: list[Any] | None = None
    prompt: str | Annotated[list[str], Meta(min_length=1, max_length=1)] | None = None
    tools: Any = None
    tool_choice: str = "auto"
    chat_template_kwargs: dict[str, Any] = {}
    reasoning_effort: str | None = None
    stream: bool = False
    stream_options: _StreamOptions | None = None
    max_tokens: _Length | None = None
    max_completion_tokens: _Length | None = None
    temperature: Annotated[float, Meta(ge=0, le=100)] | None = None
    top_p: _Fraction | None = None
    min_p: _Fraction | None = None
    top_k: Annotated[int, Meta(ge=-1)] | None = None
    repetition_penalty: Annotated[float, Meta(ge=0, le=100)] = 0
    presence_penalty: _Penalty = 0
    frequency_penalty: _Penalty = 0
    logit_bias: Annotated[_Biases, Meta(max_length=limits.REQUEST_BIASES)] = {}
    logprobs: bool | _Alternatives = False  # a chat's switch, or a completion's count
    top_logprobs: _Alternatives = 0
    seed: int | None = None
    stop: _Stop | Annotated[list[_Stop], Meta(max_length=limits.REQUEST_STOPS)] = []


@dataclass(frozen=True)
class Request:
    model: str
    is_chat: bool  # or a text to continue, as one user's message
    messages: Sequence[Message]
    pictures: Sequence[tuple[int, str]]  # a message's place, and a data URL
    inputs: TemplateInputs
    options: GenerationOptions
    steering: Steering
    streams: bool
    ends_with_usage: bool


def read_request(data: bytes, is_chat: bool, defaults: GenerationOptions) -> Request:
    body = _body(data)
    messages, pictures = read_messages(_messages(body, is_chat))
    _check_pictures([url for _, url in pictures])
    if len(data) - sum(len(url) for _, url in pictures) > limits.REQUEST_TEXT_BYTES:
        raise Refusal(
            HTTPStatus.REQUEST_ENTITY_TOO_LARGE,
            f"Less its pictures, the request is over the limit of {limits.REQUEST_TEXT_BYTES:,} "
            "bytes.",
        )
    tools = read_tools(body.tools or [], "tools") if body.tool_choice != "none" else []
    effort = {"reasoning_effort": body.reasoning_effort} if body.reasoning_effort else {}
    return Request(
        model=body.model,
        is_chat=is_chat,
        messages=messages,
        pictures=pictures,
        inputs=TemplateInputs(tools, effort | body.chat_template_kwargs),
        options=_options(body, defaults),
        steering=_steering(body),
        streams=body.stream,
        ends_with_usage=bool(body.stream_options and body.stream_options.include_usage),
    )


def _body(data: bytes) -> _Body:
    given = parse_json(decode_text(data, "The request").strip() or "null", "The request")
    if not isinstance(given, dict):
        raise MlxqError("The request must be a JSON object.")
    fields = {name: value for name, value in given.items() if value is not None}
    for name, harmless in _ONLY.items():
        if name in fields and fields[name] not in harmless:
            raise MlxqError(
                f"mlxq serve does not take {name} = {fields[name]!r:.80}. Leave it out."
            )
    try:
        return msgspec.convert(fields, _Body, str_keys=True)
    except (msgspec.ValidationError, UnicodeError) as error:
        raise MlxqError(f"The request is not valid: {error}.") from None


def _messages(body: _Body, is_chat: bool) -> list[Any]:
    if is_chat and body.messages is not None:
        return body.messages
    if not is_chat and body.prompt is not None:
        return [{"role": "user", "content": "".join(body.prompt)}]
    raise MlxqError(f"The request has no {'messages' if is_chat else 'prompt'}.")


def _check_pictures(urls: list[str]) -> None:
    if len(urls) > limits.REQUEST_PICTURES:
        raise MlxqError(f"The request is over the limit of {limits.REQUEST_PICTURES} pictures.")
    if not all(url.startswith("data:") for url in urls):
        raise MlxqError("A picture must be a data: URL. The server opens no file or address.")


def _options(body: _Body, defaults: GenerationOptions) -> GenerationOptions:
    length = body.max_tokens if body.max_completion_tokens is None else body.max_completion_tokens
    if length == 0:
        raise MlxqError("max_tokens must be 1 or more, or -1.")
    if 0 < body.repetition_penalty < _LEAST_PENALTY:
        raise MlxqError(f"repetition_penalty must be 0, for none, or {_LEAST_PENALTY} or more.")
    # Other servers' clients send -1 for no top-k and for no seed, and 0 for no penalty.
    given: dict[str, Any] = {
        "max_tokens": length,
        "temp": body.temperature,
        "top_p": body.top_p,
        "min_p": body.min_p,
        "top_k": body.top_k and max(body.top_k, 0),
        "repetition_penalty": body.repetition_penalty or None,
        "seed": None if body.seed in (None, -1) else (body.seed or 0) % 2**64,
        "stop": [*filter(None, [body.stop] if isinstance(body.stop, str) else body.stop)],
    }
    return replace(defaults, **{name: value for name, value in given.items() if value is not None})


def _steering(body: _Body) -> Steering:
    counted = 0 if isinstance(body.logprobs, bool) else body.logprobs
    is_asked = body.logprobs is not False or body.top_logprobs > 0
    if is_asked and body.stream:
        raise MlxqError("logprobs come only with a whole answer. Leave out stream.")
    alternatives = max(counted, body.top_logprobs) if is_asked else None
    return Steering(body.logit_bias, body.presence_penalty, body.frequency_penalty, alternatives)
