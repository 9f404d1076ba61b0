"""Markdown that shows a checkpoint's text as text, and the table that sets models side by side."""

import re
from collections.abc import Sequence

from mlxq.formatting.sizes import format_size
from mlxq.report.record import Quality, Score
from mlxq.report.verdict import grade

TITLES = ("Size", "Bits per weight", "KL", "Plain rounding's KL", "Top-1 agreement", "Verdict")


def model_cells(
    size: int, bits_per_weight: float, quality: Quality | None, own: Score | None = None
) -> list[str]:
    """Return a model's figures, under `TITLES`. `own` is its score on its calibration text."""
    cells = [format_size(size), f"{bits_per_weight:.2f}"]
    if quality is None:
        return [*cells, "-", "-", "-", "not measured"]
    plain = "-" if quality.plain_kl is None else f"{quality.plain_kl:.4f}"
    verdict = grade(quality).name + (f"; on its own text, {grade(own).name}" if own else "")
    return [*cells, f"{quality.kl:.4f}", plain, f"{quality.top1:.1%}", verdict]


def table(titles: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    """Return a table whose cells are Markdown already."""
    lines = [f"| {' | '.join(cells)} |" for cells in (titles, *rows)]
    return "\n".join([lines[0], "|---" * len(titles) + "|", *lines[1:]])


def as_text(name: str) -> str:
    """`name` such that Markdown and HTML show it as it is."""
    markup = r"[&<>\\`*\[\]|#~$!:@]|(?<![^\W_])_|_(?![^\W_])"
    return re.sub(markup, lambda match: f"&#{ord(match[0])};", one_line(name))


def one_line(text: str) -> str:
    return "".join(character if character.isprintable() else " " for character in text)
