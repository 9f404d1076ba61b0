"""A report as one HTML page that needs no network."""

from collections.abc import Sequence
from dataclasses import asdict
from importlib.resources import files
from typing import Any

import jinja2
from plotly.offline import get_plotlyjs

from mlxq.formatting.sizes import format_size
from mlxq.models.layer_names import block_number
from mlxq.report import verdict
from mlxq.report.advice import advice_for
from mlxq.report.columns import columns_of, shape_text
from mlxq.report.kinds import kinds_of
from mlxq.report.layer_stats import OUTLIER_DEVIATIONS
from mlxq.report.markdown import TITLES, model_cells
from mlxq.report.record import Report
from mlxq.report.stored import command_of, titles_of, why_stale_here


def report_page(models: Sequence[tuple[str, Report]]) -> str:
    """Return the page of some reports, each with the name by which the user knows its model."""
    environment = jinja2.Environment(
        autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True, lstrip_blocks=True
    )
    environment.filters.update(size=format_size, shape=shape_text, kind_title=verdict.kind_title)
    reports = [report for _, report in models]
    titles = titles_of([name for name, _ in models])
    return environment.from_string(_asset("page.html")).render(
        models=list(map(_details, titles, reports)),
        stale=[
            (title, reason)
            for title, model in zip(titles, models, strict=True)
            if (reason := why_stale_here(*model))
        ],
        titles=TITLES,
        caveat=verdict.why_not_comparable(reports),
        grades=verdict.GRADES,
        outlier_deviations=OUTLIER_DEVIATIONS,
        data=list(map(_chart_data, titles, reports)),
        style=_asset("page.css"),
        scripts=[get_plotlyjs(), _asset("charts.js"), _asset("page.js")],
    )


def _details(title: str, report: Report) -> dict[str, Any]:
    quality = report.quality
    return {
        "title": title,
        "report": report,
        "cells": model_cells(report.bytes_after, report.bits_per_weight, quality),
        "grade": quality and verdict.grade(quality),
        "against_plain": quality and verdict.against_plain(quality),
        "worst": verdict.worst_layers(report, 6),
        "advice": advice_for(report, command_of(report)),
        "measures": verdict.measures(report),
        "columns": columns_of(report),
        "layers": verdict.worst_first(report),
    }


def _asset(name: str) -> str:
    return (files("mlxq.report") / "assets" / name).read_text(encoding="utf-8")


def _chart_data(title: str, report: Report) -> dict[str, Any]:
    return {
        "title": title,
        "kl": report.quality and report.quality.kl,
        "plain": report.quality and report.quality.plain_kl,
        "bytes": report.bytes_after,
        "kinds": [
            {
                "label": kind.label,
                "layers": [
                    asdict(layer) | {"block": block_number(layer.name)} for layer in kind.layers
                ],
            }
            for kind in kinds_of(report)
        ],
    }
