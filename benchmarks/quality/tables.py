"""The Markdown tables of the quality benchmark."""

from collections.abc import Mapping, Sequence

from benchmarks.quality.rows import (
    COMPARED_ON_EVERY_TEXT,
    DEFAULT,
    GPTQ,
    IMATRIX,
    LLAMA_CPP,
    MODELS,
    PROSE,
    SERIES,
    TEXTS,
    Result,
    Row,
    model_name,
)

Results = Mapping[Row, Result]


def markdown_tables(results: Results, main: str, text: str, calibration: str) -> str:
    mine = {row: result for row, result in results.items() if row.model == main}
    parts = [
        f"{model_name(main)} on {text}. Matching text is from {calibration}. The ratio is "
        "to the KL of mlx-lm's default at the same bits, or at 4 bits for a budget or llama.cpp. "
        + _source_perplexities(mine),
        _table_of_methods(mine),
        f"KL at 4 bits, with the shipped calibration text. Prose is {text}, code is from Python's "
        "standard library, and chat is MT-Bench's reasoning and maths with GPT-4's answers.",
        _table_of_texts(results),
    ]
    return "\n\n".join(parts) + "\n"


def _table_of_methods(results: Results) -> str:
    lines = []
    for row, result in results.items():
        score, default = (
            result.scores[PROSE],
            _kl(results, Row(DEFAULT, row.model, row.bits), PROSE),
        )
        figures = [f"{score.bits_per_weight:.2f}", _digits(score.kl), _ratio(score.kl, default)]
        figures += [f"{score.perplexity:.2f}", f"{score.top1:.1%}"]
        lines.append([row.label, _calibration(row), *figures, result.note])
    titles = ["Bits per weight", "KL", "Ratio", "Perplexity", "Top-1"]
    return _table(["Method", "Calibration", *titles, "Layers"], "llrrrrrl", lines)


def _table_of_texts(results: Results) -> str:
    lines = []
    for model in MODELS:
        for text in TEXTS:
            kl = {s: _kl(results, Row(s, model), text) for s in COMPARED_ON_EVERY_TEXT}
            figures = [*map(_digits, kl.values()), _ratio(kl[GPTQ], kl[IMATRIX])]
            if any(figures):
                lines.append([model_name(model), text, *figures])
    titles = [SERIES[series] for series in COMPARED_ON_EVERY_TEXT]
    return _table(["Model", "Text", *titles, "gptq / imatrix"], "llrrrrr", lines)


def _source_perplexities(results: Results) -> str:
    runs = {
        "llama.cpp" if row.series == LLAMA_CPP else "transformers": result.scores[PROSE]
        for row, result in results.items()
    }
    figures = [f"{score.source_perplexity:.2f} in {name}" for name, score in runs.items()]
    return f"Unquantized, the perplexity is {' and '.join(figures)}." if figures else ""


def _calibration(row: Row) -> str:
    if row.matching_tokens:
        return f"matching, {row.matching_tokens // 1024}k tokens"
    return "none" if row.series == DEFAULT else "shipped"


def _kl(results: Results, row: Row, text: str) -> float | None:
    score = results[row].scores.get(text) if row in results else None
    return None if score is None else score.kl


def _digits(kl: float | None) -> str:
    return "" if kl is None else f"{kl:#.3g}"


def _ratio(kl: float | None, other: float | None) -> str:
    return "" if kl is None or other is None else f"{kl / other:.3f}"


def _table(titles: Sequence[str], sides: str, lines: Sequence[Sequence[str]]) -> str:
    rule = ["---:" if side == "r" else "---" for side in sides]
    return "\n".join(f"| {' | '.join(cells)} |" for cells in [titles, rule, *lines])
