"""A report as one HTML page that needs no network."""

from dataclasses import asdict
from importlib.resources import files
from typing import Any

import jinja2
from plotly.offline import get_plotlyjs

from mlxq.layer_names import block_number
from mlxq.report import verdict
from mlxq.report.columns import columns_of, shape_text
from mlxq.report.kinds import kinds_of
from mlxq.report.layer_stats import OUTLIER_DEVIATIONS
from mlxq.report.record import Report
from mlxq.sizes import format_size


def report_page(report: Report) -> str:
    environment = jinja2.Environment(
        autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True, lstrip_blocks=True
    )
    environment.filters.update(size=format_size, shape=shape_text)
    grade = verdict.grade(report.quality.kl) if report.quality else None
    return environment.from_string(_asset("page.html")).render(
        report=report,
        grade=grade,
        grades=verdict.GRADES,
        worst=verdict.worst_layers(report, 5),
        remedies=verdict.remedies(report),
        measures=verdict.measures(report),
        columns=columns_of(report),
        layers=verdict.worst_first(report),
        outlier_deviations=OUTLIER_DEVIATIONS,
        data=_chart_data(report),
        style=_asset("page.css"),
        scripts=[get_plotlyjs(), _asset("charts.js"), _asset("page.js")],
    )


def _asset(name: str) -> str:
    return (files("mlxq.report") / "assets" / name).read_text(encoding="utf-8")


def _chart_data(report: Report) -> dict[str, Any]:
    return {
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
