"""The text that comes with mlxq, and an order for it of which any start is a balanced mix."""

import json
from collections import defaultdict
from collections.abc import Callable, Collection
from importlib import resources

from mlxq.text.records import Record, parse_record

CALIBRATION = "calibration.jsonl"
HELD_OUT = "held_out.jsonl"  # no fit may see this

_FEWEST_RECORDS = 16  # a small budget takes the starts of this many, so that every kind is in it
_CHARACTERS_PER_TOKEN = 4


def shipped_records(name: str) -> dict[str, list[Record]]:
    """The records of one of the two files, by kind of text."""
    kinds: dict[str, list[Record]] = defaultdict(list)
    with resources.files("mlxq.text").joinpath(name).open(encoding="utf-8") as file:
        for row in map(json.loads, file):
            kinds[row["kind"]].append(parse_record(row, name))
    return dict(kinds)


def even_mix(
    kinds: Collection[list[Record]], excerpt: Callable[[Record, int], list[int]], wanted: int
) -> list[int]:
    """Up to `wanted` tokens of the kinds' records, each kind at its share of all the text.

    `excerpt` gives up to so many tokens of a record.
    """
    for longest in (max(wanted // _FEWEST_RECORDS, 16), wanted):
        mix: list[int] = []
        for record in _interleaved(kinds, _CHARACTERS_PER_TOKEN * longest):
            mix += excerpt(record, longest)
            if len(mix) >= wanted:
                return mix[:wanted]
    return mix


def _interleaved(kinds: Collection[list[Record]], longest: int) -> list[Record]:
    """Place the records by their characters, so that only those that are used are tokenized."""
    placed: list[tuple[float, Record]] = []
    for records in kinds:
        sizes = [len(r if isinstance(r, str) else str(r.messages)) for r in records]
        total, taken = sum(sizes), 0
        for record, size in zip(records, sizes, strict=True):
            placed.append(((taken + min(size, longest) / 2) / total, record))
            taken += min(size, longest)
    return [record for _, record in sorted(placed, key=lambda pair: pair[0])]
