"""The windows on which a model is scored: of the shipped text that no fit sees, or a user's."""

from collections import defaultdict
from dataclasses import dataclass, field, replace
from itertools import zip_longest

import numpy as np
from numpy.typing import NDArray

from mlxq.listener import Listener
from mlxq.text.records import Chat, Record, with_tool_turns_shown
from mlxq.text.shipped import HELD_OUT, shipped_records
from mlxq.text.tokenizer import Tokenizer
from mlxq.text.user_file import UserText
from mlxq.text.windows import Windows, cut, excerpt, scoring_windows

# Each kind's part in the mix. The file's other kinds are all prose.
_PARTS = {"prose": 3, "code": 1, "maths": 1, "chat": 1, "tools": 1, "languages": 1}
_SHORTEST_PIECE = 16


@dataclass(frozen=True)
class ScoringText:
    windows: Windows
    name: str | None = None  # of the user's file
    kinds: dict[str, NDArray[np.bool_]] = field(default_factory=dict)  # the tokens of each

    @property
    def counted(self) -> NDArray[np.bool_] | slice:
        """The tokens that are scored. Of the shipped chats, those are the answers'."""
        return np.any([*self.kinds.values()], axis=0) if self.kinds else slice(None)


def scoring_text(
    tokenizer: Tokenizer,
    file: UserText | None,
    count: int,
    length: int,
    listener: Listener | None = None,
) -> ScoringText:
    """Return up to `count` windows. A `listener` is warned if there is too little text."""
    if file is None:
        text = _held_out(tokenizer, count, length)
        distinct = text.windows.size
    else:
        windows, distinct = scoring_windows(tokenizer, file, count, length, listener or Listener())
        text = ScoringText(windows, file.path.absolute().name)
    if listener is not None and distinct < count * length:
        listener.warn(
            f"{file.path if file else 'The shipped text'} gives only {distinct:,} of the "
            f"{count * length:,} tokens wanted for scoring, so the figures are less sure. "
            "Give more with --text FILE."
        )
    return text


def _held_out(tokenizer: Tokenizer, count: int, length: int) -> ScoringText:
    """Take records of each kind in turn, so that every kind has its part while its text lasts."""
    opening = tokenizer.opening_ids[: length - 1]
    wanted = count * (length - len(opening))
    placed: list[tuple[float, int, int]] = []  # when it is due, its kind and the token
    pieces: list[tuple[float, list[int]]] = []  # where it stands, and its places in `placed`
    longest = max(wanted // sum(_PARTS.values()), _SHORTEST_PIECE)
    for kind, (name, records) in enumerate(_records_by_kind().items()):
        taken = 0
        for record in records:
            if taken >= wanted:
                break
            ids, written = excerpt(_one_answer(record, tokenizer), longest, tokenizer, opening)
            pieces.append((taken / _PARTS[name], [*range(len(placed), len(placed) + len(ids))]))
            for n, token in enumerate(ids):
                placed.append(((taken + n) / _PARTS[name], kind if n in written else -1, token))
            taken += len(ids)
    chosen = set(sorted(range(len(placed)), key=placed.__getitem__)[:wanted])
    mix = [placed[n] for _, places in sorted(pieces) for n in places if n in chosen]
    windows = cut([token for *_, token in mix], opening, count, length, "The shipped text")
    labels = cut([kind for _, kind, _ in mix], [-1] * len(opening), count, length, "").ravel()
    kinds = {name: labels == kind for kind, name in enumerate(_PARTS) if kind in labels}
    return ScoringText(windows, None, kinds)


def _one_answer(record: Record, tokenizer: Tokenizer) -> Record:
    if isinstance(record, Chat) and (place := record.first_answer):
        record = replace(record, messages=record.messages[: place + 1])
    return with_tool_turns_shown(record, tokenizer)


def _records_by_kind() -> dict[str, list[Record]]:
    lists = defaultdict(list)
    for kind, records in shipped_records(HELD_OUT).items():
        lists[kind if kind in _PARTS else "prose"].append(records)
    return {
        kind: [record for turn in zip_longest(*lists[kind]) for record in turn if record]
        for kind in _PARTS
    }
