"""The chosen files of a Hub repo, whole, in the Hub's cache; or from the cache alone, offline."""

import glob
import re
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path

from huggingface_hub import (
    HfApi,
    constants,
    errors,
    get_cached_repo_tree,
    hf_hub_download,
    snapshot_download,
    try_to_load_from_cache,
)

from mlxq.errors import MlxqError
from mlxq.hub import client
from mlxq.hub.checksums import damaged_twice, is_same_file
from mlxq.hub.outline import current_outline
from mlxq.hub.ranges import outline_repo
from mlxq.listener import Listener

Choose = Callable[[list[str]], list[str]]

_BAD_TOKEN = "Your token is wrong or has expired."
_DOCUMENT = re.compile(r"README|LICEN[CS]E|NOTICE|COPYING|POLICY", re.IGNORECASE)


def fetch_snapshot(
    repo: str, revision: str | None, listener: Listener, choose: Choose
) -> tuple[str, Path]:
    """The repo's id as the Hub spells it, and its snapshot, which is named for its commit."""
    advice = partial(_advice, repo, revision)
    with client.explained(advice, listener):
        client.saved_token()
        try:
            info = client.retrying(
                lambda: HfApi().model_info(repo, revision=revision, timeout=client.TIMEOUT),
                listener,
                first_contact=True,
            )
        except Exception as error:
            if client.status_of(error) == 401 and client.saved_token():
                with suppress(MlxqError):  # then the token is the fault to report
                    return repo, _cached(repo, revision, listener, choose, _BAD_TOKEN)
            if not (client.is_unreachable(error) or client.is_passing(error)):
                raise
            return repo, _cached(repo, revision, listener, choose, client.why(error))
        wanted = choose([file.rfilename for file in info.siblings or []])
        if not wanted:
            raise MlxqError(f"{repo} on the Hub holds none of the files of a model.")
        cached = {name: try_to_load_from_cache(repo, name, revision=info.sha) for name in wanted}
        fresh = {name for name, path in cached.items() if not isinstance(path, str)}
        if fresh and (outline := current_outline()):
            fill = partial(outline_repo, outline, repo, str(info.sha), wanted, advice)
            return info.id, client.retrying(fill, outline.listener)
        with client.progress_bars(bool(fresh)):
            folder = client.retrying(
                lambda: _download(repo, revision, wanted, fresh, listener), listener
            )
        return info.id, folder


def _download(
    repo: str, revision: str | None, wanted: list[str], fresh: set[str], listener: Listener
) -> Path:
    folder = _snapshot(repo, revision, wanted)
    sizes = _listed_sizes(repo, folder)
    if suspects := fresh | {name for name in wanted if _has_wrong_size(folder, name, sizes)}:
        _verify(repo, folder, suspects, listener)
    return folder


def _snapshot(repo: str, revision: str | None, names: list[str], offline: bool = False) -> Path:
    patterns = [glob.escape(name) for name in names]
    return Path(
        snapshot_download(
            repo, revision=revision, allow_patterns=patterns, local_files_only=offline
        )
    )


def _verify(repo: str, folder: Path, names: set[str], listener: Listener) -> None:
    """The client checks only a new file's size, and a changed byte would make a wrong model."""
    for name, listed in client.files_in(repo, folder.name).items():
        path = folder / name
        if name not in names or is_same_file(path, listed):
            continue
        listener.note(f"{name} of {repo} is damaged. Downloading it again.")
        _discard(path)
        hf_hub_download(repo, name, revision=folder.name, force_download=True)
        if not is_same_file(path, listed):
            _discard(path)
            raise damaged_twice(f"{name} of {repo}")


def _discard(path: Path) -> None:
    path.resolve().unlink()  # the blob that it links to
    path.unlink(missing_ok=True)


def _cached(repo: str, revision: str | None, listener: Listener, choose: Choose, why: str) -> Path:
    remedy = "Unset it" if constants.is_offline_mode() else "Try again when it can be reached"
    try:
        folder = _snapshot(repo, revision, [], offline=True)
    except errors.LocalEntryNotFoundError:
        raise MlxqError(
            f"{_at(repo, revision)} is not a file or folder here, and was never downloaded. "
            f"{why} {remedy}, or give the path of a local copy."
        ) from None
    sizes = _listed_sizes(repo, folder)
    held = [path.relative_to(folder).as_posix() for path in folder.rglob("*") if path.is_file()]
    wanted = choose(sorted(sizes or held))
    lacking = [name for name in wanted if _has_wrong_size(folder, name, sizes)]
    if needed := [name for name in lacking if not _DOCUMENT.search(name)]:
        raise MlxqError(
            f"The download of {repo} is not complete: {needed[0]} is missing or cut short. "
            f"{why} {remedy}, and the rest will be fetched."
        )
    if lacking:
        listener.warn(f"The downloaded copy of {repo} lacks {', '.join(lacking)}. {why}")
    elif not constants.is_offline_mode():
        listener.note(f"{why} Using the downloaded copy of {repo}.")
    return folder


def _listed_sizes(repo: str, folder: Path) -> dict[str, int]:
    """Return the files' sizes from the cached listing, which transformers' downloads lack."""
    try:
        return {file.path: file.size for file in get_cached_repo_tree(repo, revision=folder.name)}
    except errors.CachedRepoTreeNotFoundError:
        return {}


def _has_wrong_size(folder: Path, name: str, sizes: dict[str, int]) -> bool:
    path = folder / name
    return name in sizes and (not path.is_file() or path.stat().st_size != sizes[name])


def _at(repo: str, revision: str | None) -> str:
    return f"{repo} at revision {revision}" if revision else repo


def _advice(repo: str, revision: str | None, error: Exception) -> str:
    if isinstance(error, errors.GatedRepoError):
        return (
            f"{repo} is gated. Accept its terms at {constants.ENDPOINT}/{repo}, and log in with "
            f"that account. {client.LOG_IN}"
        )
    if isinstance(error, errors.RevisionNotFoundError):
        return f"{repo} has no branch, tag or commit named {revision}. Check --revision."
    if isinstance(error, errors.RepositoryNotFoundError | errors.HFValidationError):
        return (
            f"{repo} is not a file, a folder or a model on the Hub. Check its spelling. "
            f"If it is private, log in. {client.LOG_IN}"
        )
    remedy = {
        401: f"{_BAD_TOKEN} {client.LOG_IN}",
        403: "Your token may not read it: see its settings on the Hub.",
    }.get(client.status_of(error) or 0, "Run this again: the files that arrived whole are kept.")
    return f"Cannot download {_at(repo, revision)}. {client.why(error)} {remedy}"
