"""The KL of four small models at 4 bits, by each method, on prose, code, chat and long windows.

    python -m benchmarks.quality --text wikitext2-test.txt [--models 135M gpt2] [--rows default]

Each folder is made by its tool's own command, and scored by judge.py on 2,048 tokens of each text.
Folders and scores are kept in the work folder, so a run resumes. The table has all that are there.
"""

import argparse
import hashlib
import json
import shutil
import subprocess
import sys
from pathlib import Path

import mlx.core as mx

from benchmarks import judge
from benchmarks.quality.blas import NumPyProducts
from benchmarks.quality.texts import chat_text, code_text
from mlxq.files.staging import write_atomically

MODELS = {
    "135M": "HuggingFaceTB/SmolLM2-135M-Instruct",
    "360M": "HuggingFaceTB/SmolLM2-360M-Instruct",
    "pythia": "EleutherAI/pythia-160m",
    "gpt2": "openai-community/gpt2",
}
ROWS = {
    "mlx-lm": ("mlx_lm", "convert"),
    "uniform": ("mlxq", "convert", "--uniform"),
    "default": ("mlxq", "convert"),
    "best": ("mlxq", "convert", "--method", "best"),
}
WINDOWS = {"prose": (8, 256), "code": (8, 256), "chat": (8, 256), "long prose": (2, 1024)}


def make(model: str, row: str, folder: Path) -> None:
    partial = folder.with_name(f"{row}-unfinished")
    shutil.rmtree(partial, ignore_errors=True)
    command = [sys.executable, "-m", *ROWS[row], "--hf-path", MODELS[model], "-q"]
    subprocess.run([*command, "--mlx-path", partial], stdout=sys.stderr, check=True)
    partial.rename(folder)


def text_file(model: str, kind: str, prose: Path, work: Path) -> Path:
    if kind.endswith("prose"):
        return prose
    if not (file := work / model / f"{kind}.txt").exists():
        text = chat_text(MODELS[model], work) if kind == "chat" else code_text()
        write_atomically(file, text.encode())
    return file


def scores_file(work: Path, model: str, row: str, prose: Path) -> Path:
    """Its name has the text's digest, so that scores on other text never share a table."""
    return work / model / f"{row}-{hashlib.sha256(prose.read_bytes()).hexdigest()[:8]}.json"


def finish(model: str, rows: list[str], prose: Path, work: Path) -> None:
    (work / model).mkdir(parents=True, exist_ok=True)
    for row in rows:
        if not (work / model / row).exists():
            make(model, row, work / model / row)
    scores = {row: {} for row in rows if not scores_file(work, model, row, prose).exists()}
    for kind, shape in WINDOWS.items() if scores else ():
        with NumPyProducts():
            text = text_file(model, kind, prose, work)
            reference = judge.reference_of(MODELS[model], text, *shape, work / "references")
            for row, found in scores.items():
                found[kind] = reference.score(work / model / row).kl
    for row, found in scores.items():
        write_atomically(scores_file(work, model, row, prose), json.dumps(found).encode())


def table(prose: Path, work: Path) -> str:
    lines = [["Model", "Text", *ROWS], ["---", "---", *["---:"] * len(ROWS)]]
    for model, hub_id in MODELS.items():
        files = [scores_file(work, model, row, prose) for row in ROWS]
        scores = [json.loads(file.read_text()) if file.exists() else {} for file in files]
        for kind in WINDOWS if any(scores) else ():
            figures = (f"{some[kind]:#.3g}" if some else "" for some in scores)
            lines.append([hub_id.partition("/")[2], kind, *figures])
    return "\n".join(f"| {' | '.join(cells)} |" for cells in lines)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--text", type=Path, required=True, help="the prose that is scored")
    parser.add_argument("--models", nargs="*", choices=MODELS, default=list(MODELS))
    parser.add_argument("--rows", nargs="+", choices=ROWS, default=list(ROWS))
    parser.add_argument("--work", type=Path, default=Path("build/quality"))
    args = parser.parse_args()
    mx.set_cache_limit(2**29)  # fresh buffers cost more than the arithmetic
    for model in args.models:
        finish(model, args.rows, args.text, args.work)
    print(table(args.text, args.work))


if __name__ == "__main__":
    main()
