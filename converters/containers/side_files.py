"""The small files that travel with a model: tokenizer, generation config, licence, trusted code."""

import json
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import yaml

from mlxq.converters.containers.byte_ranges import refuse_placeholder
from mlxq.errors import MlxqError
from mlxq.files.mlx_folder import (
    CARD,
    files_in,
    is_licence_file,
    is_processor_file,
    is_tokenizer_file,
)
from mlxq.files.textfiles import plain_utf8, read_bytes, read_text
from mlxq.listener import Listener

_CARD_BYTES = 2**20


def tokenizer_files(folder: Path) -> dict[str, bytes]:
    """A folder's tokenizer and chat template in Hugging Face's format, by file name."""
    return {n: readable(path) for n, path in files_in(folder).items() if is_tokenizer_file(n)}


def has_chat_template(files: Mapping[str, bytes]) -> bool:
    names = filter(is_tokenizer_file, files)
    return any("chat_template" in name or b"chat_template" in files[name] for name in names)


def processor_files(folder: Path, with_code: bool) -> dict[str, bytes]:
    """The settings with which pictures, video and sound become a model's inputs."""
    files = {n: readable(path) for n, path in files_in(folder).items() if is_processor_file(n)}
    for name in list(files) if with_code else ():
        files |= code_files(folder, json.loads(files[name]), folder / name)
    return files


def licence_files(folder: Path) -> dict[str, bytes]:
    paths = sorted(folder.iterdir())
    return {p.name: read_bytes(p) for p in paths if is_licence_file(p.name) and p.is_file()}


def code_files(folder: Path, config: Mapping[str, Any], named_by: Path) -> dict[str, bytes]:
    """The Python files that a config's `model_file` or `auto_map` names, and those they import."""
    named = re.findall(r'"(\w+)\.\w+"', json.dumps(config.get("auto_map")))
    waiting = [f"{module}.py" for module in named]
    if (model_file := config.get("model_file")) is not None:
        if not (isinstance(model_file, str) and re.fullmatch(r"[\w-]+\.py", model_file)):
            raise MlxqError(f"{named_by}: model_file must name a Python file in the same folder.")
        waiting.append(model_file)
    files: dict[str, bytes] = {}
    for name in waiting:
        if name not in files and (name == model_file or (folder / name).is_file()):
            files[name] = read_bytes(folder / name)
            waiting += [f"{m.decode()}.py" for m in re.findall(rb"from \.(\w+) ", files[name])]
    return files


def readable(path: Path) -> bytes:
    """A file byte for byte, unless it has an encoding that stock mlx-lm cannot read."""
    data = read_bytes(path)
    if path.suffix == ".jinja" or (path.suffix == ".txt" and data):
        refuse_placeholder(path)  # almost any text would pass for a template or a vocabulary
    return plain_utf8(data, path)


def card_data(folder: Path, listener: Listener) -> dict[str, Any]:
    """The front matter of a folder's README, such as its licence."""
    path = folder / CARD
    if not path.is_file():
        return {}
    try:
        matter = re.match(r"\s*---[ \t]*\n(.*?)\n---", read_text(path)[:_CARD_BYTES], re.DOTALL)
        if matter and any(isinstance(e, yaml.AliasEvent) for e in yaml.parse(matter[1])):
            raise yaml.YAMLError("aliases can unfold without limit")
        data = yaml.safe_load(matter[1]) if matter else {}
    except (MlxqError, yaml.YAMLError, ValueError, RecursionError):
        listener.warn(f"The front matter of {path} cannot be read, so its licence is not carried.")
        return {}
    return data if isinstance(data, dict) else {}
