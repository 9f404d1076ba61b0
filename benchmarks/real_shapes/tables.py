"""The Markdown tables of the benchmark at real shapes."""

from collections.abc import Mapping

from benchmarks.real_shapes.published import MODELS

Results = Mapping[str, Mapping[str, float]]

_CONVERSIONS = {
    "default": "default",
    "whole": "default, full depth",
    "towers": "with its tower",
    "longer": "ten times the text",
    "gptq": "`gptq`",
    "best": "`best`",
    "tools": "`--bpw 4`",
    "nvfp4": "`--mode nvfp4`",
    "gguf": "from Q4_K GGUF",
    "awq": "from AWQ",
    "compressed-tensors": "from compressed-tensors",
    "bitsandbytes": "from NF4",
}


def _cell(figures: Mapping[str, float], key: str) -> str:
    if key not in figures:
        return ""
    if key.endswith(("peak", "foreseen")):
        return f"{figures[key] / 1e9:.1f} GB"
    return f"{figures[key] / 1e9:.1f}B" if key == "parameters" else f"{figures[key]:,.0f} s"


def _table(results: Results, cases: Mapping[str, str], columns: Mapping[str, str]) -> str:
    lines = [["Model", *columns], ["---", *["---:"] * len(columns)]]
    for case, label in cases.items():
        for name, model in MODELS.items():
            if figures := results.get(f"{case}/{name}"):
                title = f"{model.title}, {label}" if label else model.title
                lines.append([title, *(_cell(figures, key) for key in columns.values())])
    return "\n".join(f"| {' | '.join(cells)} |" for cells in lines)


def markdown_tables(results: Results) -> str:
    conversions = {
        "Weights": "parameters",
        "Peak": "convert peak",
        "`--dry-run` says": "convert foreseen",
        "CPU time": "convert cpu seconds",
        "`generate`": "generate peak",
    }
    tools = {
        "`eval`": "eval peak",
        "`report --source`": "report peak",
        "`export`": "export peak",
        "`inspect --stats`": "stats peak",
    }
    headers = {
        "`inspect`": "inspect seconds",
        "`--dry-run`": "default dry run seconds",
        "Foreseen, default": "default foreseen",
        "Foreseen, `gptq`": "gptq foreseen",
    }
    parts = [
        _table(results, _CONVERSIONS, conversions),
        _table(results, {"tools": ""}, tools),
        _table(results, {"headers": ""}, headers),
    ]
    if share := results.get("gptq/qwen3-8b", {}).get("cpu share"):
        parts.append(f"With a GPU, {share:.1%} of gptq's operations on Qwen3 8B stay on the CPU.")
    return "\n\n".join(parts)
