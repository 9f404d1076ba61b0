"""mlxq convert"""

import json
import shlex
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer
from typer import Argument, Option

from mlxq.cli import source_flags as flags
from mlxq.cli.console import ConsoleListener
from mlxq.cli.upload import Private, Public, Replace, print_upload
from mlxq.errors import MlxqError
from mlxq.files.paths import user_path
from mlxq.formatting.sizes import parse_size, parse_tokens

if TYPE_CHECKING:
    from mlxq.conversion.request import ConversionRequest

REFUSED = {
    "--quant-predicate": "Use the default, which measures where the bits should go, or any size "
    "such as --bpw 3.5; or set layers yourself with --layer GLOB=BITS.",
}


def command(
    source: Annotated[
        str | None, Argument(metavar="SOURCE", help="A Hub id, a folder or one file.")
    ] = None,
    output: Annotated[
        Path | None,
        Option("-o", "--output", "--mlx-path", help="The folder to write. [default: NAME-4bit]"),
    ] = None,
    bits: Annotated[
        str | None,
        Option(
            "--bits",
            "--q-bits",
            metavar="N[,N...]",
            help="2, 3, 4, 5, 6 or 8. Several, as in 4,6,8, write a folder each inside the output. "
            "[default: 4, or those of a GGUF, AWQ or GPTQ source]",
        ),
    ] = None,
    uniform: Annotated[
        bool,
        Option("--uniform", help="Give every layer those bits, in place of mixed precision."),
    ] = False,
    group_size: Annotated[
        int | None,
        Option("--group-size", "--q-group-size", help="32, 64 or 128; implies --uniform."),
    ] = None,
    mode: Annotated[
        str | None,
        Option(
            "--mode",
            "--q-mode",
            help="affine, or FP4 and FP8: mxfp4, nvfp4, mxfp8. Implies --uniform.",
        ),
    ] = None,
    method: Annotated[
        str | None,
        Option(
            help="rtn, mlx-lm's plain rounding; ldlq, the default; or best, far slower. "
            "imatrix and gptq also work."
        ),
    ] = None,
    bpw: Annotated[
        float | None, Option(help="Choose each layer's bits to fit this many bits per weight.")
    ] = None,
    max_size: Annotated[
        str | None, Option(metavar="SIZE", help="The same, to fit a size such as 4GB.")
    ] = None,
    fit: Annotated[
        str | None,
        Option(
            metavar="MEMORY",
            help="The largest model, up to 8 bits, that runs on a Mac with this memory, such as "
            "16GB; or auto, for this machine.",
        ),
    ] = None,
    context: Annotated[
        str | None,
        Option(metavar="N", help="The tokens to leave room for, such as 32k. [default: 8k]"),
    ] = None,
    layer: Annotated[
        list[str] | None,
        Option(
            metavar="GLOB=BITS",
            help="Give matching layers these bits, or 'float'. 'head' is any model's. Repeats.",
        ),
    ] = None,
    no_quantize: Annotated[
        bool, Option("--no-quantize", "--dequantize", "-d", help="Keep or make the weights float.")
    ] = False,
    dtype: Annotated[
        str | None, Option(help="float16, bfloat16 or float32, for scales and float tensors.")
    ] = None,
    calibration: Annotated[
        Path | None, Option(metavar="FILE", help="Your own text to fit on: a file or a folder.")
    ] = None,
    calibration_tokens: Annotated[
        int | None, Option(help="How much text to fit on. [default: 2048; more for gptq and best]")
    ] = None,
    calibration_pictures: Annotated[
        int | None, Option(help="How many pictures too, for a vision model. [default: 2 to 32]")
    ] = None,
    stream: Annotated[
        bool,
        Option(
            "--stream", help="For a Hub model too large for the disk: keep a few shards at a time."
        ),
    ] = False,
    text_only: flags.TextOnly = False,
    adapter: flags.Adapter = None,
    no_adapter: flags.NoAdapter = False,
    allow_zeros: flags.AllowZeros = False,
    base: flags.Base = None,
    tokenizer: flags.Tokenizer = None,
    config: flags.Config = None,
    setting: flags.Settings = None,
    revision: flags.Revision = None,
    trust_remote_code: flags.TrustRemoteCode = False,
    dry_run: Annotated[
        bool,
        Option("--dry-run", help="Show the size, disk, memory and time; fetch no weights."),
    ] = False,
    as_json: Annotated[bool, Option("--json", help="With --dry-run, print one object.")] = False,
    force: Annotated[bool, Option("--force", help="Replace a model at the output.")] = False,
    upload_repo: Annotated[
        str | None, Option(metavar="REPO", help="Then upload to this Hub repo.")
    ] = None,
    public: Public = False,
    private: Private = False,
    replace: Replace = False,
    hf_path: Annotated[str | None, Option("--hf-path", "--model", help="As SOURCE.")] = None,
    quantize: Annotated[bool, Option("-q", "--quantize", help="The default.")] = False,
) -> None:
    """Convert a checkpoint to a quantized MLX folder."""
    if (source is None) == (hf_path is None):
        raise typer.BadParameter("name one source: a Hub id, a folder or a file.")
    if no_quantize and (quantize or bits is not None):
        raise MlxqError("--no-quantize cannot go with -q or --bits.")
    if as_json and not dry_run:
        raise MlxqError("--json needs --dry-run. `mlxq report --json` describes a finished model.")
    if (public or private or replace) and upload_repo is None:
        raise MlxqError("--public, --private or --replace needs --upload-repo.")

    from mlxq.conversion.recipe import Recipe, method_for
    from mlxq.conversion.request import ConversionRequest
    from mlxq.tensors.checkpoint import SourceOptions

    layers: dict[str, int | None] = {}
    for glob, value in flags.parse_pairs("--layer", "'*.down_proj=8'", layer):
        layers.pop(glob, None)  # given again, it moves to the end, where it wins
        layers[glob] = _bits(glob, value)
    mode, widths = mode and mode.lower(), _widths(bits)
    recipe = Recipe(
        quantize=not no_quantize,
        bits=widths[0] if widths else None,
        group_size=group_size,
        mode=mode,
        uniform=uniform,
        method=method_for(method and method.lower(), mode),
        bpw=bpw,
        max_size=None if max_size is None else parse_size(max_size),
        fit=fit,
        context=None if context is None else parse_tokens(context),
        layers=layers,
        dtype=dtype and dtype.lower(),
        calibration=calibration and user_path(calibration),
        calibration_tokens=calibration_tokens,
        calibration_pictures=calibration_pictures,
        stream=stream,
    )
    settings = flags.parse_settings(setting)
    options = SourceOptions(
        revision, config, tokenizer, settings, adapter, base, trust_remote_code, text_only,
        no_adapter, allow_zeros,
    )  # fmt: skip
    output = output and user_path(output)
    request = ConversionRequest(
        source or hf_path or "", output, recipe, options, force, widths if widths[1:] else ()
    )
    with ConsoleListener() as listener:
        if recipe.has_budget and (bits or group_size):
            listener.warn("A budget chooses bits and groups itself. --layer sets a layer's bits.")
        if hf_path and not (quantize or no_quantize):
            listener.warn(
                "Without -q, mlx-lm would not quantize this model. mlxq does; "
                "--no-quantize keeps it float."
            )
        _run(request, dry_run, as_json, upload_repo, (public, private, replace), listener)


def _run(
    request: "ConversionRequest",
    dry_run: bool,
    as_json: bool,
    repo: str | None,
    upload_flags: tuple[bool, bool, bool],
    listener: ConsoleListener,
) -> None:
    from mlxq.conversion.progress import RunProgress

    progress = RunProgress(listener, request.recipe, writes=not dry_run)  # before the slow imports

    from mlxq.cli.dry_run import as_fields, print_forecast
    from mlxq.cli.summary import print_side_by_side, print_summary
    from mlxq.conversion.convert import run_conversion
    from mlxq.conversion.forecast.needs import forecast
    from mlxq.ranks import join_ranks
    from mlxq.uploading.destination import UploadOptions
    from mlxq.uploading.upload import check_destination, family_repos, upload_folder

    ranks, options = join_ranks(), UploadOptions(*upload_flags)
    repos = family_repos(repo, request.widths) if repo is not None else []
    if ranks is None or ranks.rank == 0:
        for member, each in zip(request.members(), repos, strict=False):
            check_destination(each, options, member.command(keeps_formats=True), listener)
    if dry_run:
        foreseen = forecast(request, progress)
        listener.clear()
        if as_json:
            print(json.dumps(as_fields(foreseen), indent=2))
        else:
            print_forecast(foreseen)
        return
    converted = run_conversion(request, progress)
    written = [(done.folder, done.report, done.command) for done in converted if done.report]
    listener.clear()
    for folder, report, made_by in written:
        print_summary(report, folder, made_by)
    if len(written) > 1:
        print_side_by_side([(str(folder), report) for folder, report, _ in written])
    uploads = [(folder, each) for (folder, *_), each in zip(written, repos, strict=False)]
    for place, (folder, each) in enumerate(uploads):
        try:
            print_upload(upload_folder(folder, each, options, False, listener, alone=False))
        except MlxqError as error:
            again = " && ".join(
                shlex.join(["mlxq", "upload", str(folder), name, *options.flags])
                for folder, name in uploads[place:]
            )
            raise MlxqError(f"{error} The model is converted; `{again}` tries again.") from error


def _widths(text: str | None) -> tuple[int, ...]:
    try:
        return () if text is None else tuple(map(int, text.split(",")))
    except ValueError:
        raise typer.BadParameter(
            f"--bits takes a number, or several as in 4,6,8, not {text!r}."
        ) from None


def _bits(glob: str, text: str) -> int | None:
    if text.lower() == "float":
        return None
    if not text.isdecimal():
        raise MlxqError(f"--layer {glob!r} takes a number of bits or 'float', not {text!r}.")
    return int(text)
