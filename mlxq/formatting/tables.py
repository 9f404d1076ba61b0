"""Figures in columns, as plain text."""

from collections.abc import Sequence

from rich.console import Console
from rich.table import Column, Table
from rich.text import Text

_SCREEN = 80


def aligned(rows: Sequence[Sequence[str]], labels: int = 0) -> list[str]:
    """Return a line for each row. The first `labels` columns are set left, and the rest right."""
    console = Console(width=2**20, color_system=None, force_jupyter=False)
    for gap in (2, 1):
        columns = (Column(justify="left" if n < labels else "right") for n in range(len(rows[0])))
        table = Table.grid(*columns, padding=(0, gap))
        for row in rows:
            table.add_row(*(Text(" ".join(cell.splitlines())) for cell in row))
        lines = console.render_lines(table, pad=False)
        texts = ["".join(segment.text for segment in line).rstrip() for line in lines]
        if max(map(len, texts)) <= _SCREEN:
            break
    return texts
