"""mlxq convert"""

import json
from pathlib import Path
from typing import Annotated, Any

import typer
from typer import Argument, Option

from mlxq.cli.console import ConsoleListener
from mlxq.errors import MlxqError
from mlxq.sizes import parse_size


def command(
    source: Annotated[
        str | None, Argument(metavar="SOURCE", help="A Hub id, a folder or one file.")
    ] = None,
    output: Annotated[
        Path | None,
        Option("-o", "--output", "--mlx-path", help="The folder to write. [default: NAME-4bit]"),
    ] = None,
    bits: Annotated[
        int | None, Option("--bits", "--q-bits", help="2, 3, 4, 5, 6 or 8. [default: 4]")
    ] = None,
    group_size: Annotated[
        int, Option("--group-size", "--q-group-size", help="Weights to a scale: 32, 64 or 128.")
    ] = 64,
    method: Annotated[
        str, Option(help="imatrix; gptq, slower and better; or rtn, mlx-lm's plain rounding.")
    ] = "imatrix",
    bpw: Annotated[
        float | None, Option(help="Choose each layer's bits to fit this many bits per weight.")
    ] = None,
    max_size: Annotated[
        str | None, Option(metavar="SIZE", help="The same, to fit a size such as 4GB.")
    ] = None,
    layer: Annotated[
        list[str] | None,
        Option(metavar="GLOB=BITS", help="Give matching layers these bits, or 'float'. Repeats."),
    ] = None,
    no_quantize: Annotated[bool, Option("--no-quantize", help="Keep the weights float.")] = False,
    dtype: Annotated[
        str | None, Option(help="float16, bfloat16 or float32, for scales and float tensors.")
    ] = None,
    calibration: Annotated[
        Path | None, Option(metavar="FILE", help="Your own text to fit on, plain or JSONL.")
    ] = None,
    calibration_tokens: Annotated[
        int | None, Option(help="How much text to fit on. [default: 2048; for gptq, 16384]")
    ] = None,
    adapter: Annotated[
        Path | None, Option(metavar="DIR", help="A PEFT or mlx-lm LoRA to merge.")
    ] = None,
    base: Annotated[
        str | None, Option(metavar="SOURCE", help="Where to find tensors that a manifest lacks.")
    ] = None,
    tokenizer: Annotated[
        str | None, Option(metavar="PATH", help="A tokenizer's file, folder or Hub id.")
    ] = None,
    config: Annotated[
        Path | None, Option(metavar="FILE", help="A config, for a source that lacks one.")
    ] = None,
    setting: Annotated[
        list[str] | None, Option("--set", metavar="KEY=VALUE", help="Set a config key. Repeats.")
    ] = None,
    revision: Annotated[str | None, Option(help="A branch, tag or commit on the Hub.")] = None,
    trust_remote_code: Annotated[
        bool, Option("--trust-remote-code", help="Let the source's own Python files run.")
    ] = False,
    dry_run: Annotated[
        bool, Option("--dry-run", help="Show the plan, size and memory; write nothing.")
    ] = False,
    force: Annotated[bool, Option("--force", help="Replace a model at the output.")] = False,
    upload_repo: Annotated[
        str | None, Option(metavar="REPO", help="Then upload to this Hub repo.")
    ] = None,
    private: Annotated[bool, Option("--private", help="Make that repo private.")] = False,
    hf_path: Annotated[str | None, Option("--hf-path", "--model", help="SOURCE.")] = None,
    quantize: Annotated[bool, Option("-q", "--quantize", help="The default.")] = False,
) -> None:
    """Convert a checkpoint to a quantized MLX folder."""
    if (source is None) == (hf_path is None):
        raise typer.BadParameter("name one source: a Hub id, a folder or a file.")
    if no_quantize and (quantize or bits is not None):
        raise MlxqError("--no-quantize cannot go with -q or --bits.")
    if bits is not None and (bpw is not None or max_size is not None):
        raise MlxqError("--bpw and --max-size choose the bits themselves. Leave out --bits.")
    if private and upload_repo is None:
        raise MlxqError("--private needs --upload-repo.")

    from mlxq.cli.summary import print_summary
    from mlxq.conversion.recipe import Recipe

    recipe = Recipe(
        quantize=not no_quantize,
        bits=Recipe.bits if bits is None else bits,
        group_size=group_size,
        method=method.lower(),
        bpw=bpw,
        max_size=None if max_size is None else parse_size(max_size),
        layers={glob: _bits(glob, value) for glob, value in _pairs("--layer", layer)},
        dtype=dtype and dtype.lower(),
        calibration=calibration,
        calibration_tokens=calibration_tokens,
    )
    settings = {key: _value(text) for key, text in _pairs("--set", setting)}

    from mlxq.conversion.convert import convert
    from mlxq.conversion.request import Request
    from mlxq.converters.checkpoint import SourceOptions

    options = SourceOptions(revision, config, tokenizer, settings, adapter, base, trust_remote_code)
    request = Request(source or hf_path or "", output, recipe, options, force)
    with ConsoleListener() as listener:
        if (result := convert(request, listener)) is None:
            return
        folder, report = result
        print_summary(report, folder)


def _pairs(flag: str, arguments: list[str] | None) -> list[tuple[str, str]]:
    pairs = []
    for argument in arguments or ():
        key, equals, value = argument.partition("=")
        if not (key.strip() and equals):
            example = "'*.down_proj=8'" if flag == "--layer" else "n_head=12"
            raise MlxqError(f"{flag} takes a pair such as {example}, not {argument!r}.")
        pairs.append((key.strip(), value.strip()))
    return pairs


def _bits(glob: str, text: str) -> int | None:
    if text.lower() == "float":
        return None
    if not text.isdecimal():
        raise MlxqError(f"--layer {glob!r} takes a number of bits or 'float', not {text!r}.")
    return int(text)


def _value(text: str) -> Any:
    """JSON where it is JSON, as `12`, `1e6` and `true` are; else the text itself."""
    words = {"true": True, "false": False, "null": None, "none": None}
    try:
        return words[text.lower()] if text.lower() in words else json.loads(text)
    except (ValueError, RecursionError):
        return text
