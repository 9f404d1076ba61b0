"""llama.cpp's speed, on one sequence and on a batch.

llama-cpp-python must be compiled on this machine: a generic build is several times slower.
"""

import time
from collections.abc import Sequence
from pathlib import Path

import llama_cpp
import numpy as np

_POSITIONS = 256  # of each sequence


class LlamaCpp:
    """Times the model's steps alone, with no sampling. Rates are in tokens a second."""

    def __init__(self, file: Path, threads: int, flash_attention: bool) -> None:
        self._model = llama_cpp.Llama(
            str(file),
            n_ctx=512,
            n_threads=threads,
            n_threads_batch=threads,
            flash_attn=flash_attention,
            verbose=False,
        )

    def prefill(self, prompt: Sequence[int]) -> float:
        self._model.reset()
        return self._rate([prompt])

    def decode(self, tokens: Sequence[int]) -> float:
        self._model.reset()
        return self._rate([[token] for token in tokens])

    def _rate(self, batches: Sequence[Sequence[int]]) -> float:
        start = time.perf_counter()
        for batch in batches:
            self._model.eval(batch)
        return sum(map(len, batches)) / (time.perf_counter() - start)


class LlamaCppBatches:
    """Decodes several sequences greedily in one batch, as llama.cpp's server does."""

    def __init__(self, file: Path, threads: int, sequences: int) -> None:
        self._loaded = llama_cpp.Llama(str(file), n_ctx=32, verbose=False)
        settings = llama_cpp.llama_context_default_params()
        settings.n_ctx, settings.n_seq_max = _POSITIONS * sequences, sequences
        settings.n_threads = settings.n_threads_batch = threads
        self._context = llama_cpp.llama_init_from_model(self._loaded.model, settings)
        self._batch = llama_cpp.llama_batch_init(_POSITIONS * sequences, 0, 1)

    def rate(self, prompts: Sequence[Sequence[int]], tokens: int) -> float:
        """Return the tokens a second of an answer to each prompt, with the prompts' own time."""
        start = time.perf_counter()
        llama_cpp.llama_memory_clear(llama_cpp.llama_get_memory(self._context), False)
        fresh, held = [list(prompt) for prompt in prompts], [0] * len(prompts)
        for _ in range(tokens):
            following = self._step(fresh, held)
            held = [count + len(each) for count, each in zip(held, fresh, strict=True)]
            fresh = [[token] for token in following]
        return len(prompts) * tokens / (time.perf_counter() - start)

    def _step(self, fresh: list[list[int]], held: list[int]) -> list[int]:
        batch, row, last_rows = self._batch, 0, []
        for sequence, tokens in enumerate(fresh):
            for place, token in enumerate(tokens):
                batch.token[row], batch.pos[row] = token, held[sequence] + place
                batch.n_seq_id[row], batch.seq_id[row][0] = 1, sequence
                batch.logits[row] = place == len(tokens) - 1
                row += 1
            last_rows.append(row - 1)
        batch.n_tokens = row
        if llama_cpp.llama_decode(self._context, batch):
            raise RuntimeError("llama.cpp could not run the batch.")
        logits = (llama_cpp.llama_get_logits_ith(self._context, each) for each in last_rows)
        size = (self._loaded.n_vocab(),)
        return [int(np.ctypeslib.as_array(each, size).argmax()) for each in logits]
