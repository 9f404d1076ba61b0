"""What `mlxq eval --answers` prints: the counts, and the changed answers side by side."""

from collections.abc import Sequence

from mlxq.evaluation.answers import Change
from mlxq.evaluation.compare import Result
from mlxq.formatting.tables import aligned
from mlxq.report.accuracy import accuracy_rows
from mlxq.report.stored import titles_of
from mlxq.text.windows import shared_start

_MOST_CHANGES = 12  # for each model
_WIDTH = 68  # of a text, after its label
_LEAD_IN = 24  # characters that two long answers share, before they part


def answer_lines(results: Sequence[Result]) -> list[str]:
    titles = titles_of([result.model for result in results])
    named = [(title, r.answers) for title, r in zip(titles, results, strict=True) if r.answers]
    if not named:
        return []
    lines = ["", *aligned(accuracy_rows([(title, a.accuracy) for title, a in named]), labels=1)]
    for title, answers in named:
        if count := len(answers.changed):
            rest = f". The first {_MOST_CHANGES}; --json has all" if count > _MOST_CHANGES else ""
            lines += ["", f"Changed in {title}: {count:,} of {answers.accuracy.items:,}{rest}"]
        for change in answers.changed[:_MOST_CHANGES]:
            lines += _side_by_side(change)
    return lines


def _side_by_side(change: Change) -> list[str]:
    question, source, model = map(_one_line, (change.question, change.source, change.model))
    shared = shared_start(source, model)
    if shared > _LEAD_IN and max(len(source), len(model)) > _WIDTH:
        source, model = (f"…{text[shared - _LEAD_IN :]}" for text in (source, model))
    labelled = {change.outcome: question, "  source": source, "  model": model}
    return [f"  {label:<10}{_cut(text)}" for label, text in labelled.items()]


def _one_line(text: str) -> str:
    return " ⏎ ".join(filter(None, map(str.strip, text.splitlines())))


def _cut(text: str) -> str:
    return text if len(text) <= _WIDTH else f"{text[: _WIDTH - 1]}…"
