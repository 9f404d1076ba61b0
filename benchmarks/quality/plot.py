"""The plot of the quality benchmark: KL against bits per weight, for one model."""

from collections.abc import Mapping
from pathlib import Path

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import FormatStrFormatter, LogLocator, MultipleLocator, NullFormatter

from benchmarks.quality.rows import (
    COMPARED_ON_EVERY_TEXT,
    DEFAULT,
    GPTQ,
    IMATRIX,
    LDLQ,
    LLAMA_CPP,
    PEER_AWQ,
    PEER_GPTQ,
    PROSE,
    SERIES,
    Result,
    Row,
    model_name,
)

Point = tuple[float, float]  # bits per weight, KL

# Okabe and Ito's colours, which colour-blind readers can tell apart, and a marker each.
_STYLES = {
    DEFAULT: ("#666666", "o"),
    IMATRIX: ("#0072B2", "o"),
    LDLQ: ("#56B4E9", "o"),
    GPTQ: ("#D55E00", "o"),
    PEER_GPTQ: ("#000000", "^"),
    PEER_AWQ: ("#CC79A7", "v"),
}
_GGUF_COLOUR, _GGUF_MARKERS = "#009E73", "sP<>X"


def draw_plot(results: Mapping[Row, Result], model: str, text: str, file: Path) -> None:
    points = {
        row: (result.scores[PROSE].bits_per_weight, result.scores[PROSE].kl)
        for row, result in results.items()
        if row.model == model
    }
    if not points:
        return
    figure = Figure(figsize=(9, 6), layout="constrained")
    axes = figure.subplots()
    gguf_points = {row: points.pop(row) for row in list(points) if row.series == LLAMA_CPP}
    if points:
        _draw_series(axes, points)
    if gguf_points:
        _draw_gguf_types(axes, gguf_points)
    axes.set_title(f"{model_name(model)} on {text}", loc="left")
    axes.set(xlabel="Bits per weight, with scales and biases", yscale="log")
    axes.set_ylabel("KL from the unquantized model, in nats per token (lower is better)")
    axes.xaxis.set_major_locator(MultipleLocator(0.5))
    axes.yaxis.set_major_locator(LogLocator(subs=(1, 3)))
    axes.yaxis.set_major_formatter(FormatStrFormatter("%g"))
    axes.yaxis.set_minor_formatter(NullFormatter())
    axes.grid(color="#e8e8e8")
    axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(file, dpi=150)


def _draw_series(axes: Axes, points: Mapping[Row, Point]) -> None:
    """Uniform bit widths are joined by lines. Everything else stands alone."""
    groups: dict[tuple[str, str], list[Point]] = {}
    for row, point in points.items():
        detail = ", matching text" if row.matching_tokens else ", --bpw" if row.budget else ""
        groups.setdefault((row.series, detail), []).append(point)
    for series, detail in sorted(groups, key=lambda key: (list(SERIES).index(key[0]), key[1])):
        colour, marker = _STYLES[series]
        style = {"color": colour, "marker": marker, "linestyle": "none" if detail else "-"}
        if detail == ", --bpw":
            style |= {"marker": "D", "markerfacecolor": "none", "markersize": 7}
        elif detail and series in COMPARED_ON_EVERY_TEXT:
            style |= {"marker": "*", "markersize": 11}
        sizes, losses = zip(*sorted(groups[series, detail]), strict=True)
        axes.plot(sizes, losses, label=SERIES[series] + detail, **style)
    axes.add_artist(axes.legend(frameon=False, loc="upper right"))


def _draw_gguf_types(axes: Axes, points: Mapping[Row, Point]) -> None:
    """They lie too close together to be labelled in place, so they get a legend of their own."""
    kinds = list(dict.fromkeys(row.gguf_type for row in points))
    marks = []
    for row, point in points.items():
        label = row.gguf_type + (" --pure" if row.pure else "")
        style = {"marker": _GGUF_MARKERS[kinds.index(row.gguf_type)], "color": _GGUF_COLOUR}
        fill = "none" if row.pure else "full"
        marks += axes.plot(*point, linestyle="none", fillstyle=fill, label=label, **style)
    title = f"{SERIES[LLAMA_CPP]}, matching text"
    axes.legend(handles=marks, title=title, alignment="left", frameon=False, loc="lower left")
