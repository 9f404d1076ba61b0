"""Which code does the arithmetic on this machine."""

from typing import TYPE_CHECKING, Any

import mlx.core as mx
import numpy as np
from numpy.typing import NDArray

from mlxq.arrays import Floats, widen
from mlxq.cpu import fallback_kernels
from mlxq.cpu.threads import thread_count

if TYPE_CHECKING:
    from mlxq.cpu import _kernels as kernels
else:
    try:
        from mlxq.cpu import _kernels as kernels

        kernels.configure(0, thread_count())
    except ImportError:
        kernels = fallback_kernels

__all__ = ["dequantize", "describe", "is_native", "kernels", "on_cpu"]


def on_cpu() -> bool:
    return bool(mx.default_device() == mx.cpu)


def is_native() -> bool:
    return kernels is not fallback_kernels


def describe() -> str:
    """The back end in a few words, for people to read."""
    if not on_cpu():
        return "Metal" if mx.metal.is_available() else "CUDA"
    if not is_native():
        return "CPU, NumPy (slow: the C kernels are not built; install a C compiler and reinstall)"
    instructions, threads = kernels.settings()
    return f"CPU, native {instructions} kernels, {threads} thread{'s' * (threads > 1)}"


def dequantize(
    words: NDArray[Any],
    scales: NDArray[Any],
    biases: NDArray[Any],
    bits: int,
    out: Floats | None = None,
) -> Floats:
    """Return the float32 values of an affine layer's tensors, as `view` gives them."""
    columns = words.shape[-1] * 32 // bits
    out = np.empty((*words.shape[:-1], columns), np.float32) if out is None else out
    words, scales, biases = map(np.ascontiguousarray, (words, widen(scales), widen(biases)))
    with np.errstate(all="ignore"):  # NaN and infinity are refused later, by name
        kernels.dequantize(words, scales, biases, bits, columns // scales.shape[-1], out)
    return out
