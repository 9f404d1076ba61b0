"""A user's text as the ids that a model expects."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

from mlxq.errors import MlxqError
from mlxq.models import mlx_vlm_bridge
from mlxq.pictures.opening import open_picture
from mlxq.pictures.processor import PictureChat, Processed
from mlxq.runtime.model import LoadedModel
from mlxq.text.tokenizer import Message, Tokenizer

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
    model: LoadedModel, text: str, pictures: Sequence["Image"], system_prompt: str | None, raw: bool
) -> Prompt:
    """`text` as a question about `pictures`, if there are any."""
    if not pictures:
        return encode_prompt(model.tokenizer, text, system_prompt, raw)
    if raw:
        raise MlxqError("--image needs the chat template, and --raw skips it.")
    messages = [*opening_messages(system_prompt), {"role": "user", "content": text}]
    return picture_prompt(model, PictureChat(messages, [(len(messages) - 1, p) for p in pictures]))


def picture_prompt(model: LoadedModel, chat: PictureChat) -> Prompt:
    for message in chat.messages:
        _check_text(message["content"])
    ids, opening = model.eyes().read(chat)
    return Prompt(ids, model.tokenizer.stop_ids | model.tokenizer.turn_end_ids, opening=opening)


def encode_prompt(
    tokenizer: Tokenizer, text: str, system_prompt: str | None = None, raw: bool = False
) -> Prompt:
    """`text` as a user's turn if the model has a chat template, else as text to continue."""
    _check_text(text)
    if tokenizer.has_chat_template and not raw:
        if not text:
            raise MlxqError("The prompt is empty.")
        messages = [*opening_messages(system_prompt), {"role": "user", "content": text}]
        return chat_prompt(tokenizer, messages)
    if system_prompt is not None:
        cause = "--raw skips it" if raw else f"{tokenizer.name} has none"
        raise MlxqError(f"--system-prompt needs a chat template, and {cause}.")
    return _raw_prompt(tokenizer, text)


def opening_messages(system_prompt: str | None) -> list[Message]:
    return [] if system_prompt is None else [{"role": "system", "content": system_prompt}]


def chat_prompt(tokenizer: Tokenizer, messages: Sequence[Message]) -> Prompt:
    for message in messages:
        _check_text(message["content"])
    ids = tokenizer.encode_chat(messages)
    if not ids:
        raise MlxqError(f"The chat template of {tokenizer.name} wrote nothing.")
    return Prompt(ids, tokenizer.stop_ids | tokenizer.turn_end_ids)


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
