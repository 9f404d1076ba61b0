"""`mlxq.convert`: the convert command, for Python."""

import json
import math
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from mlxq.arguments import public, user_path
from mlxq.conversion.convert import run_conversion
from mlxq.conversion.progress import RunProgress
from mlxq.conversion.recipe import Recipe, method_for
from mlxq.conversion.request import Request
from mlxq.converters.checkpoint import SourceOptions
from mlxq.errors import MlxqError
from mlxq.listener import Listener
from mlxq.sizes import parse_size

PathName = str | os.PathLike[str]


@public
def convert(
    source: PathName,
    output: PathName | None = None,
    *,
    bits: int | None = None,
    group_size: int | None = None,
    mode: str | None = None,
    method: str | None = None,
    bpw: float | None = None,
    max_size: float | str | None = None,
    layers: Mapping[str, int | None] | None = None,
    quantize: bool = True,
    dtype: str | None = None,
    calibration: PathName | None = None,
    calibration_tokens: int | None = None,
    calibration_pictures: int | None = None,
    text_only: bool = False,
    adapter: PathName | None = None,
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

    The keywords are the flags of `mlxq convert`. `layers` maps a glob to its bits, or to None for
    float, and `settings` holds what `--set` would. A refusal raises `MlxqError`.
    """
    recipe = Recipe(
        quantize=quantize,
        bits=bits,
        group_size=group_size,
        mode=mode,
        method=method_for(method, mode),
        bpw=bpw,
        max_size=parse_size(max_size) if isinstance(max_size, str) else _whole(max_size),
        layers=layers or {},
        dtype=dtype,
        calibration=_path(calibration),
        calibration_tokens=calibration_tokens,
        calibration_pictures=calibration_pictures,
    )
    options = SourceOptions(
        revision=revision,
        config=_path(config),
        tokenizer=None if tokenizer is None else os.fspath(tokenizer),
        settings=_as_json(settings or {}),
        adapter=_path(adapter),
        base=None if base is None else os.fspath(base),
        trust_remote_code=trust_remote_code,
        text_only=text_only,
    )
    request = Request(os.fspath(source), _path(output), recipe, options, force)
    return run_conversion(request, RunProgress(listener or Listener(), recipe))[0]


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
