"""What each conversion lost: its KL by the judge, and its answers by `mlxq eval`."""

import json
from pathlib import Path

import mlx.core as mx

from benchmarks import judge
from benchmarks.blas import NumPyProducts
from benchmarks.steps import WINDOWS
from benchmarks.texts import chat_text, code_text, questions_text
from benchmarks.work import MODELS, Figures, Work, output_of, source_folder
from mlxq.files.staging import write_atomically


def score(work: Work, model: str, row: str, kinds: tuple[str, ...]) -> Figures:
    mx.set_cache_limit(2**29)  # fresh buffers cost more than the arithmetic
    figures, cache = {}, work.root / "references"
    with NumPyProducts():
        references = {
            kind: judge.reference_of(MODELS[model], _text(work, model, kind), *WINDOWS[kind], cache)
            for kind in kinds
        }
        if (folder := work.path(model, row)).is_dir():
            network, size = judge.load_folder(folder)
        else:
            from benchmarks.llama_cpp_peer.files import load_dequantized

            network, size = load_dequantized(source_folder(model), work.path(model, f"{row}.gguf"))
        for kind, reference in references.items():
            found = reference.score_network(network, size)
            figures |= {"bits": found.bits_per_weight, kind: found.kl}
    return figures


def _text(work: Work, model: str, kind: str) -> Path:
    if kind.endswith("prose"):
        return work.text
    if not (file := work.path(model, f"{kind}.txt")).exists():
        text = chat_text(MODELS[model], work.root) if kind == "chat" else code_text()
        write_atomically(file, text.encode())
    return file


def answers(work: Work, model: str, rows: tuple[str, ...]) -> Figures:
    write_atomically(file := work.root / "questions.jsonl", questions_text(work.questions).encode())
    folders = (work.path(model, row) for row in rows)
    flags = ("--source", MODELS[model], "--answers", file, "--windows", 1, "--json")
    results = json.loads(output_of("mlxq", "eval", *folders, *flags))["results"]
    return {row: result["answers"] for row, result in zip(rows, results, strict=True)}
