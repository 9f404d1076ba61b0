"""A report as one HTML page that needs no network."""

from collections.abc import Sequence
from dataclasses import asdict
from importlib.resources import files
from typing import Any

import jinja2
from plotly.offline import get_plotlyjs

from mlxq.formatting.sizes import format_size
from mlxq.models.layer_names import block_number
from mlxq.report import accuracy, verdict
from mlxq.report.columns import columns_of, kl_text, shape_text, share_text
from mlxq.report.kinds import kinds_of
from mlxq.report.layer_stats import OUTLIER_DEVIATIONS
from mlxq.report.markdown import TITLES, model_cells
from mlxq.report.next_steps import next_steps
from mlxq.report.record import LayerRecord, Report
from mlxq.report.roles import TIED, head_of, roles_of
from mlxq.report.stored import titles_of, why_stale_here

_ONE_SIZE = 1.02  # the largest model beside the smallest, within which size is no axis


def report_page(models: Sequence[tuple[str, Report]], source: str | None = None) -> str:
    """Return the page of some reports, each with the name by which the user knows its model."""
    environment = jinja2.Environment(
        autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True, lstrip_blocks=True
    )
    environment.filters.update(
        size=format_size,
        shape=shape_text,
        kl=kl_text,
        share=share_text,
        grade=verdict.grade,
        kind_title=verdict.kind_title,
        own_text_note=verdict.own_text_note,
        right=accuracy.right_text,
        change=accuracy.change_text,
    )
    reports = [report for _, report in models]
    titles = titles_of([name for name, _ in models])
    sizes = [report.bytes_after for report in reports if report.quality]
    return environment.from_string(_asset("page.html")).render(
        models=[_details(t, *model, source) for t, model in zip(titles, models, strict=True)],
        titles=TITLES,
        caveat=verdict.why_not_comparable(reports),
        sizes_differ=bool(sizes) and max(sizes) > _ONE_SIZE * min(sizes),
        grades=verdict.GRADES,
        outlier_deviations=OUTLIER_DEVIATIONS,
        data=list(map(_chart_data, titles, reports)),
        style=_asset("page.css"),
        scripts=[get_plotlyjs(), *map(_asset, ("charts.js", "heat_map.js", "page.js"))],
    )


def _details(title: str, model: str, report: Report, source: str | None) -> dict[str, Any]:
    quality, roles = report.quality, roles_of(report)
    return {
        "title": title,
        "report": report,
        "stale": why_stale_here(model, report),
        "cells": model_cells(
            report.bytes_after, report.bits_per_weight, quality, report.own_quality
        ),
        "grade": verdict.overall_grade(report),
        "against_plain": quality and verdict.against_plain(quality),
        "worst": verdict.worst_layers(report, 6),
        "steps": next_steps(model, report, source, relative=True),
        "roles": roles,
        "is_tied": any(totals.role == TIED for totals in roles),
        "head": head_of(report),
        "layers_kl": sum(map(verdict.KL.of, report.layers)),
        "measures": verdict.measures(report),
        "columns": columns_of(report),
        "layers": verdict.worst_first(report),
    }


def _asset(name: str) -> str:
    return (files("mlxq.report") / "assets" / name).read_text(encoding="utf-8")


def _chart_data(title: str, report: Report) -> dict[str, Any]:
    total = sum(map(verdict.KL.of, report.layers))
    return {
        "title": title,
        "kl": report.quality and report.quality.kl,
        "error": report.quality and report.quality.kl_standard_error,
        "bytes": report.bytes_after,
        "size": format_size(report.bytes_after),
        "head": head_of(report),
        "kinds": [
            {
                "role": totals.role.name,
                "label": kind.label,
                "layers": [_layer_data(layer, total) for layer in kind.layers],
            }
            for totals in roles_of(report)
            for kind in kinds_of(totals.layers)
        ],
    }


def _layer_data(layer: LayerRecord, total_kl: float) -> dict[str, Any]:
    kl = "not measured"
    if layer.kl is not None:
        kl = f"{kl_text(layer.kl)}, {share_text(layer.kl, total_kl)} of the model's"
    facts = {
        "KL": kl,
        "Size": f"{format_size(layer.bytes)}, {shape_text(layer)} weights",
        "Bits": f"{layer.bits}, in groups of {layer.group_size}" if layer.bits else "float",
    }
    return asdict(layer) | {"block": block_number(layer.name), "facts": [*facts.items()]}
