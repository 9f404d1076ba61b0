"""Whether a model may become public without the user saying so."""

from collections.abc import Iterable
from dataclasses import dataclass

from huggingface_hub import HfApi
from huggingface_hub.errors import HfHubHTTPError

from mlxq.hub import client
from mlxq.report.command import FILE_FLAGS, Command, is_hub_id


@dataclass(frozen=True)
class Ingredients:
    """What went into a model."""

    own: str | None  # what of the user's did, in words
    repos: tuple[str, ...] = ()


def ingredients_of(command: Command | None, hub_id: str | None) -> Ingredients:
    if command is None:
        return Ingredients("nothing records what it was made from")
    if hub_id is None:
        return Ingredients("its source is on your disk")
    given = [(flag, value or "") for flag, value in command.flags if flag in FILE_FLAGS]
    if own := [flag for flag, value in given if not is_hub_id(flag, value)]:
        return Ingredients(f"your {own[0]} went into it")
    return Ingredients(None, (hub_id, *(value for _, value in given)))


def why_private(ingredients: Ingredients) -> str | None:
    """Return why a model is not for everyone, or None if all of it is open on the Hub today."""
    return ingredients.own or next(iter(_closed(ingredients.repos)), None)


def _closed(repos: Iterable[str]) -> Iterable[str]:
    for repo in repos:
        try:
            info = HfApi().model_info(repo, timeout=client.TIMEOUT)
        except HfHubHTTPError as error:
            if client.status_of(error) not in (401, 403, 404):
                raise
            yield f"{repo} is not public"
        else:
            if info.private or info.gated:
                yield f"{repo} is {'private' if info.private else 'gated'}"
