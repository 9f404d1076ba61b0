"""Sizes in bytes, as people read and type them."""

import re

from mlxq.errors import MlxqError

_PREFIXES = "kmgt"


def format_size(size: float) -> str:
    """`size` bytes in decimal units, such as '4.2 GB'."""
    for power, unit in ((4, "TB"), (3, "GB"), (2, "MB"), (1, "kB")):
        if size >= 1000**power:
            return f"{size / 1000**power:.1f} {unit}"
    return f"{size:.0f} bytes"


def parse_size(text: str) -> int:
    """The bytes in '4GB', '750 mb', '3.5GiB' or '1000000'."""
    match = re.fullmatch(r"(\d{1,18}(?:\.\d*)?|\.\d+) *(?:([kmgt])(i?))?b?", text.strip().lower())
    if match is None:
        raise MlxqError(f"{text!r} is not a size. Write it like 4GB, 750MB or 3.5GiB.")
    number, prefix, binary = match.groups()
    power = _PREFIXES.index(prefix) + 1 if prefix else 0
    return int(float(number) * (1024 if binary else 1000) ** power)
