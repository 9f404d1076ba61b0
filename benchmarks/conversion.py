"""Conversions by each tool's own command, with their time and memory."""

import json
import shutil

from benchmarks.work import Figures, Work, cost_of, output_of, source_folder

COMMANDS = {
    "mlx-lm": ("mlx_lm", "convert"),
    "mlx-vlm": ("mlx_vlm", "convert"),
    "rtn": ("mlxq", "convert", "--method", "rtn"),
    "uniform": ("mlxq", "convert", "--uniform"),
    "default": ("mlxq", "convert"),
    "gptq": ("mlxq", "convert", "--method", "gptq"),
    "best": ("mlxq", "convert", "--method", "best"),
}


def convert(work: Work, model: str, row: str) -> Figures:
    shutil.rmtree(folder := work.path(model, row), ignore_errors=True)
    return cost_of(*COMMANDS[row], "-q", "--hf-path", source_folder(model), "--mlx-path", folder)


def at_real_shapes(work: Work, model: str) -> Figures:
    """Convert a few blocks of a published model's shapes by default, and generate with them."""
    shutil.rmtree(scratch := work.path("shapes", model), ignore_errors=True)
    source, folder = scratch / "source", scratch / "out"
    output_of("benchmarks.real_shapes.checkpoints", model, source)
    command = ("mlxq", "convert", source, "-o", folder, "--text-only")
    plan = json.loads(output_of(*command, "--dry-run", "--json"))
    figures = cost_of(*command) | {"foreseen": plan["convert_memory_bytes"]}
    figures["parameters"] = json.loads((folder / "mlxq-report.json").read_bytes())["parameters"]
    output_of("mlxq", "generate", folder, "--prompt", "Hello", "--max-tokens", 8)
    shutil.rmtree(scratch)
    return figures
