"""The figures of a layer, as the terminal and the page both show them."""

import math
from dataclasses import dataclass

from mlxq.report.record import LayerRecord, Report

_LEAST_KL = 1e-7


@dataclass(frozen=True)
class Column:
    field: str  # of LayerRecord
    title: str
    style: str  # a format specification
    meaning: str = ""

    def value(self, layer: LayerRecord) -> float | None:
        value: float | None = getattr(layer, self.field)
        return value

    def text(self, layer: LayerRecord) -> str:
        value = self.value(layer)
        if value is None:
            return "float" if self.field == "bits" else "-"
        return kl_text(value) if self.field == "kl" else format(value, self.style)


_COLUMNS = (
    Column("kl", "KL", "", "its share of the model's KL: about what 8 bits here would save"),
    Column("bits", "bits", "d"),
    Column("group_size", "group", "d"),
    Column("min", "min", ".3g"),
    Column("max", "max", ".3g"),
    Column("scale", "scale", ".2g", "(max - min) / 255: one 8-bit scale for the whole layer"),
    Column(
        "weight_error", "weight error", ".1%", "how far the stored weights are from the source's"
    ),
    Column(
        "one_scale_error", "1-scale error", ".1%", "the same, with that one 8-bit scale instead"
    ),
    Column(
        "output_error", "output error", ".1%", "how far its output moved on the calibration text"
    ),
)


def columns_of(report: Report) -> list[Column]:
    """Return the columns whose figures the report has."""
    return [
        column
        for column in _COLUMNS
        if not column.meaning or any(column.value(layer) is not None for layer in report.layers)
    ]


def kl_text(kl: float) -> str:
    """Return two significant digits with no exponent, as layers' shares span many powers of ten."""
    if kl < _LEAST_KL:
        return f"<{_LEAST_KL:.7f}" if kl else "0"
    return f"{kl:.{max(0, 1 - math.floor(math.log10(kl)))}f}"


def share_text(part: float, whole: float) -> str:
    share = part / (whole or 1)
    return "<0.1%" if 0 < share < 0.0005 else f"{share:.1%}"


def shape_text(layer: LayerRecord) -> str:
    return "x".join(map(str, layer.shape))
