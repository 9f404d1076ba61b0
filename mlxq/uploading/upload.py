"""Publishing a model folder on the Hub, in one commit that holds only what has changed."""

import json
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from huggingface_hub import CommitOperationAdd, CommitOperationDelete, HfApi, RepoCard

from mlxq.errors import MlxqError
from mlxq.files.mlx_folder import CARD, CONFIG, REPORT_FILE
from mlxq.files.textfiles import read_json_object, read_text
from mlxq.formatting.lists import listed
from mlxq.hub import card_stamp, client
from mlxq.hub.checksums import is_same_file
from mlxq.listener import Listener
from mlxq.quantize.formats import AFFINE
from mlxq.report.record import read_report
from mlxq.uploading.destination import Destination, check_repo_id, find_destination, look_up
from mlxq.uploading.payload import Payload, is_model_file, read_payload
from mlxq.version import __version__


@dataclass(frozen=True)
class Upload:
    """What an upload did, or with `dry_run` would do."""

    repo: str
    url: str
    private: bool
    dry_run: bool
    sent: Mapping[str, int]  # each file's size, by name
    unchanged: tuple[str, ...]
    removed: tuple[str, ...]


@dataclass(frozen=True)
class _Changes:
    send: dict[str, Path | bytes]
    unchanged: tuple[str, ...]
    remove: tuple[str, ...]


def check_destination(repo: str, private: bool, listener: Listener | None = None) -> None:
    """Refuse a repo that the upload would refuse. It is quick, and makes nothing."""
    check_repo_id(repo)
    with client.explained(partial(_advice, repo), listener or Listener()):
        find_destination(repo, private, listener or Listener())


def family_repos(repo: str, widths: Sequence[int]) -> list[str]:
    """Return the repo of each width; or for a lone model, which has none, `repo` itself."""
    if widths and card_stamp.WIDTH_ENDING.search(repo):
        stem = card_stamp.WIDTH_ENDING.sub("", repo)
        raise MlxqError(f"With several --bits, each repo's name gets its bits. Give {stem}.")
    return [f"{repo}-{bits}bit" for bits in widths] or [repo]


def upload_folder(
    folder: Path, repo: str, private: bool, dry_run: bool, listener: Listener, alone: bool = True
) -> Upload:
    """Make `repo` hold the model in `folder`. The folder is only read.

    If it goes `alone`, its card may link to siblings that are not there.
    """
    check_repo_id(repo)
    with client.explained(partial(_advice, repo), listener):
        model = read_payload(folder, listener)
        destination = _checked(model, folder, repo, private, dry_run, listener)
        if destination.commit:
            client.retrying(lambda: _warn_of_other_width(folder, destination, listener), listener)
        if alone and not dry_run:
            _warn_of_absent_siblings(model, destination, listener)
        if dry_run:
            changes = client.retrying(lambda: _changes(model, destination, listener), listener)
        else:
            destination, changes = _publish(model, destination, private, listener)
        return Upload(
            repo=destination.repo,
            url=f"{HfApi().endpoint}/{destination.repo}",
            private=destination.private,
            dry_run=dry_run,
            sent={name: _size(content) for name, content in sorted(changes.send.items())},
            unchanged=changes.unchanged,
            removed=changes.remove,
        )


def _checked(
    model: Payload, folder: Path, repo: str, private: bool, dry_run: bool, listener: Listener
) -> Destination:
    """The destination, once the Hub has accepted the token and the card."""
    unchecked = "So this dry run has checked the folder, but not the repo."
    if dry_run and client.saved_token() is None:
        listener.warn(f"You are not logged in to the Hub. {unchecked}")
        return Destination(repo, private, None)
    try:
        destination = find_destination(repo, private, listener)
    except Exception as error:
        if not (dry_run and client.is_unreachable(error)):
            raise
        listener.warn(f"{client.why(error)} {unchecked}")
        return Destination(repo, private, None)
    if destination.repo.lower() == (model.source_id or "").lower():
        raise MlxqError(
            f"{destination.repo} is this model's source, whose weights the upload would replace. "
            "Choose another name."
        )
    client.retrying(lambda: _validate_card(model.card, folder / CARD), listener)
    return destination


def _warn_of_other_width(folder: Path, destination: Destination, listener: Listener) -> None:
    held = client.files_in(destination.repo, destination.commit)
    fetched = [
        Path(HfApi().hf_hub_download(destination.repo, name, revision=destination.commit))
        for name in (CONFIG, REPORT_FILE)
        if name in held
    ]
    old, new = _width_of(fetched[0].parent) if fetched else None, _width_of(folder)
    if old and new and old != new:
        listener.warn(
            f"{destination.repo} holds a model of other bits ({old}), which this one ({new}) "
            "replaces. The old one stays in the repo's history."
        )


def _width_of(folder: Path) -> str | None:
    """Return a model's bits in words, from its report, or else from its config."""
    with suppress(MlxqError):
        if (report := read_report(folder)).bits:
            return report.width or f"{report.bits_per_weight:.1f} bits per weight"
    with suppress(MlxqError):
        stated = read_json_object(folder / CONFIG).get("quantization")
        if not isinstance(stated, dict):
            return "not quantized"
        mode = stated.get("mode", AFFINE)
        return f"{stated.get('bits')!s:.8}-bit" if mode == AFFINE else f"{mode!s:.20}"
    return None


def _warn_of_absent_siblings(model: Payload, destination: Destination, listener: Listener) -> None:
    repos = card_stamp.sibling_repos(model.card, destination.repo).values()
    found = (client.retrying(partial(look_up, repo, False), listener) for repo in repos)
    if absent := [sibling.repo for sibling in found if sibling.commit is None]:
        listener.warn(f"The card links to {listed(absent)}, which you have yet to upload.")


def _validate_card(card: str, path: Path) -> None:
    """Have the Hub check the card now. The client would ask only once the repo exists."""
    try:
        RepoCard(card).validate()
    except ValueError as error:
        try:
            said = "; ".join(fault["message"] for fault in json.loads(str(error))["errors"])
        except (ValueError, LookupError, TypeError):
            said = str(error)
        raise MlxqError(
            f"The Hub refuses the front matter of {path}: {client.shortened(said)}. "
            "Correct it, and upload again."
        ) from None


def _publish(
    model: Payload, destination: Destination, private: bool, listener: Listener
) -> tuple[Destination, _Changes]:
    api, repo = HfApi(), destination.repo
    if destination.commit is None:
        repo = client.retrying(
            lambda: api.create_repo(repo, private=private or None, exist_ok=True), listener
        ).repo_id
    attempts: list[_Changes] = []

    def attempt() -> Destination:
        # Looked up afresh: a commit may have gone through although its answer was lost.
        now = look_up(repo, private)
        attempts.append(_changes(model, now, listener))
        _commit(attempts[-1], now)
        return now

    destination = client.retrying(attempt, listener)
    changes = attempts[0]
    held = client.retrying(lambda: client.files_in(repo, None), listener)
    sizes = {name: file.size for name, file in held.items()}
    if lost := [
        name for name, content in changes.send.items() if sizes.get(name) != _size(content)
    ]:
        raise MlxqError(f"{repo} did not take {listed(lost)}. Does its .gitignore name them?")
    return destination, changes


def _changes(model: Payload, destination: Destination, listener: Listener) -> _Changes:
    held = client.files_in(destination.repo, destination.commit) if destination.commit else {}
    files = model.files | {CARD: card_stamp.for_repo(model.card, destination.repo).encode()}
    same = {name for name in files if name in held and is_same_file(files[name], held[name])}
    replaces_card = CARD in held and CARD not in same
    if replaces_card and card_stamp.is_as_written(model.card) and _has_edited_card(destination):
        listener.warn(
            f"The card of {destination.repo} was edited, so it is kept, with its old figures. "
            f"To replace it, edit the folder's {CARD} or delete the repo's."
        )
        same.add(CARD)
    return _Changes(
        send={name: content for name, content in files.items() if name not in same},
        unchanged=tuple(sorted(same)),
        remove=tuple(sorted(name for name in held if is_model_file(name) and name not in files)),
    )


def _has_edited_card(destination: Destination) -> bool:
    path = HfApi().hf_hub_download(destination.repo, CARD, revision=destination.commit)
    try:
        card = read_text(Path(path))
    except MlxqError:  # not text, so not a card of ours
        return False
    return card_stamp.has_stamp(card) and not card_stamp.is_as_written(card)


def _commit(changes: _Changes, destination: Destination) -> None:
    removals = [CommitOperationDelete(name) for name in changes.remove]
    additions = [CommitOperationAdd(name, content) for name, content in changes.send.items()]
    if removals or additions:
        HfApi().create_commit(
            destination.repo,
            [*removals, *additions],
            commit_message=f"Upload with mlxq {__version__}",
            parent_commit=destination.commit,
        )


def _size(content: Path | bytes) -> int:
    return len(content) if isinstance(content, bytes) else content.stat().st_size


def _advice(repo: str, error: Exception) -> str:
    again = "Try again: only what is missing will be sent." if client.is_passing(error) else ""
    remedy = {
        401: f"Your token is wrong or has expired. {client.LOG_IN}",
        403: f"Your token needs write access to {repo}, and its owner enough storage.",
    }.get(client.status_of(error) or 0, again)
    return f"Cannot upload to {repo}. {client.why(error)} {remedy}".rstrip()
