"""The models, the folder in which a run keeps its work, and the cost of a command."""

import os
import subprocess
import sys
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from huggingface_hub import snapshot_download

Figures = dict[str, Any]

MODELS = {
    "1.7B": "HuggingFaceTB/SmolLM2-1.7B-Instruct",
    "granite": "ibm-granite/granite-3.1-1b-a400m-instruct",
    "135M": "HuggingFaceTB/SmolLM2-135M-Instruct",
    "pythia": "EleutherAI/pythia-160m",
    "gpt2": "openai-community/gpt2",
    "smolvlm": "HuggingFaceTB/SmolVLM-256M-Instruct",
}
ONE_THREAD = {"OPENBLAS_NUM_THREADS": "1", "OMP_NUM_THREADS": "1"}


@dataclass(frozen=True)
class Work:
    root: Path
    text: Path  # is scored
    imatrix_text: Path  # calibrates llama.cpp
    questions: Path

    def path(self, model: str, name: str) -> Path:
        (folder := self.root / "models" / model).mkdir(parents=True, exist_ok=True)
        return folder / name


def source_folder(model: str) -> Path:
    files = ["*.safetensors", "*.json", "*.txt"]
    return Path(snapshot_download(MODELS[model], allow_patterns=files))


def python(*arguments: object) -> list[str]:
    return [sys.executable, "-m", *map(str, arguments)]


def output_of(*arguments: object) -> str:
    return subprocess.run(python(*arguments), stdout=subprocess.PIPE, text=True, check=True).stdout


def cost_of(*arguments: object, **variables: str) -> Figures:
    """Run a module on one thread, and return its time and its peak resident memory.

    A child's peak starts from its parent's, so the caller must be a small process.
    """
    start, command = time.perf_counter(), python(*arguments)
    process = subprocess.Popen(command, stdout=sys.stderr, env=os.environ | ONE_THREAD | variables)
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        raise subprocess.CalledProcessError(os.waitstatus_to_exitcode(status), command)
    return {
        "seconds": time.perf_counter() - start,
        "cpu_seconds": usage.ru_utime + usage.ru_stime,
        "peak": usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024),
    }
