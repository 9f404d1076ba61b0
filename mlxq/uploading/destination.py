"""The repo that an upload goes to: whether it may be written, checked before it is made."""

from dataclasses import asdict, dataclass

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


@dataclass(frozen=True)
class UploadOptions:
    public: bool = False
    private: bool = False
    replace: bool = False  # another model that the repo holds

    def __post_init__(self) -> None:
        if self.public and self.private:
            raise MlxqError("Choose one of --public and --private.")

    @property
    def flags(self) -> list[str]:
        return [f"--{name}" for name, given in asdict(self).items() if given]


def check_repo_id(repo: str) -> None:
    try:
        validate_repo_id(repo)
    except HFValidationError:
        raise MlxqError(
            f"{repo!r} is not a Hub id. Write it like your-name/model-4bit, "
            "with letters, digits, '-', '_' and '.'."
        ) from None


def find_destination(
    repo: str, options: UploadOptions, why_private: str | None, listener: Listener
) -> Destination:
    """The repo as it is now, if the user's token may write to it."""
    if client.saved_token() is None:
        raise MlxqError(f"Uploading needs a Hub token with write access. {client.LOG_IN}")
    api = HfApi()
    user = client.retrying(api.whoami, listener, first_contact=True)
    if user.get("auth", {}).get("accessToken", {}).get("role") == "read":
        raise MlxqError(f"Your Hub token can only read. Make one that can write. {client.LOG_IN}")
    repo = repo if "/" in repo else f"{user['name']}/{repo}"
    destination = client.retrying(lambda: look_up(repo, options, why_private), listener)
    owner = repo.partition("/")[0]
    owners = [user["name"], *(group["name"] for group in user.get("orgs", []))]
    if destination.commit is not None:
        client.retrying(lambda: _check_write_access(destination.repo), listener)
    elif owner.lower() not in map(str.lower, owners):
        # Not a refusal: a fine-grained token need not list the user's organizations.
        listener.warn(f"You are logged in as {user['name']}, who may not make repos in {owner}.")
    return destination


def new_repo(repo: str, options: UploadOptions, why_private: str | None) -> Destination:
    return Destination(repo, options.private or (bool(why_private) and not options.public), None)


def look_up(repo: str, options: UploadOptions, why_private: str | None) -> Destination:
    """Return the repo as it is or would be made. One that the wrong people can see is refused."""
    wanted = new_repo(repo, options, why_private)
    try:
        info = HfApi().model_info(repo, timeout=client.TIMEOUT)
    except HfHubHTTPError as error:
        if client.status_of(error) != 404:
            raise
        return wanted
    elsewhere = "in its settings on the Hub, or choose another name."
    if options.private and not info.private:
        raise MlxqError(
            f"{info.id} exists and is public, so --private would hide nothing. "
            f"Make it private {elsewhere}"
        )
    if wanted.private and not info.private:
        raise MlxqError(
            f"{info.id} is public, and this model may not be for everyone: {why_private}. "
            "Add --public to publish it, or choose another name."
        )
    if options.public and info.private:
        raise MlxqError(
            f"{info.id} exists and is private, and mlxq will not publish its history. "
            f"Make it public {elsewhere}"
        )
    return Destination(info.id, bool(info.private), info.sha)


def _check_write_access(repo: str) -> None:
    try:
        HfApi().auth_check(repo, write=True)
    except HfHubHTTPError as error:
        if client.status_of(error) != 404:  # a mirror may not answer this question
            raise
