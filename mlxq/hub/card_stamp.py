"""The last line of a card that mlxq wrote: a checksum, which shows whether it was edited since."""

import hashlib
import re

REPO_PLACEHOLDER = "YOUR_NAME/THIS_MODEL"  # a folder may go to any repo, so upload fills it in

_STAMP = re.compile(r"<!-- Written by mlxq, which keeps this card if you edit it\. (\w+) -->")


def stamped(card: str) -> str:
    stamp = f"<!-- Written by mlxq, which keeps this card if you edit it. {_checksum(card)} -->"
    return f"{card.rstrip()}\n\n{stamp}\n"


def has_stamp(card: str) -> bool:
    return _STAMP.search(card) is not None


def is_as_written(card: str) -> bool:
    """Whether mlxq wrote this card and nobody has changed a word of it."""
    stamp = _STAMP.search(card)
    return stamp is not None and stamp[1] == _checksum(_STAMP.sub("", card))


def for_repo(card: str, repo: str) -> str:
    """The card with the repo's id in its examples, as edited or unedited as it was."""
    filled = card.replace(REPO_PLACEHOLDER, repo)
    return stamped(_STAMP.sub("", filled)) if is_as_written(card) else filled


def _checksum(card: str) -> str:
    """Return a checksum of the words alone, as editors and Git change line ends and spaces."""
    return hashlib.sha256(" ".join(card.split()).encode(errors="replace")).hexdigest()[:16]
