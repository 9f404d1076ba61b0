"""Figures in columns, as plain text."""

from collections.abc import Sequence

_SCREEN = 80


def aligned(rows: Sequence[Sequence[str]]) -> list[str]:
    """One line for each row, with every column set to the right."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    gap = "  " if sum(widths) + 2 * (len(widths) - 1) <= _SCREEN else " "
    return [gap.join(map(str.rjust, row, widths)).rstrip() for row in rows]
