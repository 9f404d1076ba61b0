"""Lists of names, short enough for a message."""

from collections.abc import Iterable


def listed(names: Iterable[str], most: int = 5) -> str:
    """'a, b, c', or 'a, b and 7 more'."""
    every = [name if len(name) <= 200 else name[:200] + "…" for name in names]
    shown = ", ".join(every[:most])
    return shown if len(every) <= most else f"{shown} and {len(every) - most} more"
