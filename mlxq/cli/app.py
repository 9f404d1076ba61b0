"""The `mlxq` program. Each command imports what it needs when it runs, so --help is instant."""

import importlib
import io
import os
import sys
from typing import Annotated

import typer

from mlxq.cli.console import say
from mlxq.cli.refused_flags import refusing
from mlxq.errors import MlxqError, system_faults
from mlxq.version import __version__

COMMANDS = (
    "convert",
    "generate",
    "chat",
    "serve",
    "inspect",
    "report",
    "eval",
    "export",
    "upload",
    "bench",
)

app = typer.Typer(
    no_args_is_help=True,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)
for _name in COMMANDS:
    _module = importlib.import_module(f"mlxq.cli.{_name}")
    app.command(_name, cls=refusing(getattr(_module, "REFUSED", {})))(_module.command)


def _print_version(wanted: bool) -> None:
    if wanted:
        print(f"mlxq {__version__}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[
        bool,
        typer.Option("--version", callback=_print_version, is_eager=True, help="Show the version."),
    ] = False,
) -> None:
    """Shrink a language model to MLX quantized weights, run it, and see what was lost."""


def run(arguments: list[str]) -> int:
    """Run one command line and return its exit status."""
    try:
        with system_faults():
            app(arguments, prog_name="mlxq")
    except SystemExit as stop:
        return int(stop.code or 0)
    except MlxqError as error:
        say(f"error: {error}")
    return 1


def main() -> None:
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
    # Idle BLAS threads would spin for long, on cores that our own kernels need.
    os.environ.setdefault("OPENBLAS_THREAD_TIMEOUT", "16")
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="replace")  # a locale may lack a character that we print
    if "--trust-remote-code" not in sys.argv:
        # transformers spends seconds importing PyTorch wherever it finds it; mlxq never uses it.
        sys.modules.setdefault("torch", None)  # type: ignore[arg-type]
    sys.exit(run(sys.argv[1:]))
