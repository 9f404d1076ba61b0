"""The files of a folder that make up its model, checked to be whole before any is sent."""

import re
from dataclasses import dataclass
from pathlib import Path

import yaml
from huggingface_hub import RepoCard

from mlxq.converters.containers import side_files
from mlxq.converters.containers.safetensors_file import read_safetensors
from mlxq.converters.containers.side_files import CARD
from mlxq.converters.containers.weight_files import file_inside, read_index
from mlxq.converters.wording import listed
from mlxq.errors import MlxqError
from mlxq.files.shards import INDEX
from mlxq.files.textfiles import read_json_object, read_text
from mlxq.hub.card_stamp import stamped
from mlxq.hub.client import shortened
from mlxq.listener import Listener
from mlxq.report.record import REPORT_FILE, read_report, why_stale

_CONFIG = "config.json"
_WEIGHTS = re.compile(r"(model|weights)[^/]*\.safetensors")
_BARE_CARD = "---\nlibrary_name: mlx\npipeline_tag: text-generation\ntags:\n- mlx\n---"


@dataclass(frozen=True)
class ModelFolder:
    files: dict[str, Path | bytes]  # by name in the repo; small files as stock mlx-lm reads them
    card: str
    source_id: str | None  # the repo that the model was converted from


def is_model_file(name: str) -> bool:
    """Whether loaders or mlxq read a file of this name, so that a stale one would do harm."""
    return (
        name in (_CONFIG, INDEX, REPORT_FILE, side_files.GENERATION_CONFIG)
        or side_files.is_tokenizer_file(name)
        or _WEIGHTS.fullmatch(name) is not None
    )


def read_model_folder(folder: Path, listener: Listener) -> ModelFolder:
    if not folder.is_dir():
        problem = "is a file, not a model folder" if folder.exists() else "does not exist"
        raise MlxqError(f"{folder} {problem}. `mlxq convert` makes the folder to upload.")
    if not (folder / _CONFIG).exists():
        raise MlxqError(f"{folder} is not a model folder: it has no {_CONFIG}.")
    weights = _weights(folder)
    files: dict[str, Path | bytes] = {**weights, **_small_files(folder)}
    if not any(map(side_files.is_vocabulary_file, files)):
        raise MlxqError(f"{folder} has no tokenizer, so nobody could run it. Convert it again.")
    report = read_report(folder) if REPORT_FILE in files else None
    if report and (reason := why_stale(report, weights.values())):
        listener.warn(f"{reason} Remove it, and check the figures in {CARD}.")
    sent = {name.partition("/")[0] for name in (*files, CARD)}
    strays = sorted(path.name for path in folder.iterdir() if path.name not in sent)
    if strays := [name for name in strays if not name.startswith(".")]:
        listener.note(f"Left out, as no part of the model: {listed(strays)}.")
    return ModelFolder(files, _card(folder, listener), report.source.hub_id if report else None)


def _weights(folder: Path) -> dict[str, Path]:
    index = folder / INDEX
    if not index.exists():
        shards = {path.name: path for path in sorted(folder.glob("model*.safetensors"))}
        if not shards:
            raise MlxqError(f"{folder} has no model.safetensors. `mlxq convert` makes one.")
        if list(shards) != ["model.safetensors"]:
            raise MlxqError(f"{folder} has no {INDEX} to say which shards make the model.")
        read_safetensors(shards["model.safetensors"])
        return shards
    places = read_index(index)
    shards = {name: file_inside(folder, name, index) for name in sorted(set(places.values()))}
    held = {name: read_safetensors(path) for name, path in shards.items()}
    if missing := [tensor for tensor, name in places.items() if tensor not in held[name]]:
        raise MlxqError(f"{index} lists tensors that its shards lack: {listed(missing)}.")
    return shards


def _small_files(folder: Path) -> dict[str, bytes]:
    names = (_CONFIG, INDEX, REPORT_FILE, side_files.GENERATION_CONFIG)
    paths = [folder / name for name in names if (folder / name).exists()]
    paths += _code(folder)
    files = {path.name: side_files.readable(path) for path in paths}
    return files | side_files.tokenizer_files(folder) | side_files.licence_files(folder)


def _code(folder: Path) -> list[Path]:
    """The Python files that the configs name, and those beside them that these import."""
    config = read_json_object(folder / _CONFIG)
    paths = []
    if isinstance(name := config.get("model_file"), str):
        paths.append(file_inside(folder, name, folder / _CONFIG))
    modules = {path.stem: path for path in sorted(folder.glob("*.py"))}
    named = [config.get("auto_map")]
    if (tokenizer_config := folder / "tokenizer_config.json").exists():
        named.append(read_json_object(tokenizer_config).get("auto_map"))
    paths += [path for stem, path in modules.items() if f"'{stem}." in str(named)]
    for path in paths:  # grows as it goes
        imported = re.findall(r"^\s*from \.(\w+) import", read_text(path), re.MULTILINE)
        paths += sorted({modules[stem] for stem in imported if stem in modules} - set(paths))
    return paths


def _card(folder: Path, listener: Listener) -> str:
    named = (path for path in sorted(folder.iterdir()) if path.name.lower() == CARD.lower())
    path = next(named, None)
    card = read_text(path).lstrip() if path else ""
    card = re.sub(r"(?m)^---[ \t]+$", "---", card)  # else the front matter is taken for text
    if not card:
        listener.warn(f"{folder} has no card in {CARD}, so the repo gets one with no licence.")
        return stamped(_BARE_CARD)
    try:
        RepoCard(card)
    except (yaml.YAMLError, ValueError, TypeError, RecursionError) as error:
        raise MlxqError(
            f"The front matter of {path} is not valid YAML: {shortened(str(error))}."
        ) from error
    return card
