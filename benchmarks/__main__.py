"""Measure every figure of docs/benchmarks.md, and write its tables and the README's plot.

Each finished step is kept in the work folder, so a run resumes. The page is written once all steps
but the long ones are there. Leave the machine idle for generation and serving, which come last.
"""

import argparse
import hashlib
import json
import multiprocessing
import sys
from concurrent.futures import ProcessPoolExecutor
from fnmatch import fnmatch
from pathlib import Path

import mlxq
from benchmarks.steps import STEPS
from benchmarks.work import Work
from mlxq.files.staging import write_atomically

DOCS = Path(__file__).parents[1] / "docs"


def claim(work: Work) -> None:
    """Refuse a work folder whose results are of another build, or of other text."""
    package, digest = Path(mlxq.__file__).parent, hashlib.sha256()
    sources = [file for kind in ("py", "c", "h") for file in sorted(package.rglob(f"*.{kind}"))]
    for file in (*sources, work.text, work.imatrix_text, work.questions):
        digest.update(file.read_bytes())
    work.root.mkdir(parents=True, exist_ok=True)
    if not (stamp := work.root / "build").exists():
        stamp.write_text(digest.hexdigest())
    if stamp.read_text() != digest.hexdigest():
        sys.exit(f"{work.root} has results of another build or other text. Give a new --work.")


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks", description=__doc__)
    parser.add_argument("text", type=Path, help="WikiText-2's raw test set, which is scored")
    parser.add_argument("imatrix_text", type=Path, help="its validation set, for llama.cpp")
    parser.add_argument("questions", type=Path, help="MMLU-Redux's all.csv")
    parser.add_argument("--work", type=Path, default=Path("build/benchmarks"))
    parser.add_argument("--only", nargs="+", default=["*"], help=f"globs of {', '.join(STEPS)}")
    parser.add_argument("--long", action="store_true", help="also the two longest conversions")
    args = parser.parse_args()
    claim(work := Work(args.work.resolve(), args.text, args.imatrix_text, args.questions))

    files = {name: work.root / "results" / f"{name}.json" for name in STEPS}
    for name, step in STEPS.items():
        is_wanted = any(fnmatch(name, glob) for glob in args.only)
        if is_wanted and (args.long or not step.is_long) and not files[name].exists():
            with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
                figures = process.submit(step.run, work).result()
            files[name].parent.mkdir(parents=True, exist_ok=True)
            write_atomically(files[name], json.dumps(figures).encode())
            print(name, json.dumps(figures)[:300], flush=True)

    results = {name: json.loads(file.read_bytes()) for name, file in files.items() if file.exists()}
    if missing := [name for name, step in STEPS.items() if not (name in results or step.is_long)]:
        print(f"The page waits for {len(missing)} more steps, such as {missing[0]}.")
        return
    from benchmarks import page, plot

    page.write(results, DOCS / "benchmarks.md")
    plot.draw(results, DOCS / "headline.png")


if __name__ == "__main__":
    main()
