"""Which code does the arithmetic on this machine."""

import mlx.core as mx

from mlxq.cpu import twins

kernels = twins


def on_cpu() -> bool:
    return bool(mx.default_device() == mx.cpu)


def describe() -> str:
    """The back end in a few words, for people to read."""
    if not on_cpu():
        return "Metal" if mx.metal.is_available() else "CUDA"
    return "CPU, NumPy (slow: the C kernels are not built; install a C compiler and reinstall)"
