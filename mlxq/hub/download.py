"""Finding a model: a local path as it is, or the needed files of a Hub repo."""

import re
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from mlxq.errors import MlxqError
from mlxq.files.paths import user_path
from mlxq.listener import Listener

_HUB_ID = re.compile(r"(\w[\w.-]*/)?\w[\w.-]*", re.ASCII)
_HUB_URL = re.compile(r"(?:https?://)?(?:www\.)?(?:huggingface|hf)\.co/([\w.-]+/[\w.-]+)")
_FILE_SUFFIXES = (".safetensors", ".pth", ".pt", ".ckpt", ".bin", ".json", ".model", ".gguf")


@dataclass(frozen=True)
class Located:
    path: Path  # the file or folder itself, or the repo's snapshot in the Hub cache
    hub_id: str | None = None
    revision: str | None = None  # the commit that was downloaded


def locate(
    name: str, revision: str | None, listener: Listener, choose: Callable[[list[str]], list[str]]
) -> Located:
    """`name` on this machine. For a Hub id, `choose` picks the files to fetch from the repo's."""
    if path := _existing(name):
        if revision is not None:
            raise MlxqError(f"--revision is for a Hub id, and {name} is on this machine.")
        return Located(path)
    if url := _HUB_URL.match(name):
        raise MlxqError(f"{name} is a web address. Give the model's id: {url[1]}")
    if not _HUB_ID.fullmatch(name) or name.lower().endswith(_FILE_SUFFIXES):
        raise MlxqError(f"{name} does not exist.")
    from mlxq.hub.snapshot import fetch_snapshot  # a local model need not wait for the client

    hub_id, folder = fetch_snapshot(name, revision, listener, choose)
    return Located(folder, hub_id, folder.name)


def _existing(name: str) -> Path | None:
    if not name:
        raise MlxqError("The model's name is empty. Give a folder, a file or a Hub id.")
    try:
        path = Path(name) if Path(name).exists() else user_path(name)
        if path.is_symlink() and not path.exists():
            raise MlxqError(f"{name} is a link to {path.readlink()}, which does not exist.")
        return path if path.exists() else None
    except OSError as error:
        raise MlxqError(f"{name} cannot be read: {error.strerror}.") from error
