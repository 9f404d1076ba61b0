"""The counts of `eval --answers --save`, added to a folder's report and card."""

from dataclasses import replace
from pathlib import Path

from mlxq.errors import MlxqError
from mlxq.files.mlx_folder import CARD, REPORT_FILE, WEIGHTS
from mlxq.files.paths import user_path
from mlxq.files.staging import write_atomically
from mlxq.files.textfiles import read_text
from mlxq.hub.card_stamp import restamped
from mlxq.report.accuracy import accuracy_rows
from mlxq.report.card_edits import ANSWERS
from mlxq.report.markdown import table
from mlxq.report.record import Accuracy, Report, read_report, report_json, why_stale


def report_to_extend(model: str) -> Report:
    """Return a model's stored report, or refuse a model whose report cannot take the counts."""
    folder = user_path(model)
    if not (folder / REPORT_FILE).is_file():
        raise MlxqError(
            f"--save needs a folder on this machine with a {REPORT_FILE}, and {model} is not one. "
            "--markdown prints the table for any card."
        )
    report = read_report(folder)
    if reason := why_stale(report, folder.glob(WEIGHTS)):
        raise MlxqError(f"--save cannot add to the report of {model}. {reason}")
    if (folder / CARD).is_file():
        read_text(folder / CARD)  # refused now, and not after the scoring
    return report


def save_answers(folder: Path, report: Report, counts: Accuracy) -> None:
    write_atomically(folder / REPORT_FILE, report_json(replace(report, answers=counts)).encode())
    if (folder / CARD).is_file():
        card = read_text(folder / CARD)
        write_atomically(folder / CARD, restamped(_with_answers(card, counts), card).encode())


def _with_answers(card: str, counts: Accuracy) -> str:
    """Return the card with the counts in place of earlier ones, or before how to run the model."""
    header, *rows = accuracy_rows([("This model", counts)])
    section = (
        f"## Answers\n\n{table(header, rows)}\n\n"
        f"Counted by `mlxq eval --answers`, on {counts.items:,} questions of the publisher's."
    )
    if ANSWERS.search(card):
        return ANSWERS.sub(section, card, count=1)
    before, heading, after = card.partition("## Run it\n")
    return f"{before.rstrip()}\n\n{section}\n\n{heading}{after}"
