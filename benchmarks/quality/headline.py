"""Draws the README's plot, from the table of SmolLM2-1.7B-Instruct in docs/benchmarks.md.

python -m benchmarks.quality.headline
"""

import re
from pathlib import Path

from matplotlib.figure import Figure

_DOCS = Path(__file__).parents[2] / "docs"
_COLOURS = {"mlx-lm": "#666666", "mlxq": "#0072B2", "llama.cpp": "#009E73"}


def main() -> None:
    manual = (_DOCS / "benchmarks.md").read_text(encoding="utf-8")
    section = manual.partition("### SmolLM2-1.7B\n")[2].partition("\n#")[0].replace("`", "")
    rows = re.findall(r"^\| (.+?) \| ([\d.]+) \| ([\d.]+) \|$", section, re.MULTILINE)
    figure = Figure(figsize=(9, 3.6), layout="constrained")
    axes = figure.subplots()
    bars = axes.barh(
        [f"{name} ({float(bits):.1f} bits)" for name, bits, _ in rows],
        [float(kl) for *_, kl in rows],
        color=[_COLOURS[name.split()[0]] for name, *_ in rows],
    )
    axes.bar_label(bars, [kl for *_, kl in rows], padding=4)
    axes.invert_yaxis()
    axes.set_title("SmolLM2-1.7B-Instruct on WikiText-2", loc="left")
    axes.set_xlabel("KL from the unquantized model, in nats per token (lower is better)")
    axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(_DOCS / "headline.png", dpi=130)


if __name__ == "__main__":
    main()
