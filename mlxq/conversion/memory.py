"""How much memory a conversion takes: it follows the largest tensor and the calibration text."""

import math
from collections.abc import Iterator
from contextlib import contextmanager

import mlx.core as mx

from mlxq.conversion.job import Job

_PROGRAM_BYTES = 400 * 10**6  # Python, the libraries and the tokenizer
_CACHE_BYTES = 2**28


def peak_bytes(job: Job) -> int:
    """An estimate, with factors fitted to the runs in docs/benchmarks.md."""
    layers = job.streamed.layers
    largest = 4 * max(tensor.size for tensor in job.plan.network.weights.values())
    if job.windows is None:
        return _PROGRAM_BYTES + _CACHE_BYTES + 3 * largest
    inner = [layer.shape for name, layer in layers.items() if name != job.streamed.head]
    inner = [shape for shape in inner if math.prod(shape) * 4 < largest] or [(1, 1)]
    width, columns = max(max(shape[-2:]) for shape in inner), max(shape[-1] for shape in inner)
    batch = 4 * 4 * job.windows.size * width
    if job.request.recipe.method == "gptq":
        batch = 2 * batch + 7 * 4 * columns**2
    block = batch + 3 * 4 * max(map(math.prod, inner))
    return _PROGRAM_BYTES + _CACHE_BYTES + max(block, 3 * largest)


@contextmanager
def bounded_cache() -> Iterator[None]:
    """MLX keeps freed buffers for reuse: by default too few on a CPU, and all it can on Metal."""
    before = mx.set_cache_limit(_CACHE_BYTES)
    try:
        yield
    finally:
        mx.set_cache_limit(before)
        mx.clear_cache()
