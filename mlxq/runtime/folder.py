"""An MLX model's folder: finding it, and which of its files hold the weights."""

import fnmatch
import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import mlx.core as mx

from mlxq.converters.architectures.config_translation import translated
from mlxq.converters.containers.safetensors_file import read_safetensors
from mlxq.converters.containers.weight_files import read_index
from mlxq.converters.wording import listed
from mlxq.errors import MlxqError
from mlxq.files.textfiles import read_json_object
from mlxq.hub.download import locate
from mlxq.listener import Listener
from mlxq.models.mlx_lm_bridge import build_model
from mlxq.text.tokenizer import is_tokenizer_file

CONVERT_IT = "If it is a checkpoint in another format, run `mlxq convert` on it first."
_WEIGHTS = "model*.safetensors"  # all that mlx-lm reads
_ADVICE_TO_SET = re.compile(r"(?<=\.) [^.]*--set .*")  # a flag that only `convert` has
_TIED = "tie_word_embeddings"
_INDEX = "model.safetensors.index.json"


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
        weights = [file for file in fnmatch.filter(files, _WEIGHTS) if "/" not in file]
        if not weights:
            raise MlxqError(f"{name} has no {_WEIGHTS}. {CONVERT_IT}")
        described = [file for file in files if file in ("config.json", _INDEX)]
        return described + weights + [f for f in files if is_tokenizer_file(f, trust_remote_code)]

    path = locate(name, revision, listener, choose).path
    if not path.is_dir():
        raise MlxqError(f"{name} is a file, and an MLX model is a folder. {CONVERT_IT}")
    files = tuple(sorted(path.glob(_WEIGHTS)))
    if not files:
        raise MlxqError(f"{name} has no {_WEIGHTS}. {CONVERT_IT}")
    _check_against_index(path, files)
    return ModelFolder(name, path, _config(path / "config.json", listener), files)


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


def _config(file: Path, listener: Listener) -> dict[str, Any]:
    """With its keys where the MLX class reads them, which other converters do not see to."""
    config = read_json_object(file)
    try:
        rewritten = translated(config, file, listener)
    except MlxqError as error:
        fault = _ADVICE_TO_SET.sub("", str(error))
        try:
            build_model(config)
        except MlxqError:
            raise MlxqError(fault) from error
        listener.warn(f"The text may not be the original model's. {fault}")
        return config
    if _TIED not in config:  # the folder has a head, or none, by the class's own default
        rewritten.pop(_TIED, None)
    return rewritten


def _check_against_index(path: Path, files: tuple[Path, ...]) -> None:
    if not (path / _INDEX).exists():
        return
    present, named = {file.name for file in files}, set(read_index(path / _INDEX).values())
    if not present & named:
        return  # some converters copy the index of the source, whose shards had other names
    if missing := sorted(named - present):
        raise MlxqError(
            f"{path / _INDEX} names files that are missing: {listed(missing)}. Download them."
        )
    if stale := sorted(present - named):
        raise MlxqError(
            f"{path} holds {listed(stale)}, which its index does not name. "
            "Remove the files that are left from an earlier save."
        )
