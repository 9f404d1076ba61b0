"""`mlxq.generate` and `mlxq.stream`."""

import os
from collections.abc import Generator, Mapping, Sequence
from typing import Any, Unpack

from mlxq.arguments import public
from mlxq.errors import system_faults
from mlxq.listener import Listener
from mlxq.runtime.generation import Generation
from mlxq.runtime.messages import TemplateInputs, read_tools
from mlxq.runtime.model import LoadedModel
from mlxq.runtime.options import GenerationOptions, OptionKeywords
from mlxq.runtime.prompt_cache import PromptCache
from mlxq.runtime.prompts import open_pictures, prompt_about


@public
def generate(
    model: LoadedModel,
    prompt: str | Sequence[Mapping[str, Any]],
    *,
    images: Sequence[str | os.PathLike[str]] = (),
    system_prompt: str | None = None,
    raw: bool = False,
    tools: Sequence[Mapping[str, Any]] | None = None,
    chat_template_config: Mapping[str, Any] | None = None,
    cache: PromptCache | None = None,
    listener: Listener | None = None,
    **options: Unpack[OptionKeywords],
) -> str:
    """The model's answer to `prompt`, or with `raw` or no chat template, its continuation.

    `prompt` is a text, or messages as in OpenAI's API, as are the `tools`. `images` are the files
    of pictures to ask about. The `options` are those of `mlxq generate`: max_tokens, temp, top_p,
    top_k, min_p, repetition_penalty, seed, stop, lookup and json_schema. Threads that share a model
    take turns.
    """
    given = images, system_prompt, raw, tools, chat_template_config, cache, listener
    with model.turn:
        generation = _begin(model, prompt, *given, options)
        text = "".join(generation.pieces())
    generation.warn_past_context()
    return text


@public
def stream(
    model: LoadedModel,
    prompt: str | Sequence[Mapping[str, Any]],
    *,
    images: Sequence[str | os.PathLike[str]] = (),
    system_prompt: str | None = None,
    raw: bool = False,
    tools: Sequence[Mapping[str, Any]] | None = None,
    chat_template_config: Mapping[str, Any] | None = None,
    cache: PromptCache | None = None,
    listener: Listener | None = None,
    **options: Unpack[OptionKeywords],
) -> Generator[str, None, None]:
    """`generate`'s text, in pieces as it comes. Stop reading to stop the model."""
    given = images, system_prompt, raw, tools, chat_template_config, cache, listener
    with model.turn:
        return _pieces(model, _begin(model, prompt, *given, options))


def _begin(
    model: LoadedModel,
    prompt: str | Sequence[Mapping[str, Any]],
    images: Sequence[str | os.PathLike[str]],
    system_prompt: str | None,
    raw: bool,
    tools: Sequence[Mapping[str, Any]] | None,
    template_options: Mapping[str, Any] | None,
    cache: PromptCache | None,
    listener: Listener | None,
    options: OptionKeywords,
) -> Generation:
    chosen, listener = GenerationOptions(**options), listener or Listener()
    inputs = TemplateInputs(read_tools(tools or [], "tools"), template_options or {})
    inputs.check(model.tokenizer, listener)
    pictures = open_pictures([images] if isinstance(images, str) else [*map(str, images)])
    encoded = prompt_about(model, prompt, pictures, system_prompt, raw, inputs)
    return Generation(model, encoded, chosen, listener, cache)


def _pieces(model: LoadedModel, generation: Generation) -> Generator[str, None, None]:
    """The model is held for one piece at a time, as the caller may never ask for the next."""
    pieces = generation.pieces()
    try:
        while True:
            with model.turn, system_faults():
                piece = next(pieces, None)
                generation.settle()
            if piece is None:
                break
            yield piece
    finally:
        with model.turn:
            pieces.close()
    generation.warn_past_context()
