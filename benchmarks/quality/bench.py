"""Makes the model of one row of the quality benchmark, and scores it."""

import contextlib
import functools
import json
import shutil
import subprocess
import sys
from pathlib import Path
from typing import Any

import mlx.core as mx
import mlx_lm
import numpy as np
import torch
from huggingface_hub import snapshot_download

from benchmarks import judge
from benchmarks.quality.blas import NumPyProducts
from benchmarks.quality.rows import (
    CHAT,
    CODE,
    DEFAULT,
    GPTQ,
    IMATRIX,
    LDLQ,
    LLAMA_CPP,
    MODELS,
    PROSE,
    WINDOW_TOKENS,
    Figures,
    Row,
)
from benchmarks.quality.texts import chat_text, code_text
from mlxq.files.staging import write_atomically
from mlxq.listener import Listener
from mlxq.text.tokenizer import load_folder_tokenizer
from mlxq.text.user_file import read_user_file
from mlxq.text.windows import calibration_windows

_WINDOWS = {PROSE: 16, CODE: 8, CHAT: 8}


class Bench:
    def __init__(self, work: Path, main: str, text: Path, calibration: Path) -> None:
        self._work, self._main, self._text, self._calibration = work, main, text, calibration
        mx.set_cache_limit(2**29)  # fresh buffers cost more than the arithmetic
        torch.set_num_threads(1)  # its idle threads would spin against NumPy's

    def make(self, row: Row, folder: Path) -> None:
        folder.parent.mkdir(parents=True, exist_ok=True)
        if row.series in (IMATRIX, LDLQ, GPTQ):  # mlxq's output appears whole or not at all
            self._convert(row, folder)
            return
        partial = folder.with_name("partial")
        shutil.rmtree(partial, ignore_errors=True)
        if row.series == DEFAULT:
            with contextlib.redirect_stdout(sys.stderr):
                mlx_lm.convert(str(_source(row.model)), partial, quantize=True, q_bits=row.bits)
        elif row.series == LLAMA_CPP:
            with NumPyProducts():
                self._llama_cpp.make(row, self._matching_windows(row), partial)
        else:
            windows = folder.with_name("windows.npy")
            np.save(windows, self._matching_windows(row))
            script, method = (
                Path(__file__).with_name("mlx_lm_peer.py"),
                row.series.split("-")[-1],
            )
            _run_python(script, method, _source(row.model), partial, windows)
        partial.rename(folder)

    def score(self, row: Row, folder: Path, kind: str) -> Figures:
        text = self._text if kind == PROSE else self._written_text(row.model, kind)
        with NumPyProducts():
            reference = judge.reference_of(
                MODELS[row.model], text, _WINDOWS[kind], WINDOW_TOKENS, self._work / "references"
            )
            if row.series == LLAMA_CPP:
                return self._llama_cpp.score(folder, reference)
            score = reference.score(folder)
        figures = (score.bits_per_weight, score.kl, score.perplexity, score.top1)
        return Figures(*figures, reference.perplexity)

    def note(self, row: Row, folder: Path) -> str:
        if row.series == LLAMA_CPP:
            return self._llama_cpp.types_in(folder)
        if row.budget:
            return ""
        layers = json.loads((folder / "config.json").read_bytes())["quantization"]
        return "; ".join(
            f"{name.split('.')[-1]} at {layer['bits']} bits in groups of {layer['group_size']}"
            for name, layer in layers.items()
            if isinstance(layer, dict) and (layer["bits"], layer["group_size"]) != (row.bits, 64)
        )

    def _convert(self, row: Row, folder: Path) -> None:
        options = ["--method", row.series.removeprefix("mlxq-"), "-o", folder]
        options += ["--bpw", row.budget] if row.budget else ["--bits", row.bits, "--uniform"]
        if row.matching_tokens:
            options += ["--calibration", self._calibration]
            options += ["--calibration-tokens", row.matching_tokens]
        _run_python("-m", "mlxq", "convert", MODELS[row.model], *options)

    def _matching_windows(self, row: Row) -> np.ndarray:
        """The tokens that `mlxq convert --calibration` would fit on."""
        source = _source(row.model)
        tokenizer = load_folder_tokenizer(source, json.loads((source / "config.json").read_bytes()))
        file, tokens = self._calibration, row.matching_tokens
        windows = calibration_windows(
            tokenizer, read_user_file(file, tokens), tokens, WINDOW_TOKENS, Listener()
        )
        if windows.size < tokens:
            raise SystemExit(f"{file} has fewer than the {tokens:,} tokens that {row.name} takes.")
        return windows

    def _written_text(self, model: str, kind: str) -> Path:
        file = self._work / model / f"{kind}.txt"
        if not file.exists():
            text = chat_text(MODELS[model], self._work) if kind == CHAT else code_text()
            write_atomically(file, text.encode())
        return file

    @functools.cached_property
    def _llama_cpp(self) -> Any:
        from benchmarks.quality.gguf_rows import (
            LlamaCppPeer,  # the other rows run without llama.cpp
        )

        return LlamaCppPeer(_source(self._main), self._work / self._main / "llama.cpp")


@functools.cache
def _source(model: str) -> Path:
    files = ["model.safetensors", "config.json", "generation_config.json", "tokenizer*.json"]
    return Path(snapshot_download(MODELS[model], allow_patterns=files))


def _run_python(*arguments: object) -> None:
    command = [sys.executable, *map(str, arguments)]
    if subprocess.run(command, stdout=sys.stderr, check=False).returncode:
        raise SystemExit(f"This failed: {' '.join(command)}")
