"""The files of a folder that make up its model, checked to be whole before any is sent."""

import json
import re
from dataclasses import dataclass
from pathlib import Path

import yaml
from huggingface_hub import RepoCard

from mlxq.converters.containers import side_files
from mlxq.converters.containers.safetensors_file import read_safetensors
from mlxq.errors import MlxqError
from mlxq.files.mlx_folder import (
    CARD,
    CONFIG,
    GENERATION_CONFIG,
    INDEX,
    REPORT_FILE,
    is_processor_file,
    is_tokenizer_file,
    is_vocabulary_file,
    is_weight_file,
    read_index,
    weight_files,
)
from mlxq.files.textfiles import read_json_object, read_text
from mlxq.formatting.lists import listed
from mlxq.hub.card_stamp import restamped, stamped
from mlxq.hub.client import shortened
from mlxq.listener import Listener
from mlxq.models.mlx_vlm_bridge import claims_vision
from mlxq.report.card import pipeline_tag
from mlxq.report.card_edits import without_figures
from mlxq.report.record import Report, read_report, why_stale
from mlxq.uploading.redaction import redacted_report, redacted_settings

_OLD_WEIGHTS = re.compile(r"weights[^/]*\.safetensors")  # as early mlx-lm named them
_DESCRIPTIONS = (CONFIG, INDEX, REPORT_FILE, GENERATION_CONFIG)
_SETTINGS = re.compile(r".*config\.json")
_BARE_CARD = "---\nlibrary_name: mlx\npipeline_tag: {}\ntags:\n- mlx\n---"


@dataclass(frozen=True)
class Payload:
    files: dict[str, Path | bytes]  # by name in the repo; small files as stock mlx-lm reads them
    card: str
    report: Report | None  # if it has one, of these weights
    source_id: str | None  # the repo that the model was converted from


def is_model_file(name: str) -> bool:
    """Whether loaders or mlxq read a file of this name, so that a stale one would do harm."""
    return (
        name in _DESCRIPTIONS
        or is_tokenizer_file(name)
        or is_processor_file(name)
        or is_weight_file(name)
        or _OLD_WEIGHTS.fullmatch(name) is not None
    )


def read_payload(folder: Path, listener: Listener) -> Payload:
    if not folder.is_dir():
        problem = "is a file, not a model folder" if folder.exists() else "does not exist"
        raise MlxqError(f"{folder} {problem}. `mlxq convert` makes the folder to upload.")
    if not (folder / CONFIG).exists():
        raise MlxqError(f"{folder} is not a model folder: it has no {CONFIG}.")
    weights = _weights(folder)
    files: dict[str, Path | bytes] = {**weights, **_small_files(folder)}
    if not any(map(is_vocabulary_file, files)):
        raise MlxqError(f"{folder} has no tokenizer, so nobody could run it. Convert it again.")
    report = read_report(folder) if REPORT_FILE in files else None
    stale = why_stale(report, weights.values()) if report else None
    sent = {name.partition("/")[0] for name in (*files, CARD)}
    strays = sorted(path.name for path in folder.iterdir() if path.name not in sent)
    if strays := [name for name in strays if not name.startswith(".")]:
        listener.note(f"Left out, as no part of the model: {listed(strays)}.")
    has_towers = any(map(is_processor_file, files))  # mlx-lm drops both, and keeps the claim
    sees = has_towers and claims_vision(read_json_object(folder / CONFIG))
    card, source_id = _card(folder, sees, listener), report.source.hub_id if report else None
    if stale:
        listener.note(f"{stale} It is left out, and so are the figures in {CARD}.")
        del files[REPORT_FILE]
        return Payload(files, restamped(without_figures(card), card), None, source_id)
    if report:
        files[REPORT_FILE] = redacted_report(side_files.readable(folder / REPORT_FILE))
    return Payload(files, card, report, source_id)


def _weights(folder: Path) -> dict[str, Path]:
    shards = {path.relative_to(folder).as_posix(): path for path in weight_files(folder)}
    if not shards:
        raise MlxqError(f"{folder} has no model.safetensors. `mlxq convert` makes one.")
    held = {name: read_safetensors(path) for name, path in shards.items()}
    if not (index := folder / INDEX).exists():
        if list(shards) != ["model.safetensors"]:
            raise MlxqError(f"{folder} has no {INDEX} to say which shards make the model.")
    elif missing := [t for t, name in read_index(index).items() if t not in held.get(name, ())]:
        raise MlxqError(f"{index} lists tensors that its shards lack: {listed(missing)}.")
    return shards


def _small_files(folder: Path) -> dict[str, bytes]:
    files = {n: side_files.readable(folder / n) for n in _DESCRIPTIONS if (folder / n).exists()}
    files |= side_files.tokenizer_files(folder) | side_files.licence_files(folder)
    files |= side_files.processor_files(folder, with_code=True)
    for name in {CONFIG, "tokenizer_config.json"} & files.keys():
        files |= side_files.code_files(folder, json.loads(files[name]), folder / name)
    return {
        name: redacted_settings(data) if _SETTINGS.fullmatch(name) else data
        for name, data in files.items()
    }


def _card(folder: Path, sees: bool, listener: Listener) -> str:
    named = (path for path in sorted(folder.iterdir()) if path.name.lower() == CARD.lower())
    path = next(named, None)
    card = read_text(path).lstrip() if path else ""
    card = re.sub(r"(?m)^---[ \t]+$", "---", card)  # else the front matter is taken for text
    if not card:
        listener.warn(f"{folder} has no card in {CARD}, so the repo gets one with no licence.")
        return stamped(_BARE_CARD.format(pipeline_tag(sees)))
    try:
        RepoCard(card)
    except (yaml.YAMLError, ValueError, TypeError, RecursionError) as error:
        raise MlxqError(
            f"The front matter of {path} is not valid YAML: {shortened(str(error))}."
        ) from error
    return card
