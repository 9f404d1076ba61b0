"""What the counts of right answers show: the change in accuracy, and how sure it is."""

import math
from collections.abc import Sequence

from mlxq.report.record import Accuracy

_Z_95 = 1.96


def paired_interval(counts: Accuracy) -> tuple[float, float]:
    """Return a 95% interval for the model's accuracy less the source's, on such questions.

    It is Wald's with one more answer lost and one more gained (Bonett and Price), which holds its
    coverage when few answers change.
    """
    total = counts.with_answers + 2
    lost, gained = (counts.lost + 1) / total, (counts.gained + 1) / total
    change = gained - lost
    reach = _Z_95 * math.sqrt(max(0, gained + lost - change**2) / total)
    return max(-1.0, change - reach), min(1.0, change + reach)


def right_text(correct: int, counts: Accuracy) -> str:
    """Return such as '14 of 16 (87.5%)'."""
    return f"{correct:,} of {counts.with_answers:,} ({correct / counts.with_answers:.1%})"


def change_text(counts: Accuracy) -> str:
    """Return the change in points with its interval, such as '-1.2 (-3.4 to +1.0)'."""
    change = (counts.gained - counts.lost) / counts.with_answers
    low, high = paired_interval(counts)
    return f"{100 * change:+.1f} ({100 * low:+.1f} to {100 * high:+.1f})"


def accuracy_lines(counts: Accuracy) -> list[str]:
    """Return the counts in a few short lines."""
    if not counts.with_answers:
        return [f"{counts.different:,} of {counts.items:,} differ from the source's"]
    ours, theirs = (right_text(n, counts) for n in (counts.correct, counts.source_correct))
    return [
        f"{ours} right; the source {theirs}",
        f"{counts.lost:,} lost, {counts.gained:,} gained; in points, {change_text(counts)}",
    ]


def accuracy_rows(models: Sequence[tuple[str, Accuracy]]) -> list[list[str]]:
    """Return a table, header first, of named models that were asked the same questions."""
    first = models[0][1]
    if not first.with_answers:
        rows = [[name, f"{each.different:,} of {each.items:,}"] for name, each in models]
        return [["Answers", "Unlike the source's"], *rows]
    rows = [
        [name, right_text(c.correct, c), f"{c.lost:,}", f"{c.gained:,}", change_text(c)]
        for name, c in models
    ]
    source = ["The source", right_text(first.source_correct, first), "", "", ""]
    return [["Answers", "Right", "Lost", "Gained", "Points (95% interval)"], source, *rows]
