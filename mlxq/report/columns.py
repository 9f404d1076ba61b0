"""The figures of a layer, as the terminal and the page both show them."""

from dataclasses import dataclass

from mlxq.report.record import LayerRecord, Report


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
        return format(value, self.style)


_COLUMNS = (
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
    Column("kl", "KL", ".5f", "its share of the model's KL: about what 8 bits here would save"),
)


def columns_of(report: Report) -> list[Column]:
    """Return the columns whose figures the report has."""
    return [
        column
        for column in _COLUMNS
        if not column.meaning or any(column.value(layer) is not None for layer in report.layers)
    ]


def shape_text(layer: LayerRecord) -> str:
    return "x".join(map(str, layer.shape))
