"""`mlxq serve`."""

import select
import signal
import sys
from typing import TYPE_CHECKING, Annotated

from typer import Option

from mlxq.cli import generation_flags as flags
from mlxq.cli import source_flags
from mlxq.cli.console import ConsoleListener
from mlxq.errors import MlxqError

if TYPE_CHECKING:
    from mlxq.server.server import Server


class RequestLog(ConsoleListener):
    """Drops a line when stderr is a full pipe, where writing it would stop every answer."""

    def warn(self, message: str) -> None:
        self.note(f"warning: {message}")

    def note(self, message: str) -> None:
        if select.select([], [sys.stderr], [], 0)[1]:
            super().note(message)


def command(
    model: flags.Model = None,
    host: Annotated[
        str, Option(metavar="ADDRESS", help="Any but this machine's own needs --api-key.")
    ] = "127.0.0.1",
    port: Annotated[int, Option(metavar="N", help="0 takes any that is free.")] = 8080,
    api_key: Annotated[
        str | None,
        Option(metavar="KEY", envvar="MLXQ_API_KEY", help="The key that clients must send."),
    ] = None,
    allowed_origins: Annotated[
        str, Option(metavar="URL,...", help="The web pages that may call it, or * for all.")
    ] = "",
    chat_template_config: flags.ChatTemplateConfig = None,
    max_tokens: flags.MaxTokens = 4096,
    temp: flags.Temp = None,
    top_p: flags.TopP = None,
    top_k: flags.TopK = None,
    min_p: flags.MinP = None,
    lookup: flags.Lookup = None,
    draft: flags.Draft = None,
    kv_bits: flags.KvBits = None,
    revision: source_flags.Revision = None,
    trust_remote_code: source_flags.TrustRemoteCode = False,
    model_alias: flags.ModelAlias = None,
) -> None:
    """Answer OpenAI's and Anthropic's APIs with one model.

    --max-tokens and the sampling flags hold for a request that does not set its own. One that is
    not given is as in the model's generation_config.json.
    """
    from mlxq.ranks import join_ranks
    from mlxq.runtime.loading import load
    from mlxq.runtime.model_sampling import with_model_sampling
    from mlxq.server.server import Server, listen

    name = flags.model_name(model, model_alias)
    given = flags.given_options(
        max_tokens=max_tokens, temp=temp, top_p=top_p, top_k=top_k, min_p=min_p, lookup=lookup
    )
    inputs = flags.template_inputs(chat_template_config)
    origins = [each.strip().rstrip("/") for each in allowed_origins.split(",") if each.strip()]
    if join_ranks():
        raise MlxqError("mlxq serve runs on one machine. Start it without mlx.launch.")
    with ConsoleListener() as listener, listen(host, port, api_key) as bound:
        loaded = load(
            name,
            revision=revision,
            draft=draft,
            kv_bits=kv_bits,
            trust_remote_code=trust_remote_code,
            listener=listener,
        )
        defaults = with_model_sampling(loaded.path, given, listener)
        server = Server(bound, loaded, defaults, inputs, origins, api_key, RequestLog())
        for number in (signal.SIGINT, signal.SIGTERM):
            signal.signal(number, lambda received, _: _stop(server, received))
        listener.note(f"Serving {name}. Back end: {loaded.backend}. Ctrl-C ends.")
        print(server.url, flush=True)
        server.run()


def _stop(server: "Server", received: int) -> None:
    signal.signal(received, signal.SIG_DFL)  # a second one does not wait for the step to end
    server.stop()
