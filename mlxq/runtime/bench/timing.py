"""The one way that `mlxq bench` times a generator of tokens, mlxq's or stock mlx-lm's."""

import re
import statistics
import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path

import mlx.core as mx

_TRIALS = 5
_ENOUGH_SECONDS = 10  # no further trial starts after this
_WARM_UP_TOKENS = 4

Generate = Callable[[list[int], int], Iterable[object]]  # (prompt, count) -> an item for each token


@dataclass(frozen=True)
class Speed:
    prefill_tps: float
    decode_tps: float
    first_token_seconds: float
    peak_memory_bytes: int


def measure(generate: Generate, prompt: list[int], count: int) -> Speed:
    """The medians of a few trials after a warm-up. `count` is at least 2."""
    _trial(generate, prompt[:_WARM_UP_TOKENS], 2)
    trials: list[tuple[float, float]] = []
    while len(trials) < _TRIALS and sum(map(sum, trials)) < _ENOUGH_SECONDS:
        trials.append(_trial(generate, prompt, count))
    to_first, to_last = map(statistics.median, zip(*trials, strict=True))
    return Speed(len(prompt) / to_first, (count - 1) / to_last, to_first, _peak_memory())


def _trial(generate: Generate, prompt: list[int], count: int) -> tuple[float, float]:
    """The seconds to the first token, and from that to the last."""
    started = time.perf_counter()
    arrivals = [time.perf_counter() for _ in generate(prompt, count)]
    return arrivals[0] - started, arrivals[count - 1] - arrivals[0]


def _peak_memory() -> int:
    """The whole process's on Linux, where kernels allocate outside MLX; else MLX's own count."""
    status = Path("/proc/self/status")  # getrusage would count the parent process's peak too
    if mx.default_device() == mx.cpu and status.exists():
        peak = re.search(r"VmHWM:\s*(\d+) kB", status.read_text())
        if peak:
            return int(peak[1]) * 1024
    return int(mx.get_peak_memory())
