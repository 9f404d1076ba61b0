"""The repo that an upload goes to: whether it may be written, checked before it is made."""

from dataclasses import dataclass

from huggingface_hub import HfApi
from huggingface_hub.errors import HfHubHTTPError, HFValidationError
from huggingface_hub.utils import validate_repo_id  # type: ignore[attr-defined]

from mlxq.errors import MlxqError
from mlxq.hub import client
from mlxq.listener import Listener


@dataclass(frozen=True)
class Destination:
    repo: str  # with its owner, as the Hub spells it
    private: bool
    commit: str | None  # its newest, or None if there is no such repo yet


def check_repo_id(repo: str) -> None:
    try:
        validate_repo_id(repo)
    except HFValidationError:
        raise MlxqError(
            f"{repo!r} is not a Hub id. Write it like your-name/model-4bit, "
            "with letters, digits, '-', '_' and '.'."
        ) from None


def find_destination(repo: str, private: bool, listener: Listener) -> Destination:
    """The repo as it is now, if the user's token may write to it."""
    if client.saved_token() is None:
        raise MlxqError(f"Uploading needs a Hub token with write access. {client.LOG_IN}")
    api = HfApi()
    user = client.retrying(api.whoami, listener, first_contact=True)
    if user.get("auth", {}).get("accessToken", {}).get("role") == "read":
        raise MlxqError(f"Your Hub token can only read. Make one that can write. {client.LOG_IN}")
    repo = repo if "/" in repo else f"{user['name']}/{repo}"
    destination = client.retrying(lambda: look_up(repo, private), listener)
    owner = repo.partition("/")[0]
    owners = [user["name"], *(group["name"] for group in user.get("orgs", []))]
    if destination.commit is not None:
        client.retrying(lambda: _check_write_access(destination.repo), listener)
    elif owner.lower() not in map(str.lower, owners):
        # Not a refusal: a fine-grained token need not list the user's organizations.
        listener.warn(f"You are logged in as {user['name']}, who may not make repos in {owner}.")
    return destination


def look_up(repo: str, private: bool) -> Destination:
    try:
        info = HfApi().model_info(repo, timeout=client.TIMEOUT)
    except HfHubHTTPError as error:
        if client.status_of(error) != 404:
            raise
        return Destination(repo, private, None)
    if private and not info.private:
        raise MlxqError(
            f"{info.id} exists and is public, so --private would hide nothing. "
            "Make it private in its settings on the Hub, or choose another name."
        )
    return Destination(info.id, bool(info.private), info.sha)


def _check_write_access(repo: str) -> None:
    try:
        HfApi().auth_check(repo, write=True)
    except HfHubHTTPError as error:
        if client.status_of(error) != 404:  # a mirror may not answer this question
            raise
