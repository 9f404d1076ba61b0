"""The last line of a card that mlxq wrote: a checksum, which shows whether it was edited since."""

import hashlib
import re

REPO_PLACEHOLDER = "YOUR_NAME/THIS_MODEL"  # a folder may go to any repo, so upload fills it in

_STAMP = re.compile(r"<!-- Written by mlxq, which keeps this card if you edit it\. (\w+) -->")
_SENT = re.compile(r"<!-- Uploaded by mlxq\. (\w+) -->")  # ends an edited card in a repo
WIDTH_ENDING = re.compile(r"-\dbit$")  # of each folder and repo of a family
_SIBLING = re.compile(r"\[(\d)-bit\]\(\.\./[^()\s]*\)")


def stamped(card: str) -> str:
    stamp = f"<!-- Written by mlxq, which keeps this card if you edit it. {_checksum(card)} -->"
    return f"{card.rstrip()}\n\n{stamp}\n"


def has_stamp(card: str) -> bool:
    return _STAMP.search(card) is not None


def is_as_written(card: str) -> bool:
    """Whether mlxq wrote this card and nobody has changed a word of it."""
    stamp = _STAMP.search(card)
    return stamp is not None and stamp[1] == _checksum(_STAMP.sub("", card))


def restamped(changed: str, card: str) -> str:
    """Return mlxq's own change to `card`, as edited or unedited as that was."""
    return stamped(_STAMP.sub("", changed)) if is_as_written(card) else changed


def marked_as_sent(card: str) -> str:
    card = _SENT.sub("", card).rstrip()
    return f"{card}\n\n<!-- Uploaded by mlxq. {_checksum(card)} -->\n"


def is_as_sent(card: str) -> bool:
    """Return whether an edited card was uploaded by mlxq, and not changed on the Hub since."""
    mark = _SENT.search(card)
    return mark is not None and mark[1] == _checksum(_SENT.sub("", card))


def lines_of(card: str) -> set[str]:
    """Return the lines that say something."""
    return set(map(str.strip, _SENT.sub("", _STAMP.sub("", card)).splitlines())) - {""}


def for_repo(card: str, repo: str) -> str:
    """The card with the repo's id and its siblings' in it, as edited or unedited as it was."""
    siblings = sibling_repos(card, repo)

    def link(match: re.Match[str]) -> str:
        label, sibling = f"{match[1]}-bit", siblings.get(match[1])
        return f"[{label}](https://huggingface.co/{sibling})" if sibling else label

    return restamped(_SIBLING.sub(link, card).replace(REPO_PLACEHOLDER, repo), card)


def sibling_repos(card: str, repo: str) -> dict[str, str]:
    """Return the repo of each other width in the card, if `repo` is named like you/model-4bit."""
    if not WIDTH_ENDING.search(repo):
        return {}
    return {bits: WIDTH_ENDING.sub(f"-{bits}bit", repo) for bits in _SIBLING.findall(card)}


def _checksum(card: str) -> str:
    """Return a checksum of the words alone, as editors and Git change line ends and spaces."""
    return hashlib.sha256(" ".join(card.split()).encode(errors="replace")).hexdigest()[:16]
