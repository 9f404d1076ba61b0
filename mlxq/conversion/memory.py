"""How much memory a conversion takes: it follows the largest tensor and the calibration text."""

import math
import os
from collections.abc import Iterator
from contextlib import contextmanager

import mlx.core as mx

from mlxq.conversion.job import Job
from mlxq.listener import Listener
from mlxq.sizes import format_size

_PROGRAM_BYTES = 400 * 10**6  # Python, the libraries and the tokenizer
_LEAST_CACHE, _MOST_CACHE = 2**27, 2**30


def peak_bytes(job: Job) -> int:
    """An estimate, with factors fitted to the runs in docs/benchmarks.md."""
    largest = 4 * max(tensor.size for tensor in job.plan.network.weights.values())
    shapes = _block_shapes(job)
    block = 3 * 4 * max(map(math.prod, shapes)) + 4 * _activation_bytes(job)
    if job.request.recipe.method == "gptq":
        block += 7 * 4 * max(shape[-1] for shape in shapes) ** 2
    return _PROGRAM_BYTES + cache_bytes(job) + max(block, 3 * largest)


def cache_bytes(job: Job) -> int:
    """Room for MLX to reuse its buffers from one layer to the next."""
    return min(max(4 * _activation_bytes(job), _LEAST_CACHE), _MOST_CACHE)


def _block_shapes(job: Job) -> list[tuple[int, ...]]:
    layers = job.streamed.layers.values()
    inner = (each for each in layers if each.kind != "embedding" and each.name != job.streamed.head)
    return [layer.shape for layer in inner] or [(1, 1)]


def _activation_bytes(job: Job) -> int:
    """Of the widest array that the calibration pass makes."""
    copies = 2 if job.request.recipe.method == "gptq" else 1
    tokens = 0 if job.windows is None else job.windows.size
    return 4 * copies * tokens * max(max(shape[-2:]) for shape in _block_shapes(job))


def warn_if_short_of_memory(job: Job, listener: Listener) -> None:
    """Beforehand, as the system may end a process that runs out with no word."""
    needed, installed = peak_bytes(job), os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    if needed > installed:
        listener.warn(
            f"This needs about {format_size(needed)} of memory, and the machine has "
            f"{format_size(installed)}. Fewer --calibration-tokens or --method rtn need less."
        )


@contextmanager
def bounded_cache(size: int = _LEAST_CACHE) -> Iterator[None]:
    """MLX keeps freed buffers for reuse: by default too few on a CPU, and all it can on Metal."""
    before = mx.set_cache_limit(size)
    try:
        yield
    finally:
        mx.set_cache_limit(before)
        mx.clear_cache()
