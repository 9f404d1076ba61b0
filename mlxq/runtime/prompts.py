"""A user's text as the ids that a model expects."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

from mlxq.errors import MlxqError
from mlxq.models import mlx_vlm_bridge
from mlxq.runtime.messages import TemplateInputs, read_messages
from mlxq.runtime.model import LoadedModel
from mlxq.text.tokenizer import Message, Tokenizer, template_settings
from mlxq.vision.opening import open_picture
from mlxq.vision.processor import PictureChat, Processed

if TYPE_CHECKING:
    from PIL.Image import Image

_LEAD_IN_TOKENS = 4  # enough for the bytes of one character


@dataclass(frozen=True)
class Prompt:
    ids: list[int]
    stop_ids: frozenset[int]
    lead_in: Sequence[int] = ()  # the last ids, when the answer continues their text
    dropped: Sequence[str] = ()  # characters that the tokenizer left out
    opening: Processed | None = None  # the first ids with their pixels, if there are pictures


def open_pictures(names: Sequence[str]) -> list["Image"]:
    if names:
        mlx_vlm_bridge.require()
    return list(map(open_picture, names))


def prompt_about(
    model: LoadedModel,
    asked: str | Sequence[Message],
    pictures: Sequence["Image"],
    system_prompt: str | None,
    raw: bool,
    inputs: TemplateInputs,
) -> Prompt:
    """A text or OpenAI's messages, whose last question is about `pictures` if there are any."""
    given = [{"role": "user", "content": asked}] if isinstance(asked, str) else asked
    messages, named = read_messages(given)
    if system_prompt is not None and messages[0]["role"] == "system":
        raise MlxqError("There are two system messages: system_prompt, and the first message.")
    opening = opening_messages(system_prompt)
    shown = [(place, open_pictures([name])[0]) for place, name in named]
    last = max((n for n, message in enumerate(messages) if message["role"] == "user"), default=0)
    shown += [(last, picture) for picture in pictures]
    placed = [(place + len(opening), picture) for place, picture in shown]
    return chat_prompt(model, [*opening, *messages], placed, inputs, raw)


def opening_messages(system_prompt: str | None) -> list[Message]:
    return [] if system_prompt is None else [{"role": "system", "content": system_prompt}]


def chat_prompt(
    model: LoadedModel,
    messages: Sequence[Message],
    pictures: Sequence[tuple[int, "Image"]],  # each with the place of its message
    inputs: TemplateInputs,
    raw: bool = False,
) -> Prompt:
    if not pictures:
        return encode_prompt(model.tokenizer, messages, raw, inputs)
    if raw:
        raise MlxqError("--image needs the chat template, and --raw skips it.")
    for message in messages:
        _check_text(message["content"])
    variables = {
        **template_settings(inputs.options),
        **({"tools": list(inputs.tools)} if inputs.tools else {}),
    }
    ids, opening = model.vision().read(PictureChat(messages, pictures, variables=variables))
    return _answer_prompt(model.tokenizer, messages, ids, opening)


def encode_prompt(
    tokenizer: Tokenizer,
    asked: str | Sequence[Message],
    raw: bool = False,
    inputs: TemplateInputs | None = None,
) -> Prompt:
    """A chat, or a text as a user's turn. With no template, that text alone can be continued."""
    messages = [{"role": "user", "content": asked}] if isinstance(asked, str) else asked
    inputs, roles = inputs or TemplateInputs(), [message["role"] for message in messages]
    for message in messages:
        _check_text(message["content"])
    if tokenizer.has_chat_template and not raw:
        if roles[-1] == "user" and not messages[-1]["content"]:
            raise MlxqError("The prompt is empty.")
        if not (ids := tokenizer.encode_chat(messages, inputs.tools, inputs.options)):
            raise MlxqError(f"The chat template of {tokenizer.name} wrote nothing.")
        return _answer_prompt(tokenizer, messages, ids)
    if inputs or roles != ["user"]:
        what = "A system prompt" if roles == ["system", "user"] else "A conversation"
        what = "A tool or a template option" if inputs else what
        cause = "--raw skips it" if raw else f"{tokenizer.name} has none"
        raise MlxqError(f"{what} needs a chat template, and {cause}.")
    return _raw_prompt(tokenizer, messages[0]["content"])


def _answer_prompt(
    tokenizer: Tokenizer,
    messages: Sequence[Message],
    ids: list[int],
    opening: Processed | None = None,
) -> Prompt:
    lead_in = ids[-_LEAD_IN_TOKENS:] if messages[-1]["role"] == "assistant" else ()
    return Prompt(ids, tokenizer.stop_ids | tokenizer.turn_end_ids, lead_in, opening=opening)


def _raw_prompt(tokenizer: Tokenizer, text: str) -> Prompt:
    plain = tokenizer.encode(text, special_tokens=False)
    opening = tokenizer.opening_ids
    ids = plain if plain[: len(opening)] == opening else opening + plain
    if not ids:
        raise MlxqError(f"The prompt is empty, and {tokenizer.name} has no token to start from.")
    lead_in = ids[len(opening) :][-_LEAD_IN_TOKENS:]
    return Prompt(ids, tokenizer.stop_ids, lead_in, tokenizer.dropped_characters(text))


def _check_text(text: str) -> None:
    """Refuse lone surrogates, as which Python hands over an argument that is not UTF-8."""
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise MlxqError(f"The prompt is not UTF-8 text (character {error.start}).") from error
