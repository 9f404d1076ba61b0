"""Finding a model: a local path as it is, or the needed files of a Hub repo."""

import glob
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from mlxq.errors import MlxqError
from mlxq.listener import Listener


@dataclass(frozen=True)
class Located:
    path: Path  # the file or folder itself, or the repo's snapshot in the Hub cache
    hub_id: str | None = None
    revision: str | None = None  # the commit that was downloaded


def locate(
    name: str, revision: str | None, listener: Listener, choose: Callable[[list[str]], list[str]]
) -> Located:
    """`name` on this machine. For a Hub id, `choose` picks the files to fetch from the repo's."""
    path = Path(name).expanduser()
    if path.exists():
        return Located(path)
    from huggingface_hub import HfApi, snapshot_download

    try:
        info = HfApi().model_info(name, revision=revision)
        wanted = choose([file.rfilename for file in info.siblings or []])
        patterns = [glob.escape(file) for file in wanted]
        folder = Path(snapshot_download(name, revision=revision, allow_patterns=patterns))
    except (OSError, ValueError) as error:
        raise MlxqError(f"{name} is not a file, a folder or a model on the Hub.") from error
    return Located(folder, name, folder.name)
