"""Finds the tokenizer of a format that does not say which file it is, and checks that it fits."""

import json
import re
from pathlib import Path

from mlxq.converters.containers import side_files
from mlxq.converters.source_files import Source
from mlxq.converters.tokenizers import tekken
from mlxq.converters.tokenizers.conversion import convert_tokenizer, load_tokenizer_json
from mlxq.errors import MlxqError
from mlxq.formatting.lists import listed

_USUAL = ("tokenizer.json", "tokenizer.model", "tokenizer.bin")
_SUFFIX = re.compile(r"\.(model(\.v\d+\w*)?|tiktoken|bin)$", re.IGNORECASE)
_CONFIG = "tokenizer_config.json"
_PADDING = 256  # rows that an embedding may have beyond its tokenizer


def find_tokenizer(source: Source, vocabulary: int) -> dict[str, bytes]:
    """The tokenizer's files for a model whose embedding has `vocabulary` rows."""
    given = source.tokenizer
    if given and not given.is_dir():
        found = {given: _read(given)}
    else:
        folder = given or source.folder
        # Meta's download and llama2.c's repository keep it above the model's folder.
        above = [] if given else [folder.absolute().parent / name for name in _USUAL[1:]]
        paths = _candidates(folder) or [path for path in above if path.is_file()]
        if not paths and (folder / "vocab.json").exists():
            return side_files.tokenizer_files(folder)
        if not paths:
            raise MlxqError(f"{folder} has no tokenizer. Name one with --tokenizer PATH.")
        found = _read_all(paths)
    tokens = {path: load_tokenizer_json(files).get_vocab() for path, files in found.items()}
    sizes = {path: 1 + max(ids.values(), default=0) for path, ids in tokens.items()}
    path = min(found, key=lambda path: (sizes[path] > vocabulary, abs(vocabulary - sizes[path])))
    rivals = [other for other in found if sizes[other] == sizes[path]]
    if any(tokens[other] != tokens[path] for other in rivals) and path.name not in _USUAL:
        names = listed(other.name for other in rivals)
        raise MlxqError(f"{names} all fit the model. Choose one with --tokenizer PATH.")
    _check_fit(source, path, sizes[path], vocabulary)
    if not given and (path.name not in (*_USUAL, tekken.FILE) or path.parent != source.folder):
        source.listener.note(f"Tokenizer: {path}")
    return found[path]


def _candidates(folder: Path) -> list[Path]:
    for name in (_USUAL[0], tekken.FILE):
        if (folder / name).exists():
            return [folder / name]
    paths = [
        path
        for path in folder.iterdir()
        if _SUFFIX.search(path.name)
        and (path.suffix.lower() != ".bin" or path.name.lower().startswith("tok"))
        and not path.name.startswith(".")
    ]
    return sorted(paths, key=lambda path: (path.name not in _USUAL, path.suffix != ".model", path))


def _read_all(paths: list[Path]) -> dict[Path, dict[str, bytes]]:
    """Return the tokenizers that can be read. Raise an error only if none can."""
    found, errors = {}, []
    for path in paths:
        try:
            found[path] = _read(path)
        except MlxqError as error:
            errors.append(error)
    if not found:
        raise errors[0]
    return found


def _read(path: Path) -> dict[str, bytes]:
    if path.name != _USUAL[0]:
        return convert_tokenizer(path)
    converted = convert_tokenizer(path)
    files = converted | side_files.tokenizer_files(path.parent)
    stated = json.loads(files[_CONFIG])
    # Without a class that it knows, transformers would go by the model's type, which is new to it.
    if "auto_map" in stated or stated.get("tokenizer_class") in (None, "OLMoTokenizer"):
        kept = {k: v for k, v in stated.items() if k not in ("auto_map", "tokenizer_class")}
        files[_CONFIG] = json.dumps(json.loads(converted[_CONFIG]) | kept, indent=2).encode()
    return files


def _check_fit(source: Source, path: Path, size: int, vocabulary: int) -> None:
    mismatch = f"{path} has {size:,} tokens and the model has {vocabulary:,}"
    far_short = size < vocabulary - _PADDING
    cut_short = size < vocabulary and path.suffix != ".json"  # these have no end mark
    if size > vocabulary or ((far_short or cut_short) and not source.tokenizer):
        raise MlxqError(f"{mismatch}. Name the model's own tokenizer with --tokenizer PATH.")
    if far_short or cut_short:
        source.listener.warn(f"{mismatch}, so the model's last tokens have no text.")
