"""A user's text or records, read in one pass and thinned evenly if it is large."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from itertools import groupby
from pathlib import Path

from mlxq.files.textfiles import parse_json
from mlxq.formatting.lists import listed
from mlxq.listener import Listener
from mlxq.text.file_parts import Part, parts_of
from mlxq.text.records import Chat, Record, parse_record, picture_chat, unused_keys

_RECORD_CHARACTERS = 2**21  # records are parsed and rendered one by one, so fewer are kept
_WHOLE_CHARACTERS = 2**24  # plain text is held whole up to this size
CHARACTERS_PER_TOKEN = 8  # more than prose and code have
# Records with pictures are thinned apart, as they may be few among the text, or megabytes each.
_NAMES_A_PICTURE = re.compile(r'"(input_)?image(s|_url)?"', re.IGNORECASE)
_PICTURE_CHARACTERS = 2**27
_MOST_PICTURE_RECORDS = 2048


@dataclass(frozen=True)
class UserText:
    path: Path
    content: str | list[Record]
    picture_chats: Sequence[Chat] = ()


@dataclass
class _Thinned:
    """Every part, or every second, fourth, eighth...: the most that fit in `characters`."""

    characters: int
    least_size: int = 0  # at which a part is counted
    kept: list[Part] = field(default_factory=list)
    _seen: int = 0
    _stride: int = 1
    _size: int = 0

    def add(self, part: Part) -> None:
        if self._seen % self._stride == 0:
            self.kept.append(part)
            self._size += max(len(part.text), self.least_size)
            # One huge part must not crowd out the rest.
            if self._size > self.characters and len(self.kept) > 16:
                self.kept, self._stride = self.kept[::2], self._stride * 2
                self._size = sum(max(len(each.text), self.least_size) for each in self.kept)
        self._seen += 1


def read_user_file(
    path: Path, tokens: int, listener: Listener, characters: int = _WHOLE_CHARACTERS
) -> UserText:
    """Return the plain text in `path`, whole if it has at most `characters`, or its records.

    Of more, evenly spaced parts are kept, enough for `tokens` tokens. It may be a folder or a pipe.
    """
    wanted = 2 * tokens * CHARACTERS_PER_TOKEN
    plain, every = _Thinned(max(characters, wanted)), _Thinned(max(_RECORD_CHARACTERS, wanted))
    pictured = _Thinned(_PICTURE_CHARACTERS, _PICTURE_CHARACTERS // _MOST_PICTURE_RECORDS)
    for part in parts_of(path, listener):
        (every if part.unit else plain).add(part)
        if part.unit and _NAMES_A_PICTURE.search(part.text):
            pictured.add(part)
    texts = ["".join(p.text for p in some) for _, some in groupby(plain.kept, lambda p: p.file)]
    if not every.kept:
        return UserText(path, "\n\n".join(texts))
    records, unused = [], set[str]()
    for part in every.kept:
        value = parse_json(part.text, part.where)
        records.append(parse_record(value, part.where))
        unused |= unused_keys(value, records[-1])
    if unused:
        names = listed(repr(key[:40]) for key in sorted(unused))
        listener.warn(f"{path}: the text under {names} is not used.")
    chats = [
        replace(chat, folder=part.file.parent)
        for part in pictured.kept
        if (chat := picture_chat(parse_json(part.text, part.where), part.where))
    ]
    return UserText(path, [*records, *texts], chats)
