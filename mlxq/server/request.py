"""A request in the terms that all the APIs share, held to its limits."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Annotated, Any, TypeVar

import msgspec
from msgspec import Meta

from mlxq import limits
from mlxq.errors import MlxqError
from mlxq.files.textfiles import decode_text
from mlxq.runtime.markup.grammar import Shape
from mlxq.runtime.messages import parse_mended_json, read_messages, read_tools
from mlxq.runtime.options import UNLIMITED, GenerationOptions
from mlxq.server.refusals import too_large
from mlxq.text.tokenizer import Message

ANY_MODEL = "default_model"  # mlx-lm's name for the one that its server was given
_LEAST_PENALTY = 0.01  # logits are divided by it

Length = Annotated[int, Meta(ge=UNLIMITED, le=limits.REQUEST_TOKENS)]
Alternatives = Annotated[int, Meta(ge=0, le=limits.REQUEST_LOGPROBS)]
Choices = Annotated[int, Meta(ge=1, le=limits.REQUEST_CHOICES)]
Stop = Annotated[str, Meta(max_length=limits.REQUEST_STOP_CHARACTERS)]
Stops = Annotated[list[Stop], Meta(max_length=limits.REQUEST_STOPS)]
_Fraction = Annotated[float, Meta(ge=0, le=1)]
_Penalty = Annotated[float, Meta(ge=-2, le=2)]
_Biases = dict[int, Annotated[float, Meta(ge=-100, le=100)]]

# Fields that would change the answer and that mlxq lacks, each with the values that change nothing.
Unsupported = Mapping[str, tuple[Any, ...]]
_MLX_LM_ONLY: Unsupported = {
    "adapters": (),
    "draft_model": (ANY_MODEL,),
    "role_mapping": (),
    "xtc_probability": (0,),
    "repetition_context_size": (20,),
    "presence_context_size": (),
    "frequency_context_size": (),
}


class Body(msgspec.Struct, kw_only=True):
    """The fields that every API takes."""

    model: str = ANY_MODEL
    stream: bool = False
    chat_template_kwargs: dict[str, Any] = {}
    temperature: Annotated[float, Meta(ge=0, le=100)] | None = None
    top_p: _Fraction | None = None
    min_p: _Fraction | None = None
    top_k: Annotated[int, Meta(ge=-1)] | None = None
    repetition_penalty: Annotated[float, Meta(ge=0, le=100)] | None = None
    presence_penalty: _Penalty = 0
    frequency_penalty: _Penalty = 0
    logit_bias: Annotated[_Biases, Meta(max_length=limits.REQUEST_BIASES)] = {}
    seed: int | None = None


B = TypeVar("B", bound=Body)


@dataclass(frozen=True)
class Chat:
    messages: Sequence[Message]
    pictures: Sequence[tuple[int, str]]  # a message's place, and a data URL
    tools: Sequence[Mapping[str, Any]]
    shape: Shape | None  # that the answer is held to
    is_single: bool  # the answer ends with its first call
    thinks: bool | None = None
    effort: str | None = None


@dataclass(frozen=True)
class Request:
    body: Body
    asked: Chat | Sequence[str | list[int]]  # or texts to continue
    max_tokens: int | None
    stop: Sequence[str] = field(default_factory=tuple)
    top_logprobs: int | None = None  # None for no logprobs at all
    choices: int = 1  # for each prompt
    echoes: bool = False

    def options(self, defaults: GenerationOptions) -> GenerationOptions:
        body = self.body
        if self.max_tokens == 0 and not self.echoes:
            raise MlxqError("max_tokens must be 1 or more, or -1.")
        if 0 < (body.repetition_penalty or 0) < _LEAST_PENALTY:
            raise MlxqError(f"repetition_penalty must be 0, for none, or {_LEAST_PENALTY} or more.")
        # Other servers' clients send -1 for no top-k and for no seed, and 0 for no penalty.
        given: dict[str, Any] = {
            "max_tokens": self.max_tokens or None,
            "temp": body.temperature,
            "top_p": body.top_p,
            "min_p": body.min_p,
            "top_k": body.top_k and max(body.top_k, 0),
            "repetition_penalty": 1 if body.repetition_penalty == 0 else body.repetition_penalty,
            "seed": None if body.seed in (None, -1) else (body.seed or 0) % 2**64,
            "stop": [*filter(None, self.stop)],
        }
        return replace(defaults, **{k: value for k, value in given.items() if value is not None})


def parse_body(data: bytes) -> dict[str, Any]:
    """Return a request's fields, less those that are null."""
    # Parsed, a value takes twenty times its bytes. A picture has none of these signs.
    if sum(map(data.count, (b",", b"[", b"{"))) > limits.REQUEST_VALUES:
        raise too_large("The request", limits.REQUEST_VALUES, "JSON values")
    given = parse_mended_json(decode_text(data, "The request").strip() or "null", "The request")
    if not isinstance(given, dict):
        raise MlxqError("The request must be a JSON object.")
    return {name: value for name, value in given.items() if value is not None}


def read_body(fields: Mapping[str, Any], kind: type[B], unsupported: Unsupported) -> B:
    for name, harmless in {**_MLX_LM_ONLY, **unsupported}.items():
        if name in fields and fields[name] not in harmless:
            raise MlxqError(
                f"mlxq serve does not take {name} = {fields[name]!r:.80}. Leave it out."
            )
    try:
        return msgspec.convert(fields, kind, str_keys=True)
    except (msgspec.ValidationError, UnicodeError) as error:
        raise MlxqError(f"The request is not valid: {error}.") from None


@dataclass(frozen=True)
class ToolChoice:
    mode: str = "auto"  # or "none" or "required"
    names: Sequence[str] | None = None  # the tools that may be called, if not all
    is_single: bool = False


def read_chat(
    messages: Sequence[Any],
    tools: Any,
    choice: ToolChoice,
    json_schema: Mapping[str, Any] | None,
    thinks: bool | None,
    effort: str | None,
) -> Chat:
    """Return a chat from messages and tools as chat completions has them."""
    turns, pictures = read_messages(messages)
    if len(pictures) > limits.REQUEST_PICTURES:
        raise MlxqError(f"The request is over the limit of {limits.REQUEST_PICTURES} pictures.")
    if not all(url.startswith("data:") for _, url in pictures):
        raise MlxqError("A picture must be a data: URL. The server opens no file or address.")
    offered = read_tools(tools or [], "tools") if choice.mode != "none" else []
    shape = _shape([tool["function"] for tool in offered], choice, json_schema)
    if effort == "none":
        thinks, effort = False, None
    return Chat(turns, pictures, offered, shape, choice.is_single, thinks, effort)


def _shape(
    functions: list[Mapping[str, Any]], choice: ToolChoice, json_schema: Mapping[str, Any] | None
) -> Shape | None:
    offered = {each["name"] for each in functions}
    if unknown := [name for name in choice.names or () if name not in offered]:
        raise MlxqError(f"tool_choice names {unknown[0]!r:.80}, which is not among the tools.")
    callable_ = [each for each in functions if choice.names is None or each["name"] in choice.names]
    if choice.mode == "required":
        if not callable_:
            raise MlxqError("tool_choice requires a call, and there are no tools.")
        return Shape(None, callable_, choice.is_single)
    if json_schema is not None:
        return Shape(json_schema, callable_, choice.is_single)
    is_held = callable_ != functions or any(each.get("strict") is True for each in callable_)
    return Shape(None, callable_, choice.is_single, allows_text=True) if is_held else None
