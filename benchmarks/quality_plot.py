"""The plot of quality.py: KL against bits per weight, for one model."""

from collections.abc import Mapping
from pathlib import Path

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import FormatStrFormatter, LogLocator, MultipleLocator, NullFormatter
from quality_rows import (
    COMPARED_ON_EVERY_TEXT,
    DEFAULT,
    GPTQ,
    IMATRIX,
    LLAMA_CPP,
    MAIN_MODEL,
    MODELS,
    PEER_AWQ,
    PEER_GPTQ,
    PROSE,
    SERIES,
    Result,
    Row,
)

Point = tuple[float, float]  # bits per weight, KL

# Okabe and Ito's colours, which colour-blind readers can tell apart, and a marker each.
_STYLES = {
    DEFAULT: ("#666666", "o"),
    IMATRIX: ("#0072B2", "o"),
    GPTQ: ("#D55E00", "o"),
    PEER_GPTQ: ("#000000", "^"),
    PEER_AWQ: ("#CC79A7", "v"),
    LLAMA_CPP: ("#009E73", "s"),
}


def draw_plot(results: Mapping[Row, Result], text: str, file: Path) -> None:
    points = {
        row: (result.scores[PROSE].bits_per_weight, result.scores[PROSE].kl)
        for row, result in results.items()
        if row.model == MAIN_MODEL
    }
    if not points:
        return
    figure = Figure(figsize=(9, 6), layout="constrained")
    axes = figure.subplots()
    _draw_series(axes, points)
    _name_gguf_types(axes, points)
    axes.set_title(f"{MODELS[MAIN_MODEL].partition('/')[2]} on {text}", loc="left")
    axes.set(xlabel="Bits per weight, with scales and biases", yscale="log")
    axes.set_ylabel("KL from the unquantized model, in nats per token (lower is better)")
    axes.xaxis.set_major_locator(MultipleLocator(0.5))
    axes.yaxis.set_major_locator(LogLocator(subs=(1, 3)))
    axes.yaxis.set_major_formatter(FormatStrFormatter("%g"))
    axes.yaxis.set_minor_formatter(NullFormatter())
    axes.grid(color="#e8e8e8")
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(frameon=False, loc="upper right")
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


def _name_gguf_types(axes: Axes, points: Mapping[Row, Point]) -> None:
    """Types that fall back to much the same file share a label."""
    labels: dict[Point, list[str]] = {}
    for row, (size, kl) in points.items():
        if row.gguf_type:
            near = (at for at in labels if abs(at[0] - size) < 0.1 and 0.9 < at[1] / kl < 1.1)
            name = row.gguf_type + (" pure" if row.pure else "")
            labels.setdefault(next(near, (size, kl)), []).append(name)
    for point, names in labels.items():
        style = {"color": _STYLES[LLAMA_CPP][0], "fontsize": 8, "va": "center"}
        axes.annotate(", ".join(names), point, (7, 0), textcoords="offset points", **style)
