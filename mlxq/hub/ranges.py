"""Fills an outline from one commit of a Hub repo: small files whole, and weights by byte ranges."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from huggingface_hub import RepoFile, constants, hf_hub_download, hf_hub_url, try_to_load_from_cache
from huggingface_hub.file_download import repo_folder_name
from huggingface_hub.utils._headers import build_hf_headers
from huggingface_hub.utils._http import hf_raise_for_status, http_stream_backoff

from mlxq import limits
from mlxq.errors import MlxqError
from mlxq.formatting.lists import listed
from mlxq.formatting.sizes import format_size
from mlxq.hub import client
from mlxq.hub.outline import NoHeaders, Outline

Advice = Callable[[Exception], str]

_SAFETENSORS, _GGUF = ".safetensors", ".gguf"
_BLOCK = 2**14  # small tensors lie side by side, and so share a request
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
            f"{repo} keeps its weights in {listed(opaque, 2)}, a format with no header to plan "
            f"from. Converting it would download {format_size(outline.download_bytes)}. Once it "
            f"is downloaded, by that or by `hf download {repo}`, it can be described."
        )
    remote = [_RemoteFile(repo, commit, files[name], outline, advice) for name in large]

    def download(name: str) -> None:
        hf_hub_download(repo, name, revision=commit, local_dir=folder)

    with client.progress_bars(False), ThreadPoolExecutor(_AT_ONCE) as pool:
        list(pool.map(download, small))
        list(pool.map(_RemoteFile.fetch_header, remote))
    for name, file in zip(large, remote, strict=True):
        with (folder / name).open("wb") as stand_in:
            stand_in.truncate(files[name].size)
        outline.stand_ins[folder / name] = file.read
    return folder


def _cached(repo: str, commit: str, file: RepoFile) -> Path | None:
    """Return the file in the Hub's cache, where it may also be as part of another commit."""
    blobs = Path(constants.HF_HUB_CACHE, repo_folder_name(repo_id=repo, repo_type="model"), "blobs")
    found = try_to_load_from_cache(repo, file.path, revision=commit)
    blob = blobs / Path(file.lfs.sha256 if file.lfs else file.blob_id).name
    path = Path(found) if isinstance(found, str) else blob
    return path.absolute() if path.is_file() and path.stat().st_size == file.size else None


class _RemoteFile:
    """Each block of it is fetched at most once."""

    def __init__(
        self, repo: str, commit: str, file: RepoFile, outline: Outline, advice: Advice
    ) -> None:
        self._url, self._repo, self._file = hf_hub_url(repo, file.path, revision=commit), repo, file
        self._listener, self._advice = outline.listener, advice
        self._blocks: dict[int, bytes] = {}

    def fetch_header(self) -> None:
        """Fetch it ahead of its reader, which would wait for hundreds of shards one by one."""
        length = int.from_bytes(self._bytes(0, 8), "little")
        if self._file.path.lower().endswith(_SAFETENSORS) and length <= limits.HEADER_BYTES:
            self._bytes(8, length)

    def read(self, offset: int, count: int) -> bytes:
        with client.explained(self._advice, self._listener):
            return client.retrying(lambda: self._bytes(offset, count), self._listener)

    def _bytes(self, offset: int, count: int) -> bytes:
        end = min(offset + count, self._file.size)
        blocks = range(offset // _BLOCK, -(-end // _BLOCK))
        if lacking := [block for block in blocks if block not in self._blocks]:
            start, stop = lacking[0] * _BLOCK, min((lacking[-1] + 1) * _BLOCK, self._file.size)
            data = self._fetch(start, stop)
            for at in range(0, len(data), _BLOCK):
                self._blocks[(start + at) // _BLOCK] = data[at : at + _BLOCK]
        skipped = offset % _BLOCK
        return b"".join(self._blocks[block] for block in blocks)[skipped : skipped + count]

    def _fetch(self, start: int, stop: int) -> bytes:
        wanted = {"Range": f"bytes={start}-{stop - 1}", "Accept-Encoding": "identity"}
        headers, timeout = build_hf_headers() | wanted, constants.HF_HUB_DOWNLOAD_TIMEOUT
        with http_stream_backoff("GET", self._url, headers=headers, timeout=timeout) as response:
            hf_raise_for_status(response)
            if response.status_code != 206 and stop - start < self._file.size:
                raise NoHeaders(
                    f"{constants.ENDPOINT} does not send parts of files, so {self._repo} cannot be "
                    f"described until it is downloaded, as by `hf download {self._repo}`."
                )
            data = bytearray()
            for piece in response.iter_bytes():
                data += piece
                if len(data) > stop - start:
                    break
        if len(data) != stop - start:
            raise ConnectionError
        return bytes(data)
