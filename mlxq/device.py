"""Large products, and the limits of the device that computes them.

A GPU's are MLX's. A CPU's are NumPy's, as MLX's Linux wheel has only a reference BLAS.
"""

import os
from collections.abc import Iterator
from contextlib import contextmanager

import mlx.core as mx

from mlxq.arrays import Floats, floats, in_mlx, view
from mlxq.cpu import matmul as blas
from mlxq.cpu.backend import on_cpu
from mlxq.errors import system_faults
from mlxq.patches import ProcessWide

CACHE_BYTES = 2**28  # of freed buffers: by default MLX keeps too few on a CPU, and all on Metal
LONGEST_PRODUCT = 2 * 10**11  # operations in one command; macOS ends GPU work that runs long
WORTH_A_GPU = 2**25  # operations; fewer are done before a GPU has started
_ARRAY_VALUES = 2**26
_ARRAYS_IN_WORKING_SET = 24


def matmul(a: mx.array, b: mx.array) -> mx.array:
    """Return a [m, k] @ b [k, n], which the device has started on."""
    if on_cpu():
        fast = blas.matmul(a, b)
        return _started(a @ b if fast is None else fast)
    if 2 * a.size * b.shape[1] <= LONGEST_PRODUCT:
        return _started(a @ b)
    if len(a) >= b.shape[1]:
        return _started(mx.concatenate([matmul(half, b) for half in _halves(a)]))
    return _started(mx.concatenate([matmul(a, half.T) for half in _halves(b.T)], axis=1))


def product(a: Floats, b: Floats) -> Floats:
    """Return a [m, k] @ b [k, n], for arrays that NumPy holds."""
    if on_cpu() or 2 * a.size * b.shape[1] < WORTH_A_GPU:
        return a @ b
    return floats(matmul(_operand(a), _operand(b)))


def working_set() -> int:
    """Return the bytes that the device can use. A Mac's GPU gets about two thirds of its memory."""
    installed = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    return int(mx.device_info().get("max_recommended_working_set_size", installed))


def largest_buffer() -> int:
    """Return the bytes of the largest array that the device can make."""
    return int(mx.device_info().get("max_buffer_length", working_set()))


def array_values() -> int:
    """Return how many float32 values a batch's activations or logits may have in one array."""
    return min(_ARRAY_VALUES, largest_buffer() // 4, working_set() // 4 // _ARRAYS_IN_WORKING_SET)


@ProcessWide
def _bounded_cache() -> Iterator[None]:
    before = mx.set_cache_limit(CACHE_BYTES)
    yield
    mx.set_cache_limit(before)


@contextmanager
def random_state_kept() -> Iterator[None]:
    """Put back MLX's random state, from which a model's class draws its unused weights."""
    high, low = view(mx.random.state[0]).tolist()  # type: ignore[index]
    try:
        yield
    finally:
        mx.random.seed(high << 32 | low)


@contextmanager
def full_precision() -> Iterator[None]:
    """Compute with true float32 products and a bounded cache, and report the device's faults."""
    # Metal's fused gradient of attention knows no sinks, which gpt-oss has.
    settings = mx.config.scoped_update(MLX_ENABLE_TF32=0, MLX_SDPA_VJP_FALLBACK=1)
    try:
        with system_faults(), _bounded_cache, settings:
            yield
    finally:
        mx.clear_cache()


def _started(array: mx.array) -> mx.array:
    (mx.eval if on_cpu() else mx.async_eval)(array)
    return array


def _halves(array: mx.array) -> tuple[mx.array, mx.array]:
    return array[: len(array) // 2], array[len(array) // 2 :]


def _operand(matrix: Floats) -> mx.array:
    """Return the matrix in MLX, copied in the order in which it lies."""
    return in_mlx(matrix.T).T if matrix.strides[0] < matrix.strides[1] else in_mlx(matrix)
