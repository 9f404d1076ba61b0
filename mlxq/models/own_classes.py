"""The few networks that mlx-lm lacks.

Each module imports only mlx and mlx-lm, because a copy of it travels in the converted folder as
`model_file`. mlxq itself never runs that copy: it uses the class installed here.
"""

from collections.abc import Mapping
from pathlib import Path
from types import ModuleType
from typing import Any

from mlxq.errors import MlxqError
from mlxq.models import olmo, plain_gpt


def installed_classes(config: Mapping[str, Any]) -> tuple[type[Any], type[Any]] | None:
    """(Model, ModelArgs) if one of our classes runs `config`. Refuses settings that it lacks."""
    module = _module_for(config)
    if module is None:
        return None
    try:
        module.ModelArgs.from_dict(dict(config))
    except (TypeError, ValueError) as error:
        raise MlxqError(f"config.json: {error}") from error
    return module.Model, module.ModelArgs


def model_file(config: Mapping[str, Any]) -> tuple[str, bytes] | None:
    """The name and text of the file with which stock mlx-lm runs `config`, if it needs one."""
    module = _module_for(config)
    return None if module is None else (_path(module).name, _path(module).read_bytes())


def with_model_file(config: Mapping[str, Any], name: str) -> dict[str, Any]:
    """`config` such that stock mlx-lm runs the file `name`, and nothing else."""
    kept = {key: value for key, value in config.items() if key != "auto_map"}
    # To load a tokenizer, mlx-lm imports its own module of the model's type. Its olmo exits.
    kind = "hf_olmo" if config["model_type"] == "olmo" else config["model_type"]
    return kept | {"model_type": kind, "model_file": name}


def _module_for(config: Mapping[str, Any]) -> ModuleType | None:
    module: ModuleType
    if config.get("model_type") in ("olmo", "hf_olmo") and "d_model" in config:
        module = olmo
    elif config.get("model_type") == "plain_gpt":
        module = plain_gpt
    else:
        return None
    return module if config.get("model_file") in (None, _path(module).name) else None


def _path(module: ModuleType) -> Path:
    return Path(str(module.__file__))
