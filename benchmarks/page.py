"""Write the tables of docs/benchmarks.md, each under the comment that names it."""

import re
from collections.abc import Iterator, Mapping
from pathlib import Path

from benchmarks.real_shapes.published import MODELS as SHAPES
from benchmarks.steps import QUALITY, SERVED, SMALL_MODELS, SMALL_ROWS, TEXTS, TITLES
from benchmarks.work import Figures
from mlxq.files.staging import write_atomically

Results = Mapping[str, Figures]
Rows = Iterator[list[str]]

_COSTS = {
    "1.7B": ("mlx-lm", "rtn", "default"),
    "granite": ("mlx-lm", "default", "best"),
    "135M": ("mlx-lm", "default", "best"),
}


def write(results: Results, file: Path) -> None:
    text = file.read_text(encoding="utf-8")
    for table in _TABLES:
        marker = f"<!-- {table.__name__.strip('_')} -->\n\n"
        before, after = text.split(marker)
        text = before + marker + _markdown(*table(results)) + re.sub(r"\A(\|.*\n)*", "", after)
    write_atomically(file, text.encode())


def _markdown(heads: list[str], *rows: list[str]) -> str:
    columns = zip(*rows, strict=True)
    rules = ["---:" if all(map(_is_figure, column)) else "---" for column in columns]
    return "".join(f"| {' | '.join(cells)} |\n" for cells in (heads, rules, *rows))


def _is_figure(cell: str) -> bool:
    return not cell or cell[0].isdigit()


def _gigabytes(size: float) -> str:
    return f"{size / 1e9:.1f} GB"


def _seconds(cost: Figures) -> str:
    return f"{cost['cpu_seconds']:,.0f} s"


def _by_model(results: Results, step: str, rows: Mapping[str, tuple[str, ...]]) -> Iterator[tuple]:
    """Yield the two title cells and the figures of each row that was run."""
    for model, names in rows.items():
        for place, row in enumerate(names):
            if figures := results.get(f"{step}/{model}/{row}"):
                yield ["" if place else TITLES[model], TITLES[row]], figures


def _quality(results: Results) -> Rows:
    yield ["Model", "Made by", "Bits per weight", "KL"]
    for titles, score in _by_model(results, "score", QUALITY):
        yield [*titles, f"{score['bits']:.2f}", f"{score['prose']:.4f}"]


def _small_models(results: Results) -> Rows:
    yield ["Model", "KL of", *map(str.capitalize, TEXTS)]
    for model in SMALL_MODELS:
        uniform, default, best = (results[f"score/{model}/{row}"] for row in SMALL_ROWS)
        yield [TITLES[model], "default ÷ `--uniform`", *_ratios(default, uniform)]
        yield ["", "`best` ÷ default", *_ratios(best, default)]


def _ratios(score: Figures, other: Figures) -> list[str]:
    return [f"{score[kind] / other[kind]:.2f}" for kind in TEXTS]


def _answers(results: Results) -> Rows:
    yield ["Model", "Right", "Lost", "Gained", "Answers changed", "Points (95% interval)"]
    first = next(iter(results["answers"].values()))
    yield ["The source", f"{first['source_correct'] / first['items']:.1%}", "", "", "", ""]
    for row, found in results["answers"].items():
        change = (found["gained"] - found["lost"]) / found["items"]
        points = (100 * share for share in (change, *found["interval"]))
        counts = (str(found[key]) for key in ("lost", "gained", "different"))
        right = f"{found['correct'] / found['items']:.1%}"
        yield [TITLES[row], right, *counts, "{:+.1f} ({:+.1f} to {:+.1f})".format(*points)]


def _pictures(results: Results) -> Rows:
    yield ["Made by", "Size", "KL", "Top-1 agreement"]
    for row, found in results["pictures"].items():
        kl = f"{found['kl']:.3f} ± {found['standard_error']:.3f}"
        yield [TITLES[row], f"{found['bytes'] / 1e6:.0f} MB", kl, f"{found['top1']:.1%}"]


def _conversion(results: Results) -> Rows:
    yield ["Model", "Made by", "CPU time", "Peak memory"]
    for titles, cost in _by_model(results, "convert", _COSTS):
        yield [*titles, _seconds(cost), _gigabytes(cost["peak"])]


def _real_shapes(results: Results) -> Rows:
    yield ["Shapes of", "Weights", "CPU time", "Peak memory", "`--dry-run` says"]
    for name, model in SHAPES.items():
        cost = results[f"shapes/{name}"]
        memory = (_gigabytes(cost[key]) for key in ("peak", "foreseen"))
        yield [model.title, f"{cost['parameters'] / 1e9:.1f}B", _seconds(cost), *memory]


def _streaming(results: Results) -> Rows:
    yield ["Source", "Fetched", "Most on disk", "With the output", "Peak memory", "CPU time"]
    cost = results["convert/granite/stream"]
    sizes = (cost[key] for key in ("source", "fetched", "source_on_disk", "on_disk", "peak"))
    yield [*map(_gigabytes, sizes), _seconds(cost)]


def _generation(results: Results) -> Rows:
    yield ["Model", "Prefill", "llama.cpp", "Decode", "llama.cpp", "mlx-lm", "KL of the kernels"]
    keys = ("prefill", "llama.cpp prefill", "decode", "llama.cpp decode", "mlx-lm decode")
    for model in QUALITY:
        rates = (f"{results[f'generation/{model}'][key]:.1f}" for key in keys)
        yield [TITLES[model], *rates, f"{results[f'kernels/{model}']['kl']:.0e}"]


def _serving(results: Results) -> Rows:
    yield ["Model", "One client", "llama.cpp", "Eight clients", "llama.cpp"]
    for model in SERVED:
        keys = ("mlxq 1", "llama.cpp 1", "mlxq 8", "llama.cpp 8")
        yield [TITLES[model], *(f"{results[f'serving/{model}'][key]:.1f}" for key in keys)]


_TABLES = (
    _quality,
    _small_models,
    _answers,
    _pictures,
    _conversion,
    _real_shapes,
    _streaming,
    _generation,
    _serving,
)
