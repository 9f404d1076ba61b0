"""Generation on this CPU, beside llama.cpp and stock mlx-lm in the same run.

mlxq is timed through its generation loop, with sampling and text. llama.cpp runs on as many
threads, with flash attention on and off, and the faster counts. Rounds alternate between the
contenders, as other work on a host moves their rates.
"""

import statistics
import time
from collections.abc import Callable
from functools import partial

import mlx.core as mx
import numpy as np
from mlx_lm.generate import generate_step
from mlx_lm.models.cache import make_prompt_cache
from mlx_lm.utils import load_model
from scipy.special import log_softmax

from benchmarks.llama_cpp_peer.timing import LlamaCpp
from benchmarks.work import Figures, Work
from mlxq.cpu.threads import thread_count
from mlxq.listener import Listener
from mlxq.runtime.generation import Generation
from mlxq.runtime.loading import load
from mlxq.runtime.model import LoadedModel
from mlxq.runtime.options import GenerationOptions
from mlxq.runtime.prompts import Prompt
from mlxq.text.scoring import scoring_text

PROMPT, ANSWER, STOCK_ANSWER = 256, 128, 6  # tokens
ROUNDS = 3


def measure(work: Work, model: str) -> Figures:
    mx.set_default_device(mx.cpu)
    ours, file = load(work.path(model, "default")), work.path(model, "Q4_0.gguf")
    peers = [LlamaCpp(file, thread_count(), flash) for flash in (False, True)]
    text = _sample_text(ours)
    prefill, *peer_prefills = _medians(
        lambda: _generated(ours, text, 1).prefill_tps,
        *(partial(peer.prefill, text) for peer in peers),
    )
    decode, *peer_decodes = _medians(
        lambda: _generated(ours, text[:1], ANSWER).decode_tps,
        *(partial(peer.decode, text[:ANSWER]) for peer in peers),
    )
    steps = generate_step(mx.array(text[:1]), load_model(ours.path)[0], max_tokens=STOCK_ANSWER)
    # mlx-lm works a step ahead, so the gaps at either end are not whole steps.
    gaps = np.diff([time.perf_counter() for _ in steps])[1:-1]
    return {
        "prefill": prefill,
        "llama.cpp prefill": max(peer_prefills),
        "decode": decode,
        "llama.cpp decode": max(peer_decodes),
        "mlx-lm decode": 1 / gaps.mean(),
    }


def added_kl(work: Work, model: str) -> Figures:
    """Return the KL from stock mlx-lm in float32 to mlxq's kernels, on the same weights."""
    from benchmarks.judge import through_torch

    mx.set_default_device(mx.cpu)
    ours = load(work.path(model, "default"))
    stock, text = load_model(ours.path)[0], _sample_text(ours)
    stock.set_dtype(mx.float32)
    with through_torch():
        expected = log_softmax(np.array(stock(mx.array([text]))[0], np.float64), axis=1)
    cache, half = make_prompt_cache(ours.network), PROMPT // 2
    steps = [text[:half], *([token] for token in text[half:])]
    logits = [np.array(ours.network(mx.array([step]), cache=cache))[0] for step in steps]
    found = log_softmax(np.concatenate(logits, dtype=np.float64), axis=1)
    return {"kl": (np.exp(expected) * (expected - found)).sum(axis=1).mean()}


def _medians(*contenders: Callable[[], float]) -> list[float]:
    rounds = [[run() for run in contenders] for _ in range(ROUNDS)]
    return [statistics.median(rates) for rates in zip(*rounds, strict=True)]


def _generated(model: LoadedModel, prompt: list[int], count: int) -> Generation:
    """Continue the prompt for `count` tokens, past any end token."""
    options = GenerationOptions(max_tokens=count, lookup=False)
    generation = Generation(model, Prompt(prompt, frozenset()), options, Listener(), None)
    "".join(generation.pieces())
    return generation


def _sample_text(model: LoadedModel) -> list[int]:
    return scoring_text(model.tokenizer, None, 16, PROMPT).windows.ravel().tolist()[:PROMPT]
