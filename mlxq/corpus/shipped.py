"""The text that comes with mlxq, in an order of which any start is a balanced mix."""

import json
from collections import defaultdict
from importlib import resources

from mlxq.corpus.records import Record, parse_record

CALIBRATION = "calibration.jsonl"
HELD_OUT = "held_out.jsonl"  # no fit may see this


def shipped_records(name: str) -> list[Record]:
    """One record of each kind, then the rest, each kind at the rate of its share of the file."""
    kinds: dict[str, list[Record]] = defaultdict(list)
    with resources.files("mlxq.corpus").joinpath(name).open(encoding="utf-8") as file:
        for row in map(json.loads, file):
            kinds[row["kind"]].append(parse_record(row, name))
    placed = [
        (index / len(records), record)
        for records in kinds.values()
        for index, record in enumerate(records)
    ]
    return [record for _, record in sorted(placed, key=lambda pair: pair[0])]
