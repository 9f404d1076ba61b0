"""A report's layers as CSV."""

import csv
import io
from dataclasses import fields

from mlxq.report.columns import shape_text
from mlxq.report.record import LayerRecord, Report, counted

_FIELDS = [
    field.name for field in fields(LayerRecord) if field.name not in ("histogram", "methods")
]


def report_csv(report: Report) -> str:
    text = io.StringIO()
    writer = csv.writer(text, lineterminator="\n")
    writer.writerow([*_FIELDS, "outliers", "methods"])
    for layer in report.layers:
        row = {name: getattr(layer, name) for name in _FIELDS} | {"shape": shape_text(layer)}
        cells = (*row.values(), layer.histogram.outliers, counted(layer.methods or {}))
        writer.writerow(map(_inert, cells))
    return text.getvalue()


def _inert(cell: object) -> object:
    """Put an apostrophe before text that a spreadsheet would run as a formula."""
    if isinstance(cell, str) and cell.lstrip().startswith(("=", "+", "-", "@")):
        return f"'{cell}"
    return cell
