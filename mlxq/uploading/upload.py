"""Publishing a model folder on the Hub, in one commit that holds only what has changed."""

import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from huggingface_hub import CommitOperationAdd, CommitOperationDelete, HfApi, RepoCard
from huggingface_hub.errors import HFValidationError, RepositoryNotFoundError

from mlxq.errors import MlxqError
from mlxq.files.mlx_folder import CARD
from mlxq.files.paths import user_path
from mlxq.formatting.lists import listed
from mlxq.hub import card_stamp, client
from mlxq.hub.checksums import is_same_file
from mlxq.listener import Listener
from mlxq.report.command import Command
from mlxq.uploading.destination import (
    Destination,
    UploadOptions,
    check_repo_id,
    find_destination,
    look_up,
    new_repo,
)
from mlxq.uploading.payload import Payload, is_model_file, read_payload
from mlxq.uploading.redaction import redacted_card
from mlxq.uploading.replacing import card_for, refuse_other_command, refuse_other_model
from mlxq.uploading.visibility import Ingredients, ingredients_of, why_private
from mlxq.version import __version__

_REPO = re.compile(r"(\w[\w.-]*/)?\w[\w.-]*", re.ASCII)  # a GGUF file's name or type may follow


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


def check_destination(
    repo: str, options: UploadOptions, command: Command, listener: Listener
) -> None:
    """Refuse a repo that could not take what `command` will write. It makes nothing."""
    check_repo_id(repo)
    named = None if user_path(command.source).exists() else _REPO.match(command.source)
    hub_id = named[0] if named else None
    with client.explained(partial(_advice, repo), listener):
        found = find_destination(repo, options, ingredients_of(command, hub_id).own, listener)
        if found.commit is not None:
            client.retrying(lambda: _check_existing(found, options, command, hub_id), listener)


def _check_existing(
    destination: Destination, options: UploadOptions, command: Command, hub_id: str | None
) -> None:
    """Refuse what shows without the weights. The upload checks again, by the weights themselves."""
    if hub_id is not None:
        try:
            hub_id = HfApi().model_info(hub_id, timeout=client.TIMEOUT).id  # it may have moved
        except (RepositoryNotFoundError, HFValidationError):
            return  # the conversion says what is wrong with its source
        _refuse_own_source(destination, hub_id)
        look_up(destination.repo, options, why_private(Ingredients(None, (hub_id,))))
    if not options.replace:
        held = client.files_in(destination.repo, destination.commit)
        refuse_other_command(command, hub_id, destination, held)


def _refuse_own_source(destination: Destination, source_id: str | None) -> None:
    if destination.repo.lower() == (source_id or "").lower():
        raise MlxqError(
            f"{destination.repo} is this model's source, whose weights the upload would replace. "
            "Choose another name."
        )


def family_repos(repo: str, widths: Sequence[int]) -> list[str]:
    """Return the repo of each width; or for a lone model, which has none, `repo` itself."""
    if widths and card_stamp.WIDTH_ENDING.search(repo):
        stem = card_stamp.WIDTH_ENDING.sub("", repo)
        raise MlxqError(f"With several --bits, each repo's name gets its bits. Give {stem}.")
    return [f"{repo}-{bits}bit" for bits in widths] or [repo]


def upload_folder(
    folder: Path,
    repo: str,
    options: UploadOptions,
    dry_run: bool,
    listener: Listener,
    alone: bool = True,
) -> Upload:
    """Make `repo` hold the model in `folder`. The folder is only read.

    If it goes `alone`, its card may link to siblings that are not there.
    """
    check_repo_id(repo)
    with client.explained(partial(_advice, repo), listener):
        model = read_payload(folder, listener)
        destination, reason = _checked(model, folder, repo, options, dry_run, listener)
        if reason and destination.commit is None and not (options.public or options.private):
            listener.note(f"The new repo is private, as {reason}. --public would publish it.")
        if alone and not dry_run:
            _warn_of_absent_siblings(model, destination, listener)
        if dry_run:
            changes = client.retrying(lambda: _changes(model, destination, options), listener)
        else:
            destination, changes = _publish(model, destination, options, reason, listener)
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
    model: Payload,
    folder: Path,
    repo: str,
    options: UploadOptions,
    dry_run: bool,
    listener: Listener,
) -> tuple[Destination, str | None]:
    """Return the destination, once the Hub takes the token and the card, and why it is private."""
    ingredients = ingredients_of(
        Command.parse(model.report.command) if model.report else None, model.source_id
    )
    unchecked = "So this dry run has checked the folder, but not the repo or the source's."
    if dry_run and client.saved_token() is None:
        listener.warn(f"You are not logged in to the Hub. {unchecked}")
        return new_repo(repo, options, ingredients.own), ingredients.own
    try:
        reason = client.retrying(partial(why_private, ingredients), listener, first_contact=True)
        destination = find_destination(repo, options, reason, listener)
    except Exception as error:
        if not (dry_run and client.is_unreachable(error)):
            raise
        listener.warn(f"{client.why(error)} {unchecked}")
        return new_repo(repo, options, ingredients.own), ingredients.own
    _refuse_own_source(destination, model.source_id)
    card = redacted_card(model.card, destination.repo)
    client.retrying(lambda: _validate_card(card, folder / CARD), listener)
    return destination, reason


def _warn_of_absent_siblings(model: Payload, destination: Destination, listener: Listener) -> None:
    repos = card_stamp.sibling_repos(model.card, destination.repo).values()
    found = (
        client.retrying(partial(look_up, repo, UploadOptions(), None), listener) for repo in repos
    )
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
    model: Payload,
    destination: Destination,
    options: UploadOptions,
    why_private: str | None,
    listener: Listener,
) -> tuple[Destination, _Changes]:
    api, repo, private = HfApi(), destination.repo, destination.private
    if destination.commit is None:
        repo = client.retrying(
            lambda: api.create_repo(repo, private=private, exist_ok=True), listener
        ).repo_id
    attempts: list[_Changes] = []

    def attempt() -> Destination:
        # Looked up afresh: a commit may have gone through although its answer was lost.
        now = look_up(repo, options, why_private)
        attempts.append(_changes(model, now, options))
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


def _changes(model: Payload, destination: Destination, options: UploadOptions) -> _Changes:
    held = client.files_in(destination.repo, destination.commit) if destination.commit else {}
    if not options.replace:
        refuse_other_model(model, destination, held)
    files = model.files | {CARD: card_for(model.card, destination, held, options.replace).encode()}
    same = {name for name in files if name in held and is_same_file(files[name], held[name])}
    return _Changes(
        send={name: content for name, content in files.items() if name not in same},
        unchanged=tuple(sorted(same)),
        remove=tuple(sorted(name for name in held if is_model_file(name) and name not in files)),
    )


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
