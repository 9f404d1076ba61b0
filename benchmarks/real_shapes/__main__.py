"""Time and peak memory at the shapes of nine published models, with random weights.

    python -m benchmarks.real_shapes [--work DIR] [--only 'default/*' ...] [--jobs 2]

Every figure is of a whole command in a new process, with one BLAS thread. The figures of finished
cases are kept in the work folder, so a run resumes. It needs about 50 GB of disk, and PyTorch to
name the tensors. With --python, mlxq itself runs in another environment, which can have none.
"""

import argparse
import json
import os
import re
import shutil
import subprocess
import sys
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from fnmatch import fnmatch
from functools import partial
from pathlib import Path

from benchmarks.real_shapes.published import MODELS
from benchmarks.real_shapes.tables import markdown_tables

Figures = dict[str, float]

_STOCK_LOAD = """
import sys, mlx.core as mx, mlx_lm
model, tokenizer = mlx_lm.load(sys.argv[1])
assert mx.isfinite(model(mx.array([tokenizer.encode("a")[-1:]]))).all()
"""


def _flags(form: str, given: tuple) -> tuple:
    return given if form == "vision" else (*given, "--text-only")


@dataclass(frozen=True)
class Bench:
    """The cases, for one model, in a folder of their own."""

    model: str
    folder: Path
    python: str

    @property
    def out(self) -> Path:
        return self.folder / "out"

    def source(self, form: str) -> Path:
        if not (source := self.folder / form).exists():
            writer = [sys.executable, "-m", "benchmarks.real_shapes.checkpoints"]
            subprocess.run([*writer, self.model, form, source], check=True)
        return source

    def run(self, label: str, *arguments: object) -> tuple[Figures, str]:
        command = [self.python, "-P", *map(str, arguments)]
        environment = os.environ | {"OPENBLAS_NUM_THREADS": "1"}
        start = time.perf_counter()
        with (self.folder / "log").open("a") as log:
            process = subprocess.Popen(command, stdout=subprocess.PIPE, stderr=log, env=environment)
            printed = process.stdout.read().decode(errors="replace")
            _, status, usage = os.wait4(process.pid, 0)
            log.write(printed)
        if status:
            raise RuntimeError(f"{' '.join(command)} failed: see {log.name}")
        return {
            f"{label} seconds": time.perf_counter() - start,
            f"{label} cpu seconds": usage.ru_utime + usage.ru_stime,
            f"{label} peak": usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024),
        }, printed

    def mlxq(self, label: str, *arguments: object) -> Figures:
        return self.run(label, "-m", "mlxq", *arguments)[0]

    def foresee(self, label: str, form: str, *flags: object) -> Figures:
        dry_run = ("-m", "mlxq", "convert", self.source(form), "--dry-run", *_flags(form, flags))
        figures, printed = self.run(f"{label} dry run", *dry_run)
        amount, unit = re.search(r"Memory +about ([\d.]+) (\w)B", printed).groups()
        return figures | {f"{label} foreseen": float(amount) * {"M": 1e6, "G": 1e9}[unit]}

    def convert(self, form: str, *flags: object, by: tuple = ("-m", "mlxq")) -> Figures:
        figures, printed = self.run(
            "convert", *by, "convert", self.source(form), "-o", self.out, *_flags(form, flags)
        )
        report = json.loads((self.out / "mlxq-report.json").read_text())
        figures |= {"parameters": report["parameters"], "kl": report["quality"]["kl"]}
        return figures | ({"cpu share": float(printed.split()[-1])} if by[0] != "-m" else {})

    def headers(self) -> Figures:
        return (
            self.mlxq("inspect", "inspect", self.source("headers"))
            | self.foresee("default", "headers")
            | self.foresee("gptq", "headers", "--method", "gptq")
        )

    def default(self, form: str = "shallow") -> Figures:
        figures = self.foresee("convert", form) | self.convert(form)
        return figures | self.mlxq("generate", "generate", self.out, "-p", "Hello", "-m", 8)

    def whole(self) -> Figures:
        return self.default("whole") | self.run("stock", "-c", _STOCK_LOAD, self.out)[0]

    def gptq(self) -> Figures:
        flags, by = ("--method", "gptq"), ("-m", "mlxq")
        if self.model == "llama-70b":  # two batches; all eight would take half an hour more
            flags += ("--calibration-tokens", 4096)
        if self.model == "qwen3-8b":
            blocks = MODELS[self.model].text["num_hidden_layers"]
            by = (Path(__file__).with_name("counting.py"), blocks)
        return self.foresee("convert", "shallow", *flags) | self.convert("shallow", *flags, by=by)

    def best(self) -> Figures:
        """Three batches of text: the fewest of which one is joined into a long window."""
        flags = ("--method", "best", "--calibration-tokens", 6144)
        return self.foresee("convert", "shallow", *flags) | self.convert("shallow", *flags)

    def towers(self) -> Figures:
        figures = self.foresee("convert", "vision") | self.convert("vision")
        report = json.loads((self.out / "mlxq-report.json").read_text())
        if not (report["calibration"]["pictures"] and report["picture_quality"]):
            raise RuntimeError(f"No picture went through {self.model}: see {self.folder}/log")
        picture = Path(__file__).parents[2] / "docs" / "headline.png"
        asked = ("--image", picture, "-p", "Hello", "-m", 8)
        figures["parameters"] += report["vision_parameters"]
        return figures | self.mlxq("generate", "generate", self.out, *asked)

    def packed(self, form: str) -> Figures:
        writer = [sys.executable, "-m", "benchmarks.real_shapes.packed"]
        subprocess.run([*writer, self.source("shallow"), form, self.folder / form], check=True)
        return self.default(form)

    def nvfp4(self) -> Figures:
        flags = ("--mode", "nvfp4")
        return self.foresee("convert", "shallow", *flags) | self.convert("shallow", *flags)

    def longer(self) -> Figures:
        return self.convert("shallow", "--calibration-tokens", 20480)

    def tools(self) -> Figures:
        source = ("--source", self.source("shallow"))
        return (
            self.convert("shallow", "--bpw", 4)
            | self.mlxq("eval", "eval", self.out, *source, "--windows", 8)
            | self.mlxq("report", "report", self.out, *source)
            | self.mlxq("export", "export", self.out, "-o", self.out / "hf", "--format", "hf")
            | self.mlxq("stats", "inspect", source[1], "--stats")
        )


# The longest first, so that several jobs end together.
CASES: dict[str, tuple[str, Callable[[Bench], Figures]]] = {
    f"{case.__name__}/{model}": (model, case)
    for case, models in [
        (Bench.gptq, ["llama-70b", "qwen3.5-35b", "qwen3-8b"]),
        (Bench.best, ["qwen3.5-35b", "qwen3-8b"]),
        (Bench.whole, ["qwen3-8b", "gemma4-e2b"]),
        (Bench.tools, ["qwen3.5-35b", "qwen3-8b"]),
        (Bench.towers, ["gemma4-26b", "qwen3.5-35b"]),
        (Bench.default, MODELS),
        (Bench.longer, ["qwen3-8b"]),
        (Bench.nvfp4, ["qwen3-8b"]),
        (Bench.headers, MODELS),
    ]
    for model in models
} | {
    f"{form}/{model}": (model, partial(Bench.packed, form=form))
    for form, model in [
        ("gguf", "qwen3-30b"),
        *((form, "qwen3-8b") for form in ("awq", "compressed-tensors", "bitsandbytes")),
    ]
}


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--work", type=Path, default=Path("build/real-shapes"))
    parser.add_argument("--only", nargs="*", default=["*"], help=f"globs of {', '.join(CASES)}")
    parser.add_argument("--jobs", type=int, default=1, help="cases to run at once")
    parser.add_argument("--python", default=sys.executable, help="the one in which mlxq runs")
    args = parser.parse_args()
    work = args.work.resolve()

    def result_of(name: str) -> Path:
        return work / "results" / f"{name}.json"

    def measure(name: str) -> None:
        (model, case), folder = CASES[name], work / "models" / name
        shutil.rmtree(folder, ignore_errors=True)
        folder.mkdir(parents=True)
        result_of(name).parent.mkdir(parents=True, exist_ok=True)
        result_of(name).write_text(json.dumps(case(Bench(model, folder, args.python)), indent=1))
        (folder / "log").replace(result_of(name).with_suffix(".log"))
        shutil.rmtree(folder)
        print(f"{name} is done.", file=sys.stderr)

    wanted = dict.fromkeys(name for glob in args.only for name in CASES if fnmatch(name, glob))
    with ThreadPoolExecutor(args.jobs) as pool:
        runs = [pool.submit(measure, name) for name in wanted if not result_of(name).exists()]
    done = filter(lambda name: result_of(name).exists(), CASES)
    print(markdown_tables({name: json.loads(result_of(name).read_text()) for name in done}))
    if failures := [str(run.exception()) for run in runs if run.exception()]:
        sys.exit("\n".join(failures))


if __name__ == "__main__":
    main()
