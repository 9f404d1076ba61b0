"""How much each way of quantizing loses: two Markdown tables, and a plot of KL against size.

    python -m benchmarks.quality --text wikitext2-test.txt --calibration wikitext2-valid.txt

MLX folders are scored by judge.py, and llama.cpp's files against its own float16 run, on 16 windows
of 256 tokens of --text (8 of code and of chat). mlxq's rows are made by `mlxq convert`.

Finished rows are kept in the work folder (about 13 GB in all), so a run resumes. A row is named
like 135M/mlxq-gptq-4bit: see --list. The tables and the plot have every row finished so far.

Needs mlxq's `bench` extra and PyTorch, and on Linux OpenBLAS, for mlx-lm's GPTQ and AWQ.
"""

import argparse
import hashlib
import json
import shutil
import sys
import time
from fnmatch import fnmatch
from pathlib import Path

import msgspec

from benchmarks.quality.plot import draw_plot
from benchmarks.quality.rows import LLAMAS, Result, Row, all_rows
from benchmarks.quality.tables import markdown_tables
from mlxq.files.staging import write_atomically


def result_file(work: Path, row: Row) -> Path:
    return work / row.name / "result.json"


def kept_result(work: Path, row: Row) -> Result | None:
    file = result_file(work, row)
    return msgspec.json.decode(file.read_bytes(), type=Result) if file.exists() else None


def is_finished(work: Path, row: Row) -> bool:
    result = kept_result(work, row)
    return result is not None and set(row.texts) <= set(result.scores)


def check_inputs(work: Path, text: Path, calibration: Path) -> None:
    """Rows that were fitted or scored on other text must not share a table."""
    digests = [hashlib.sha256(file.read_bytes()).hexdigest() for file in (text, calibration)]
    if digests[0] == digests[1]:
        raise SystemExit(
            "--text and --calibration are the same text. Score on one that no fit saw."
        )
    file = work / "inputs.json"
    if not file.exists():
        work.mkdir(parents=True, exist_ok=True)
        write_atomically(file, json.dumps(digests).encode())
    if json.loads(file.read_bytes()) != digests:
        raise SystemExit(f"{work} has rows for another --text or --calibration. Use a new folder.")


def finish_rows(rows: list[Row], work: Path, model: str, text: Path, calibration: Path) -> None:
    from benchmarks.quality.bench import Bench  # PyTorch and MLX take seconds to import

    bench = Bench(work, model, text, calibration)
    for row in rows:
        folder = work / row.name / "model"
        if not folder.exists():
            start = time.perf_counter()
            bench.make(row, folder)
            print(f"{row.name}: made in {time.perf_counter() - start:.0f} s", file=sys.stderr)
        result = kept_result(work, row) or Result(bench.note(row, folder))
        for kind in row.texts:
            if kind not in result.scores:
                result.scores[kind] = bench.score(row, folder, kind)
                write_atomically(result_file(work, row), msgspec.json.encode(result))
                print(f"{row.name}: KL {result.scores[kind].kl:.4f} on {kind}", file=sys.stderr)


def matching(rows: list[Row], globs: list[str]) -> list[Row]:
    for glob in globs:
        if not any(fnmatch(row.name, glob) for row in rows):
            raise SystemExit(f"No row is named like {glob!r}. See --list.")
    return [row for row in rows if any(fnmatch(row.name, glob) for glob in globs)]


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--text", type=Path, required=True, help="the prose that is scored")
    parser.add_argument("--calibration", type=Path, required=True, help="other text of that kind")
    parser.add_argument("--model", choices=LLAMAS, default=LLAMAS[0], help="gets every method")
    parser.add_argument("--work", type=Path, default=Path("build/quality"), help="keeps the rows")
    parser.add_argument("--plot", type=Path, help="default: quality.png in the work folder")
    globs = {"metavar": "GLOB", "nargs": "+", "action": "extend", "default": []}
    parser.add_argument("--only", help="run only these rows", **globs)
    parser.add_argument("--redo", help="of the rows to run, first discard these", **globs)
    parser.add_argument("--list", action="store_true", help="name the rows to run; run nothing")
    parser.add_argument("--no-run", action="store_true", help="only the tables and the plot")
    args = parser.parse_args()
    for file in (args.text, args.calibration):
        if not file.is_file():
            parser.error(f"{file} is not a file")
    if args.redo and (args.list or args.no_run):
        parser.error("--redo cannot go with --list or --no-run")
    return args


def main() -> None:
    args = parse_arguments()
    work, rows = args.work, all_rows(args.model)
    chosen = matching(rows, args.only or ["*"])
    if args.list:
        for row in chosen:
            print(f"{row.name:<36}{'finished' if is_finished(work, row) else 'to do'}")
        return
    check_inputs(work, args.text, args.calibration)
    for row in matching(chosen, args.redo):
        if (work / row.name).exists():
            shutil.rmtree(work / row.name)
    unfinished = [row for row in chosen if not is_finished(work, row)]
    if unfinished and not args.no_run:
        finish_rows(unfinished, work, args.model, args.text, args.calibration)

    results = {row: result for row in rows if (result := kept_result(work, row))}
    if not results:
        raise SystemExit(f"{work} has no finished row.")
    tables = markdown_tables(results, args.model, args.text.name, args.calibration.name)
    write_atomically(work / "quality.md", tables.encode())
    print(tables)
    draw_plot(results, args.model, args.text.name, args.plot or work / "quality.png")
    if left := sum(not is_finished(work, row) for row in rows):
        print(f"{left} of {len(rows)} rows are not finished. See --list.", file=sys.stderr)


if __name__ == "__main__":
    main()
