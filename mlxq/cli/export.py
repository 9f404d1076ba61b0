"""mlxq export"""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from mlxq.cli import source_flags
from mlxq.cli.console import ConsoleListener, printable
from mlxq.formatting.sizes import format_size


def command(
    model: Annotated[
        str, Argument(metavar="MODEL", help="An MLX folder, or a checkpoint in another format.")
    ],
    output: Annotated[
        Path, Option("-o", "--output", help="The folder to write, or for llama2.c a .bin file.")
    ],
    format_: Annotated[
        str,
        Option(
            "--format",
            help="hf (safetensors); llama2c (float32), llama2c-q8 (v2) or llama2c-u8 (data.bin).",
        ),
    ] = "hf",
    tokenizer: source_flags.Tokenizer = None,
    config: source_flags.Config = None,
    setting: source_flags.Settings = None,
    revision: source_flags.Revision = None,
    adapter: source_flags.Adapter = None,
    no_adapter: source_flags.NoAdapter = False,
    allow_zeros: source_flags.AllowZeros = False,
    text_only: source_flags.TextOnly = False,
    force: Annotated[bool, Option("--force", help="Replace a model at the output.")] = False,
) -> None:
    """Write a model for transformers or llama2.c."""
    from mlxq.export.export import export
    from mlxq.tensors.checkpoint import SourceOptions

    changes = source_flags.parse_settings(setting)
    options = SourceOptions(
        revision,
        config,
        tokenizer,
        changes,
        adapter,
        text_only=text_only,
        no_adapter=no_adapter,
        allow_zeros=allow_zeros,
    )
    with ConsoleListener() as listener:
        written = export(model, output, format_.lower(), options, force, listener)
    for path in written:
        print(printable(f"Wrote {path} ({format_size(path.stat().st_size)})"))
