"""A user's text as the ids that a model expects."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

from mlxq.errors import MlxqError
from mlxq.models import mlx_vlm_bridge
from mlxq.models.mlx_vlm_bridge import PICTURE_PLACE
from mlxq.runtime.markup.constraint import Constraint
from mlxq.runtime.markup.grammar import Shape
from mlxq.runtime.markup.reader import Stage
from mlxq.runtime.messages import TemplateInputs, checked_text, read_messages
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
    stage: Stage = Stage.ANSWERING
    is_started: bool = False  # the caller has written the start of the answer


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
    is_empty = messages[-1]["role"] == "user" and not (messages[-1]["content"] or pictures)
    if is_empty and model.tokenizer.has_chat_template and not raw:
        raise MlxqError("The prompt is empty.")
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
    if pictures and raw:
        raise MlxqError("--image needs the chat template, and --raw skips it.")
    for message in messages:
        checked_text(
            message["content"].replace(PICTURE_PLACE, "") if pictures else message["content"]
        )
    if not pictures and (raw or not model.tokenizer.has_chat_template):
        return encode_prompt(model.tokenizer, messages, raw, inputs)
    inputs = replace(inputs, tools=model.markup.described(inputs.tools))
    if pictures:
        prompt = _picture_prompt(model, messages, pictures, inputs)
    else:
        prompt = encode_prompt(model.tokenizer, model.markup.history(messages), raw, inputs)
    started = messages[-1]["content"] if messages[-1]["role"] == "assistant" else None
    stage = model.markup.stage_after(prompt.ids, started)
    return replace(
        prompt, stop_ids=model.markup.end_ids, stage=stage, is_started=started is not None
    )


def constraint_for(model: LoadedModel, prompt: Prompt, shape: Shape) -> Constraint | None:
    if prompt.is_started and not shape.allows_text:
        raise MlxqError("An answer that is held to a schema or a tool cannot be given a start.")
    return None if prompt.is_started else model.constraints.compile(shape, prompt.stage)


def _picture_prompt(
    model: LoadedModel,
    messages: Sequence[Message],
    pictures: Sequence[tuple[int, "Image"]],
    inputs: TemplateInputs,
) -> Prompt:
    owned = [[each for owner, each in pictures if owner == place] for place in range(len(messages))]
    turns = model.markup.history(
        [{**m, "pictures": own} for m, own in zip(messages, owned, strict=True)]
    )
    placed = [(place, each) for place, turn in enumerate(turns) for each in turn["pictures"]]
    turns = [{key: turn[key] for key in turn if key != "pictures"} for turn in turns]
    tools = {"tools": list(inputs.tools)} if inputs.tools else {}
    variables = {**template_settings(inputs.options), **tools}
    ids, opening = model.vision().read(PictureChat(turns, placed, variables=variables))
    return _answer_prompt(model.tokenizer, turns, ids, opening)


def encode_prompt(
    tokenizer: Tokenizer,
    asked: str | Sequence[Message],
    raw: bool = False,
    inputs: TemplateInputs | None = None,
) -> Prompt:
    """A chat, or a text as a user's turn. With no template, that text alone can be continued."""
    messages = [{"role": "user", "content": asked}] if isinstance(asked, str) else asked
    inputs, roles = inputs or TemplateInputs(), [message["role"] for message in messages]
    if tokenizer.has_chat_template and not raw:
        if not (ids := tokenizer.encode_chat(messages, inputs.tools, inputs.options)):
            raise MlxqError(f"The chat template of {tokenizer.name} wrote nothing.")
        return _answer_prompt(tokenizer, messages, ids)
    if inputs or roles != ["user"]:
        what = "A system prompt" if roles == ["system", "user"] else "A conversation"
        what = "A tool or a template option" if inputs else what
        cause = "--raw skips it" if raw else f"{tokenizer.name} has none"
        raise MlxqError(f"{what} needs a chat template, and {cause}.")
    return raw_prompt(tokenizer, messages[0]["content"])


def _answer_prompt(
    tokenizer: Tokenizer,
    messages: Sequence[Message],
    ids: list[int],
    opening: Processed | None = None,
) -> Prompt:
    lead_in = ids[-_LEAD_IN_TOKENS:] if messages[-1]["role"] == "assistant" else ()
    return Prompt(ids, tokenizer.stop_ids | tokenizer.turn_end_ids, lead_in, opening=opening)


def raw_prompt(tokenizer: Tokenizer, text: str) -> Prompt:
    plain = tokenizer.encode(checked_text(text), special_tokens=False)
    opening = tokenizer.opening_ids
    ids = plain if plain[: len(opening)] == opening else opening + plain
    if not ids:
        raise MlxqError(f"The prompt is empty, and {tokenizer.name} has no token to start from.")
    return replace(prompt_of_ids(tokenizer, ids), dropped=tokenizer.dropped_characters(text))


def prompt_of_ids(tokenizer: Tokenizer, ids: list[int]) -> Prompt:
    opening = tokenizer.opening_ids
    text = ids[len(opening) :] if ids[: len(opening)] == opening else ids
    return Prompt(ids, tokenizer.stop_ids, text[-_LEAD_IN_TOKENS:])
