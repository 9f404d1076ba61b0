"""The text that comes with mlxq, and an order for it of which any start is a balanced mix."""

import json
from collections import defaultdict
from importlib import resources

from mlxq.text.records import Record, parse_record

CALIBRATION = "calibration.jsonl"
HELD_OUT = "held_out.jsonl"  # no fit may see this

_FEWEST_RECORDS = 16  # a small budget takes the starts of this many, so that every kind is in it


def shipped_records(name: str) -> dict[str, list[Record]]:
    """The records of one of the two files, by kind of text."""
    kinds: dict[str, list[Record]] = defaultdict(list)
    with resources.files("mlxq.text").joinpath(name).open(encoding="utf-8") as file:
        for row in map(json.loads, file):
            kinds[row["kind"]].append(parse_record(row, name))
    return dict(kinds)


def even_mix(kinds: list[list[list[int]]], wanted: int) -> list[int]:
    """Up to `wanted` tokens of the kinds' records, each kind at its share of all the tokens."""
    longest = max(wanted // _FEWEST_RECORDS, 16)
    if sum(min(len(ids), longest) for records in kinds for ids in records) < wanted:
        longest = wanted
    placed: list[tuple[float, list[int]]] = []
    for records in kinds:
        total, taken = sum(map(len, records)), 0
        for ids in filter(None, records):
            piece = ids[:-1][: longest - 1] + ids[-1:]  # its last token parts it from the next
            placed.append(((taken + len(piece) / 2) / total, piece))
            taken += len(piece)
    placed.sort(key=lambda pair: pair[0])
    return [token for _, piece in placed for token in piece][:wanted]
