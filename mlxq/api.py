"""`mlxq.convert`, `evaluate` and `upload`: those commands, for Python."""

import json
import math
import os
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from mlxq import limits
from mlxq.arguments import public
from mlxq.conversion.convert import run_conversion
from mlxq.conversion.progress import RunProgress
from mlxq.conversion.recipe import Recipe, method_for
from mlxq.conversion.request import ConversionRequest
from mlxq.errors import MlxqError
from mlxq.evaluation.compare import as_fields, compare_models
from mlxq.files.paths import user_path
from mlxq.formatting.sizes import parse_size, parse_tokens
from mlxq.listener import Listener
from mlxq.tensors.checkpoint import SourceOptions

PathName = str | os.PathLike[str]


@public
def convert(
    source: PathName,
    output: PathName | None = None,
    *,
    bits: int | Sequence[int] | None = None,
    uniform: bool = False,
    group_size: int | None = None,
    mode: str | None = None,
    method: str | None = None,
    bpw: float | None = None,
    max_size: float | str | None = None,
    fit: str | None = None,
    context: int | str | None = None,
    layers: Mapping[str, int | None] | None = None,
    quantize: bool = True,
    dtype: str | None = None,
    calibration: PathName | None = None,
    calibration_tokens: int | None = None,
    calibration_pictures: int | None = None,
    stream: bool = False,
    text_only: bool = False,
    adapter: PathName | None = None,
    no_adapter: bool = False,
    allow_zeros: bool = False,
    base: PathName | None = None,
    tokenizer: PathName | None = None,
    config: PathName | None = None,
    settings: Mapping[str, Any] | None = None,
    revision: str | None = None,
    trust_remote_code: bool = False,
    force: bool = False,
    listener: Listener | None = None,
) -> Path:
    """Convert a Hub id, folder or file, and return the new MLX folder.

    For several `bits`, return `output`, which then holds a folder such as NAME-4bit for each.

    The keywords are the flags of `mlxq convert`. `layers` maps a glob to its bits, or to None for
    float, and `settings` holds what `--set` would. A refusal raises `MlxqError`.
    """
    widths = () if bits is None else (bits,) if isinstance(bits, int) else tuple(bits)
    if bits is not None and (isinstance(bits, str) or not widths):
        raise MlxqError(f"bits must be a number or a list of them, not {bits!r:.60}.")
    recipe = Recipe(
        quantize=quantize,
        bits=widths[0] if widths else None,
        group_size=group_size,
        mode=mode,
        uniform=uniform,
        method=method_for(method, mode),
        bpw=bpw,
        max_size=parse_size(max_size) if isinstance(max_size, str) else _whole(max_size),
        fit=fit,
        context=parse_tokens(context) if isinstance(context, str) else context,
        layers=layers or {},
        dtype=dtype,
        calibration=_path(calibration),
        calibration_tokens=calibration_tokens,
        calibration_pictures=calibration_pictures,
        stream=stream,
    )
    options = _options(revision, config, tokenizer, settings, adapter, base, trust_remote_code)
    options = replace(options, text_only=text_only, no_adapter=no_adapter, allow_zeros=allow_zeros)
    family = widths if widths[1:] else ()
    request = ConversionRequest(os.fspath(source), _path(output), recipe, options, force, family)
    folder = run_conversion(request, RunProgress(listener or Listener(), recipe))[0].folder
    return folder.parent if family else folder


@public
def evaluate(
    models: PathName | Sequence[PathName],
    source: PathName | None = None,
    *,
    text: PathName | None = None,
    answers: PathName | None = None,
    save: bool = False,
    windows: int = 16,
    length: int = 256,
    adapter: PathName | None = None,
    no_adapter: bool = False,
    allow_zeros: bool = False,
    base: PathName | None = None,
    tokenizer: PathName | None = None,
    config: PathName | None = None,
    settings: Mapping[str, Any] | None = None,
    revision: str | None = None,
    trust_remote_code: bool = False,
    listener: Listener | None = None,
) -> dict[str, Any]:
    """Score MLX folders against their source, and return what `eval --json` prints."""
    names = [models] if isinstance(models, str | os.PathLike) else models
    if not (names and 1 <= windows <= limits.WINDOWS and 2 <= length <= limits.WINDOW_TOKENS):
        raise MlxqError(
            f"mlxq.evaluate needs a model, 1 to {limits.WINDOWS:,} windows, and a length of 2 to "
            f"{limits.WINDOW_TOKENS:,}."
        )
    options = _options(revision, config, tokenizer, settings, adapter, base, trust_remote_code)
    options = replace(options, no_adapter=no_adapter, allow_zeros=allow_zeros)
    folders, shape = [os.fspath(name) for name in names], (windows, length)
    listener = listener or Listener()
    results = compare_models(
        folders, _name(source), options, _path(text), shape, False, listener, _path(answers), save
    )
    return as_fields(results)


@public
def upload(
    model: PathName,
    repo: str,
    *,
    public: bool = False,
    private: bool = False,
    replace: bool = False,
    listener: Listener | None = None,
) -> str:
    """Upload an MLX folder and its card to the Hugging Face Hub, and return the repo's address.

    A new repo is private, unless all that went into the model is public or `public` is given.
    """
    # Imported here, as a conversion need not wait for the Hub's client.
    from mlxq.uploading.destination import UploadOptions
    from mlxq.uploading.upload import upload_folder

    options = UploadOptions(public, private, replace)
    return upload_folder(user_path(model), repo, options, False, listener or Listener()).url


def _options(
    revision: str | None,
    config: PathName | None,
    tokenizer: PathName | None,
    settings: Mapping[str, Any] | None,
    adapter: PathName | None,
    base: PathName | None,
    trust_remote_code: bool,
) -> SourceOptions:
    return SourceOptions(
        revision, _path(config), _name(tokenizer), _as_json(settings or {}), _path(adapter),
        _name(base), trust_remote_code,
    )  # fmt: skip


def _name(name: PathName | None) -> str | None:
    return None if name is None else os.fspath(name)


def _path(name: PathName | None) -> Path | None:
    return None if name is None else user_path(name)


def _whole(size: float | None) -> int | None:
    if size is not None and not math.isfinite(size):
        raise MlxqError(f"max_size must be a number of bytes, not {size}.")
    return None if size is None else int(size)


def _as_json(settings: Mapping[str, Any]) -> Any:
    try:
        return json.loads(json.dumps(dict(settings)))
    except (TypeError, ValueError, RecursionError) as error:
        raise MlxqError(f"settings must hold what config.json can: {error}.") from None
