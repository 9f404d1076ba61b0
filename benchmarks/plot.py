"""The README's plot."""

from collections.abc import Mapping
from pathlib import Path

from matplotlib.figure import Figure

from benchmarks.steps import QUALITY, TITLES
from benchmarks.work import Figures

_MODELS = ("1.7B", "granite")
_COLOURS = {"mlx-lm": "#666666", "mlxq": "#0072B2", "llama.cpp": "#009E73"}


def draw(results: Mapping[str, Figures], file: Path) -> None:
    figure = Figure(figsize=(9, 5.2), layout="constrained")
    for model, axes in zip(_MODELS, figure.subplots(len(_MODELS), sharex=True), strict=True):
        scores = {
            TITLES[row].replace("`", ""): results[name]
            for row in QUALITY[model]
            if row != "stream" and (name := f"score/{model}/{row}") in results
        }
        bars = axes.barh(
            [f"{title} ({score['bits']:.1f} bits)" for title, score in scores.items()],
            [score["prose"] for score in scores.values()],
            color=[_COLOURS[title.split()[0]] for title in scores],
        )
        axes.bar_label(bars, fmt="%.3f", padding=4)
        axes.invert_yaxis()
        axes.set_title(TITLES[model], loc="left")
        axes.spines[["top", "right"]].set_visible(False)
    axes.set_xlabel("KL from the unquantized model on WikiText-2 (lower is better)")
    figure.savefig(file, dpi=130)
