"""Sizes in bytes and in tokens, as people read and type them."""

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


def parse_memory(text: str) -> int:
    """The bytes of a machine's memory, whose '16GB' is 16 GiB."""
    if not (match := re.fullmatch(r"(\d{1,9}(?:\.\d+)? *[kmgt])(i?b)?", text.strip().lower())):
        raise MlxqError(f"{text[:60]!r} is not an amount of memory. Write it like 16GB, or auto.")
    return parse_size(f"{match[1]}ib")


def parse_tokens(text: str) -> int:
    """The tokens in '4096', '32k' or '1M', where k is 1,024."""
    match = re.fullmatch(r"([1-9]\d{0,8}) *([km]?)", text.strip().lower().replace(",", ""))
    if match is None:
        raise MlxqError(f"{text[:60]!r} is not a number of tokens. Write it like 4096 or 32k.")
    return int(match[1]) * {"": 1, "k": 2**10, "m": 2**20}[match[2]]
