"""Text and JSON as people save them: UTF-8, with or without a BOM and CRLF."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from mlxq import limits
from mlxq.errors import MlxqError
from mlxq.formatting.sizes import format_size


def read_bytes(path: Path) -> bytes:
    """A whole small file."""
    try:
        with path.open("rb") as file:
            data = file.read(limits.TEXT_FILE_BYTES + 1)
    except OSError as error:
        if isinstance(error, FileNotFoundError) and path.is_symlink():
            raise MlxqError(f"{path} is a link to a missing file. Copy it with cp -L.") from error
        raise MlxqError(f"{path} cannot be read: {error.strerror}.") from error
    if len(data) > limits.TEXT_FILE_BYTES:
        raise MlxqError(f"{path} is over the limit of {format_size(limits.TEXT_FILE_BYTES)}.")
    return data


def write_files(folder: Path, files: Mapping[str, bytes]) -> None:
    for name, data in files.items():
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_bytes(data)


def decode_text(data: bytes, name: Path | str, encoding: str = "utf-8-sig") -> str:
    """Return `data` as text with plain newlines. `name` is for the message."""
    try:
        text = data.decode(encoding)
    except UnicodeDecodeError as error:
        raise MlxqError(
            f"{name} is not UTF-8 text (byte {error.start}). Save it as UTF-8."
        ) from error
    return text.replace("\r\n", "\n").replace("\r", "\n")


def plain_utf8(data: bytes, path: Path) -> bytes:
    """Return a file as it is, or as UTF-8 with no BOM if it is text that loaders could not read."""
    if path.suffix not in (".json", ".txt", ".jinja"):
        return data
    text = decode_text(data, path, json.detect_encoding(data))
    if path.suffix == ".json" and not isinstance(parse_json(text, path), dict):
        raise MlxqError(f"{path} must hold a JSON object.")
    clean = text.encode(errors="replace")
    return data if data.replace(b"\r\n", b"\n").replace(b"\r", b"\n") == clean else clean


def read_text(path: Path) -> str:
    return decode_text(read_bytes(path), path)


def parse_json(text: str, name: Path | str) -> Any:
    """The value in `text`. `name` is for the message."""
    too_deep = MlxqError(f"{name} is nested deeper than the limit of {limits.JSON_DEPTH} levels.")
    try:
        value = json.loads(text)
    except RecursionError:
        raise too_deep from None
    except ValueError as error:
        refuse_failed_download(text.lstrip(), name)
        raise MlxqError(f"{name} is not valid JSON: {error}.") from error
    level = [value]
    for _ in range(limits.JSON_DEPTH):
        level = [
            child
            for parent in level
            if isinstance(parent, dict | list)
            for child in (parent.values() if isinstance(parent, dict) else parent)
            if isinstance(child, dict | list)
        ]
    if level:
        raise too_deep
    return value


def read_json(path: Path) -> Any:
    return parse_json(read_text(path), path)


def read_json_object(path: Path) -> dict[str, Any]:
    value = read_json(path)
    if not isinstance(value, dict):
        raise MlxqError(f"{path} must hold a JSON object, not {type(value).__name__}.")
    return value


def refuse_failed_download(start: str, name: Path | str) -> None:
    """Refuse what a failed download or clone leaves in a file's place, known by its `start`."""
    if not start:
        raise MlxqError(f"{name} is empty. Download it again.")
    refuse_lfs_pointer(start, name)
    if start.lstrip().lower().startswith(("<!doctype", "<html", "<?xml")):
        raise MlxqError(f"{name} is a web page: its download failed. Download it again.")


def refuse_lfs_pointer(start: str, name: Path | str) -> None:
    if start.startswith("version https://git-lfs"):
        raise MlxqError(f"{name} is a Git LFS pointer, not the file itself. Run `git lfs pull`.")
