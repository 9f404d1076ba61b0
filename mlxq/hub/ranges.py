"""Fills an outline from one commit of a Hub repo: small files whole, and weights by byte ranges."""

import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from huggingface_hub import RepoFile, constants, hf_hub_download, try_to_load_from_cache
from huggingface_hub.file_download import repo_folder_name

from mlxq.errors import MlxqError, NoHeaders
from mlxq.formatting.lists import listed
from mlxq.formatting.sizes import format_size
from mlxq.hub import client
from mlxq.hub.checksums import checksum_of, damaged_twice, is_same_file
from mlxq.hub.outline import Outline, StandIn
from mlxq.hub.remote_file import Advice, RemoteFile

_SAFETENSORS, _GGUF = ".safetensors", ".gguf"
_AT_ONCE = 8  # requests, as the client's own downloads make


def outline_repo(
    outline: Outline, repo: str, commit: str, names: list[str], advice: Advice
) -> Path:
    """Return a folder that stands for these files of the repo, and is named for its commit."""
    folder, files = outline.root / repo / commit, client.files_in(repo, commit)
    outline.cache, missing = Path(constants.HF_HUB_CACHE), []
    for name in names:
        if not (path := folder / name).parent.resolve().is_relative_to(outline.root):
            raise MlxqError(f"{repo} lists {listed([name])}, which lies outside it.")
        path.parent.mkdir(parents=True, exist_ok=True)
        outline.checksums[path] = checksum_of(files[name])[1]
        if path.exists():
            continue
        if cached := _cached(repo, commit, files[name]):
            path.symlink_to(cached)
        else:
            outline.missing[path] = files[name].size
            missing.append(name)
    large = [name for name in missing if name.lower().endswith((_SAFETENSORS, _GGUF))]
    small = [name for name in missing if name not in large]
    if opaque := [*filter(outline.is_weights, small)]:
        raise NoHeaders(
            f"{repo} keeps its weights in {listed(opaque, 2)}, a format that cannot be read in "
            f"parts, for a plan or for --stream. Converting it would download "
            f"{format_size(outline.download_bytes)}, as does `hf download {repo}`."
        )
    held = Path(tempfile.mkdtemp(dir=outline.root))
    remote = [
        RemoteFile(repo, commit, files[name], held / str(place), advice, outline.listener)
        for place, name in enumerate(large)
    ]

    def download(name: str) -> None:
        for again in (False, True):
            hf_hub_download(repo, name, revision=commit, local_dir=folder, force_download=again)
            if is_same_file(folder / name, files[name]):
                return
        raise damaged_twice(f"{name} of {repo}")

    with client.progress_bars(False), ThreadPoolExecutor(_AT_ONCE) as pool:
        list(pool.map(download, small))
        list(pool.map(RemoteFile.fetch_header, remote))
    for name, file in zip(large, remote, strict=True):
        with (folder / name).open("wb") as stand_in:
            stand_in.truncate(files[name].size)
        outline.stand_ins[folder / name] = StandIn(file, file.read, outline.has_values)
    return folder


def _cached(repo: str, commit: str, file: RepoFile) -> Path | None:
    """Return the file in the Hub's cache, where it may also be as part of another commit."""
    blobs = Path(constants.HF_HUB_CACHE, repo_folder_name(repo_id=repo, repo_type="model"), "blobs")
    found = try_to_load_from_cache(repo, file.path, revision=commit)
    blob = blobs / Path(file.lfs.sha256 if file.lfs else file.blob_id).name
    path = Path(found) if isinstance(found, str) else blob
    return path.absolute() if path.is_file() and path.stat().st_size == file.size else None
