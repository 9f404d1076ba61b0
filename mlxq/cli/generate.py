"""`mlxq generate`."""

import json
import sys
from typing import Annotated

import typer

from mlxq.cli import generation_flags as flags
from mlxq.cli import source_flags
from mlxq.cli.console import ConsoleListener
from mlxq.cli.live_text import speed_line, stream_text
from mlxq.errors import MlxqError


def command(
    model: flags.Model = None,
    prompt: Annotated[
        str | None,
        typer.Option("--prompt", "-p", metavar="TEXT", help="Read from stdin if absent or '-'."),
    ] = None,
    images: flags.Images = None,
    system_prompt: flags.SystemPrompt = None,
    raw: Annotated[
        bool,
        typer.Option("--raw", "--ignore-chat-template", help="Continue the prompt as plain text."),
    ] = False,
    max_tokens: flags.MaxTokens = 256,
    temp: flags.Temp = 0.0,
    top_p: flags.TopP = 1.0,
    top_k: flags.TopK = 0,
    min_p: flags.MinP = 0.0,
    repetition_penalty: flags.RepetitionPenalty = 1.0,
    seed: flags.Seed = None,
    stop: flags.Stop = None,
    lookup: flags.Lookup = None,
    draft: flags.Draft = None,
    kv_bits: flags.KvBits = None,
    revision: source_flags.Revision = None,
    trust_remote_code: source_flags.TrustRemoteCode = False,
    as_json: flags.AsJson = False,
    model_alias: flags.ModelAlias = None,
) -> None:
    """Answer a prompt, or continue a text."""
    from mlxq.runtime.options import GenerationOptions

    name = flags.model_name(model, model_alias)
    options = GenerationOptions(
        max_tokens, temp, top_p, top_k, min_p, repetition_penalty, seed, stop or (), lookup
    )
    if prompt is None and sys.stdin.isatty():
        raise MlxqError("Give a prompt with --prompt TEXT, or pipe one in.")

    from mlxq.runtime.distributed.leader import leading
    from mlxq.runtime.generation import Generation
    from mlxq.runtime.prompts import open_pictures, prompt_about

    pictures = open_pictures(images or ())
    with (
        ConsoleListener() as listener,
        leading(name, revision, draft, kv_bits, trust_remote_code, listener) as loaded,
    ):
        if loaded is None:
            return
        text = _read_stdin() if prompt is None or prompt == "-" else prompt
        encoded = prompt_about(loaded, text, pictures, system_prompt, raw)
        generation = Generation(loaded, encoded, options, listener)
        if as_json:
            fields = {
                "text": "".join(generation.pieces()),
                "tokens": generation.tokens,
                "finish_reason": generation.finish_reason,
            }
            print(json.dumps(fields))
        else:
            stream_text(generation)
        generation.warn_past_context()
        listener.note(f"{speed_line(generation)} Back end: {loaded.backend}.")


def _read_stdin() -> str:
    """Return stdin, without the one newline with which `echo` and editors end a text."""
    from mlxq import limits
    from mlxq.files.textfiles import decode_text
    from mlxq.sizes import format_size

    data = sys.stdin.buffer.read(limits.TEXT_FILE_BYTES + 1)
    if len(data) > limits.TEXT_FILE_BYTES:
        raise MlxqError(f"The prompt is over the limit of {format_size(limits.TEXT_FILE_BYTES)}.")
    return decode_text(data, "The prompt on stdin").removesuffix("\n")
