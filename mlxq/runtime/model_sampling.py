"""The sampling settings that a model's authors ship in its generation_config.json."""

from dataclasses import replace
from pathlib import Path
from typing import Any

from mlxq.errors import MlxqError
from mlxq.files.mlx_folder import GENERATION_CONFIG
from mlxq.files.textfiles import read_json_object
from mlxq.listener import Listener
from mlxq.runtime.options import GenerationOptions

_OPTIONS = {"temperature": "temp"} | {
    n: n for n in ("top_p", "top_k", "min_p", "repetition_penalty")
}


def with_model_sampling(
    folder: Path, given: dict[str, Any], listener: Listener
) -> GenerationOptions:
    """Return the `given` options, and the model's own for any that is not given."""
    options, file = GenerationOptions(**given), folder / GENERATION_CONFIG
    stated = read_json_object(file) if file.exists() else {}
    if stated.get("do_sample") is False:
        stated["temperature"] = 0
    elif stated.get("do_sample") is True and stated.get("temperature") is None:
        stated["temperature"] = 1
    for key, name in _OPTIONS.items():
        if name in given or (value := stated.get(key)) is None:
            continue
        try:
            # Other servers turn top-k off with -1.
            number: Any = max(int(value), 0) if key == "top_k" else float(value)
            options = replace(options, **{name: number})
        except (MlxqError, TypeError, ValueError, OverflowError):
            listener.warn(f"{file} has {key} = {value!r:.40}, which is not valid and is ignored.")
    return options
