"""`mlxq serve`."""

import contextlib
from typing import Annotated

from typer import Option

from mlxq.cli import generation_flags as flags
from mlxq.cli import source_flags
from mlxq.cli.console import ConsoleListener
from mlxq.errors import MlxqError


def command(
    model: flags.Model = None,
    host: Annotated[
        str, Option(metavar="ADDRESS", help="The default lets only this machine connect.")
    ] = "127.0.0.1",
    port: Annotated[int, Option(metavar="N", help="0 takes any that is free.")] = 8080,
    allowed_origins: Annotated[
        str, Option(metavar="URL,...", help="The web pages that may call it, or * for all.")
    ] = "",
    chat_template_config: flags.ChatTemplateConfig = None,
    max_tokens: flags.MaxTokens = 4096,
    temp: flags.Temp = 0.0,
    top_p: flags.TopP = 1.0,
    top_k: flags.TopK = 0,
    min_p: flags.MinP = 0.0,
    lookup: flags.Lookup = None,
    draft: flags.Draft = None,
    kv_bits: flags.KvBits = None,
    revision: source_flags.Revision = None,
    trust_remote_code: source_flags.TrustRemoteCode = False,
    model_alias: flags.ModelAlias = None,
) -> None:
    """Answer OpenAI's API with one model.

    --max-tokens and the sampling flags hold for a request that does not set its own.
    """
    from mlxq.ranks import join_ranks
    from mlxq.runtime.loading import load
    from mlxq.runtime.options import GenerationOptions
    from mlxq.server.server import Server

    name = flags.model_name(model, model_alias)
    defaults = GenerationOptions(max_tokens, temp, top_p, top_k, min_p, lookup=lookup)
    inputs = flags.template_inputs(chat_template_config)
    origins = [each.strip().rstrip("/") for each in allowed_origins.split(",") if each.strip()]
    if join_ranks():
        raise MlxqError("mlxq serve runs on one machine. Start it without mlx.launch.")
    with ConsoleListener() as listener, Server(host, port) as server:
        if not server.is_loopback:
            listener.warn(
                f"Anyone who can reach {host} can use the model: there is no key or encryption."
            )
        loaded = load(
            name,
            revision=revision,
            draft=draft,
            kv_bits=kv_bits,
            trust_remote_code=trust_remote_code,
            listener=listener,
        )
        with (
            server.answering(loaded, defaults, inputs, origins, listener),
            contextlib.suppress(KeyboardInterrupt),
        ):
            listener.note(f"Serving {name}. Back end: {loaded.backend}. Ctrl-C ends.")
            print(server.url, flush=True)
            server.serve_forever()
