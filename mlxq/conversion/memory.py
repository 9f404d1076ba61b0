"""How much memory a conversion takes: it follows the largest tensor and the calibration text."""

import math
import os
import resource
import sys
from collections.abc import Iterator
from contextlib import contextmanager

import mlx.core as mx

from mlxq.conversion.recipe import Recipe
from mlxq.listener import Listener
from mlxq.network.streaming import StreamedNetwork
from mlxq.sizes import format_size
from mlxq.text.windows import Windows

_PROGRAM_BYTES = 400 * 10**6  # Python, the libraries and the tokenizer
_LEAST_CACHE, _MOST_CACHE = 2**27, 2**30


def peak_bytes(streamed: StreamedNetwork, recipe: Recipe, windows: Windows | None) -> int:
    """An estimate, with factors fitted to the runs in docs/benchmarks.md."""
    largest = 4 * max(tensor.size for tensor in streamed.network.weights.values())
    shapes = _block_shapes(streamed)
    block = 3 * 4 * max(map(math.prod, shapes)) + 4 * _activation_bytes(streamed, recipe, windows)
    if recipe.method == "gptq":
        block += 7 * 4 * max(shape[-1] for shape in shapes) ** 2
    return _PROGRAM_BYTES + cache_bytes(streamed, recipe, windows) + max(block, 3 * largest)


def peak_bytes_so_far() -> int:
    """What this process has needed. A budget's backward pass is too varied to estimate."""
    unit = 1 if sys.platform == "darwin" else 1024
    resident = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit
    return max(resident, _PROGRAM_BYTES + mx.get_peak_memory())  # Metal's may not be resident


def cache_bytes(streamed: StreamedNetwork, recipe: Recipe, windows: Windows | None) -> int:
    """Room for MLX to reuse its buffers from one layer to the next."""
    return min(max(4 * _activation_bytes(streamed, recipe, windows), _LEAST_CACHE), _MOST_CACHE)


def _block_shapes(streamed: StreamedNetwork) -> list[tuple[int, ...]]:
    layers = streamed.layers.values()
    inner = (each for each in layers if each.kind != "embedding" and each.name != streamed.head)
    return [layer.shape for layer in inner] or [(1, 1)]


def _activation_bytes(streamed: StreamedNetwork, recipe: Recipe, windows: Windows | None) -> int:
    """Of the widest array that the calibration pass makes."""
    copies = 2 if recipe.method == "gptq" else 1
    return 0 if windows is None else 4 * copies * windows.size * streamed.wiring.widest


def warn_if_short_of_memory(needed: int, listener: Listener) -> None:
    """Beforehand, as the system may end a process that runs out with no word."""
    installed = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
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
