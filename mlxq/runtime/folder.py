"""An MLX model's folder: finding it, and which of its files hold the weights."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import mlx.core as mx

from mlxq.converters.architectures.config_translation import mlx_folder_config
from mlxq.converters.containers.safetensors_file import read_safetensors
from mlxq.errors import MlxqError
from mlxq.files.mlx_folder import (
    CONFIG,
    INDEX,
    WEIGHTS,
    is_processor_file,
    is_weight_file,
    weight_files,
)
from mlxq.files.textfiles import read_json_object
from mlxq.formatting.lists import listed
from mlxq.hub.download import locate
from mlxq.listener import Listener
from mlxq.text.tokenizer import is_read_by_tokenizer

CONVERT_IT = "If it is a checkpoint in another format, run `mlxq convert` on it first."


@dataclass(frozen=True)
class ModelFolder:
    name: str  # as the user gave it
    path: Path
    config: Mapping[str, Any]
    weight_files: tuple[Path, ...]


def find_folder(
    name: str, revision: str | None, trust_remote_code: bool, listener: Listener
) -> ModelFolder:
    """A local folder, or a Hub id, of which only the files that run the model are fetched."""

    def choose(files: list[str]) -> list[str]:
        if not any(map(is_weight_file, files)):
            raise MlxqError(f"{name} has no {WEIGHTS}. {CONVERT_IT}")
        return [
            file
            for file in files
            if file in (CONFIG, INDEX)
            or is_weight_file(file)
            or is_processor_file(file)
            or is_read_by_tokenizer(file, trust_remote_code)
        ]

    path = locate(name, revision, listener, choose).path
    if not path.is_dir():
        raise MlxqError(f"{name} is a file, and an MLX model is a folder. {CONVERT_IT}")
    if not (present := set(path.glob(WEIGHTS))):
        raise MlxqError(f"{name} has no {WEIGHTS}. {CONVERT_IT}")
    files = weight_files(path)
    if stale := sorted(file.name for file in present.difference(files)):
        raise MlxqError(
            f"{path} holds {listed(stale)}, which its index does not name. "
            "Remove the files that are left from an earlier save."
        )
    config = mlx_folder_config(read_json_object(path / CONFIG), path / CONFIG, listener)
    return ModelFolder(name, path, config, tuple(files))


def lazy_weights(folder: ModelFolder) -> dict[str, mx.array]:
    """Every tensor, of which nothing is read until it is evaluated."""
    weights: dict[str, mx.array] = {}
    home: dict[str, Path] = {}
    for file in folder.weight_files:
        for name in read_safetensors(file):  # MLX itself does not notice a file that is cut short
            if home.setdefault(name, file) != file:
                raise MlxqError(
                    f"{folder.name} holds {name} in both {home[name].name} and {file.name}. "
                    "Remove the files that are left from an earlier save."
                )
        try:
            weights.update(mx.load(str(file)))  # type: ignore[arg-type]
        except (RuntimeError, ValueError, TypeError) as error:
            raise MlxqError(f"MLX cannot read {file}: {error}") from error
    return weights
