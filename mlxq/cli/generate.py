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

_NO_XTC = "For a more varied text, raise --temp and set --min-p."
_NO_ACTIVATIONS = "Leave it out: activations stay float."
REFUSED = {
    "--adapter-path": "Merge the adapter first: mlxq convert MODEL --adapter FOLDER.",
    "--extra-eos-token": "Use --stop TEXT, once for each token.",
    "--xtc-probability": _NO_XTC,
    "--xtc-threshold": _NO_XTC,
    "--min-tokens-to-keep": "Use a lower --min-p, or --top-k in its place.",
    "--use-default-chat-template": "Leave it out, or put a chat_template.jinja in the folder.",
    "--max-kv-size": "Use --kv-bits 8 or 4 for a smaller cache that forgets nothing.",
    "--prefill-step-size": "Leave it out. For a long prompt in less memory, use --kv-bits 8.",
    "--prompt-cache-file": "Use mlxq chat or mlxq serve, which keep the cache between turns.",
    "--quantize-activations": _NO_ACTIVATIONS,
    "-qa": _NO_ACTIVATIONS,
    "--kv-group-size": "Use --kv-bits alone: it takes groups of 64, or 32 where 64 do not fit.",
    "--quantized-kv-start": "Use --kv-bits alone: it quantizes from the first token on.",
    "--num-draft-tokens": "Use --draft alone: it guesses 1 to 7 tokens, more while they are right.",
}


def command(
    model: flags.Model = None,
    prompt: Annotated[
        str | None,
        typer.Option("--prompt", "-p", metavar="TEXT", help="Read from stdin if absent or '-'."),
    ] = None,
    images: flags.Images = None,
    system_prompt: flags.SystemPrompt = None,
    chat_template_config: flags.ChatTemplateConfig = None,
    tools: flags.Tools = None,
    json_schema: flags.JsonSchema = None,
    prefill_response: Annotated[
        str | None, typer.Option(metavar="TEXT", help="The start of the answer, to go on from.")
    ] = None,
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
    verbose: Annotated[str, typer.Option(hidden=True)] = "true",  # mlx-lm's, read as it is there
) -> None:
    """Answer a prompt, or continue a text."""
    from mlxq.runtime.options import GenerationOptions

    name = flags.model_name(model, model_alias)
    given = flags.given_options(
        json_schema,
        max_tokens=max_tokens,
        temp=temp,
        top_p=top_p,
        top_k=top_k,
        min_p=min_p,
        repetition_penalty=repetition_penalty,
        seed=seed,
        stop=stop,
        lookup=lookup,
    )
    if prompt is None and sys.stdin.isatty():
        raise MlxqError("Give a prompt with --prompt TEXT, or pipe one in.")

    from mlxq.runtime.distributed.leader import leading
    from mlxq.runtime.generation import Generation
    from mlxq.runtime.prompts import open_pictures, prompt_about

    inputs = flags.template_inputs(chat_template_config, tools)
    pictures = open_pictures(images or ())
    with (
        ConsoleListener() as listener,
        leading(name, revision, draft, kv_bits, trust_remote_code, listener) as loaded,
    ):
        if loaded is None:
            return
        text = _read_stdin() if prompt is None or prompt == "-" else prompt
        inputs.check(loaded.tokenizer, listener)
        messages = [
            {"role": "user", "content": text},
            {"role": "assistant", "content": prefill_response or ""},
        ]
        encoded = prompt_about(loaded, messages, pictures, system_prompt, raw, inputs)
        generation = Generation(loaded, encoded, GenerationOptions(**given), listener)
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
        if verbose.lower() not in ("false", "f"):
            listener.note(f"{speed_line(generation)} Back end: {loaded.backend}.")


def _read_stdin() -> str:
    """Return stdin, without the one newline with which `echo` and editors end a text."""
    from mlxq import limits
    from mlxq.files.textfiles import decode_text
    from mlxq.formatting.sizes import format_size

    data = sys.stdin.buffer.read(limits.TEXT_FILE_BYTES + 1)
    if len(data) > limits.TEXT_FILE_BYTES:
        raise MlxqError(f"The prompt is over the limit of {format_size(limits.TEXT_FILE_BYTES)}.")
    return decode_text(data, "The prompt on stdin").removesuffix("\n")
