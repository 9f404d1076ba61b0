"""The files of an MLX model's folder: their names, and which of them hold the weights."""

import hashlib
import re
from collections.abc import Iterable
from fnmatch import fnmatchcase
from pathlib import Path, PurePosixPath

from mlxq import limits
from mlxq.errors import MlxqError
from mlxq.files.textfiles import read_json_object
from mlxq.formatting.lists import listed

CONFIG = "config.json"
GENERATION_CONFIG = "generation_config.json"
INDEX = "model.safetensors.index.json"
WEIGHTS = "model*.safetensors"  # all that mlx-lm reads
CARD = "README.md"
REPORT_FILE = "mlxq-report.json"

_VOCABULARY = re.compile(
    r"tokenizer\.jsonl?|tekken\.json|vocab\.(json|txt)|\w[\w.-]*\.(tiktoken|spm)"
    r"|(\w[\w.-]*)?(token|piece|spm|vocab)[\w.-]*\.model"  # others may be weights
)
_BESIDE_A_VOCABULARY = re.compile(
    r"(tokenizer_config|special_tokens_map|added_tokens|chat_template)\.json|merges\.txt"
    r"|chat_template\.jinja|additional_chat_templates/[\w-]+\.jinja"
)
_PROCESSOR = re.compile(r"(\w+_)?(pre)?processor_config\.json")
_LICENCE = re.compile(
    r"([\w-]*LICEN[CS]E[\w-]*|NOTICE|COPYING|USE_POLICY)(\.(txt|md|rst|pdf))?", re.IGNORECASE
)
_SAMPLES, _SAMPLE_BYTES = 16, 2**16
_LONGEST_NAME = 255  # of a file, on common file systems


def is_vocabulary_file(name: str) -> bool:
    return bool(_VOCABULARY.fullmatch(name))


def is_tokenizer_file(name: str) -> bool:
    return is_vocabulary_file(name) or bool(_BESIDE_A_VOCABULARY.fullmatch(name))


def is_processor_file(name: str) -> bool:
    return bool(_PROCESSOR.fullmatch(name))


def is_licence_file(name: str) -> bool:
    return bool(_LICENCE.fullmatch(name))


def is_weight_file(name: str) -> bool:
    return "/" not in name and fnmatchcase(name, WEIGHTS)


def files_in(folder: Path) -> dict[str, Path]:
    """Return each file that may be part of the model, by its name in the folder."""
    paths = sorted([*folder.iterdir(), *folder.glob("additional_chat_templates/*")])
    return {path.relative_to(folder).as_posix(): path for path in paths if not path.is_dir()}


def holds_model(folder: Path) -> bool:
    return (folder / CONFIG).is_file() and any(folder.glob(WEIGHTS))


def weight_files(folder: Path) -> list[Path]:
    """Return the files that the folder's own index names, or with none, all that mlx-lm reads."""
    if (folder / INDEX).exists() and not holds_copied_index(folder):
        return list(indexed_files(folder / INDEX).values())
    return sorted(folder.glob(WEIGHTS))


def holds_copied_index(folder: Path) -> bool:
    """Return whether its index names none of its weight files, as one copied from a source does."""
    present, index = {path.name for path in folder.glob(WEIGHTS)}, folder / INDEX
    if not (present and index.exists()):
        return False
    named = {file_inside(folder, name, index) for name in set(read_index(index).values())}
    return not any(file.name in present or file.exists() for file in named)


def indexed_files(index: Path) -> dict[str, Path]:
    """Return the files that an index names, by those names. All of them must be there."""
    names = sorted(set(read_index(index).values()))
    files = {name: file_inside(index.parent, name, index) for name in names}
    if gone := [name for name, file in files.items() if not file.exists()]:
        raise MlxqError(f"{index} names files that are missing: {listed(gone)}. Download them.")
    return files


def read_index(index: Path) -> dict[str, str]:
    """The file name that an index gives for each tensor."""
    where = read_json_object(index).get("weight_map")
    if not (isinstance(where, dict) and where and all(type(f) is str for f in where.values())):
        raise MlxqError(f"{index} has no weight_map of tensor names and file names.")
    if len(where) > limits.TENSOR_COUNT:
        raise MlxqError(f"{index} is over the limit of {limits.TENSOR_COUNT:,} tensors.")
    return where


def file_inside(folder: Path, name: str, named_by: Path) -> Path:
    """The file that an index or manifest names, which must lie in its folder.

    The name is judged, not where it leads: the files of the Hub's cache are symbolic links.
    """
    parts = PurePosixPath(name).parts
    if not parts or name.startswith("/") or ".." in parts or "\\" in name or not name.isprintable():
        raise MlxqError(f"{named_by} names {name!r}, which is not a file inside its folder.")
    if len(name.encode()) > _LONGEST_NAME:
        raise MlxqError(f"{named_by} names {listed([name])}, which is too long for a file's name.")
    if any(folder.joinpath(*parts[:n]).is_symlink() for n in range(1, len(parts))):
        raise MlxqError(f"{named_by} names {name!r}, which lies behind a link to another folder.")
    return folder / name


def sampled_digest(files: Iterable[Path]) -> str:
    """Return a hash of files that may be too large to read: of all of one up to 1 MiB."""
    digest = hashlib.sha256()
    for path in files:
        digest.update(str(size := path.stat().st_size).encode())
        with path.open("rb") as file:
            for part in range(_SAMPLES):
                file.seek(size * part // _SAMPLES)
                digest.update(file.read(_SAMPLE_BYTES))
    return digest.hexdigest()
