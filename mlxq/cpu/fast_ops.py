"""Puts fast stand-ins in the place of MLX's slow CPU ops, for one thread and one `with` block."""

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from functools import lru_cache, partial

import mlx.core as mx
import mlx.nn as nn
from mlx.nn.layers import activations

from mlxq.cpu import matmul, ops
from mlxq.cpu.backend import on_cpu
from mlxq.cpu.fallback_kernels import GELU, GELU_TANH, SILU
from mlxq.patches import ProcessWide, StandIn, patched, unpatched


@ProcessWide
def no_compiler() -> Iterator[None]:
    """Turn mx.compile off. On a CPU it runs a C++ compiler, which is slow and may be absent."""
    mx.disable_compile()  # MLX has no switch for one thread; the results of others do not change
    yield
    if "MLX_DISABLE_COMPILE" not in os.environ:
        mx.enable_compile()


@contextmanager
def fast_ops() -> Iterator[None]:
    """On a CPU, run norms, rope, attention, activations and float products outside MLX.

    The stand-ins evaluate their inputs at once and have no gradients. On a GPU nothing changes.
    """
    if not on_cpu():
        yield
        return
    with no_compiler, patched(*_stand_ins(len(sys.modules))):
        yield


@lru_cache(maxsize=1)
def _stand_ins(modules_loaded: int) -> list[tuple[object, str, StandIn]]:
    """The argument only renews the cache, so that newly imported models are covered."""
    silu = partial(ops.activate, SILU)
    places: list[tuple[object, str, StandIn]] = [
        (mx.fast, "rms_norm", ops.rms_norm),
        (mx.fast, "layer_norm", ops.layer_norm),
        (mx.fast, "rope", ops.rope),
        (mx.fast, "scaled_dot_product_attention", ops.attention),
        (mx, "tanh", ops.tanh),
        (mx, "matmul", matmul.matmul),
        (mx.array, "__matmul__", matmul.matmul),
        (mx, "addmm", matmul.addmm),
        (mx, "conv2d", matmul.patch_convolution),
        (mx, "gather_mm", matmul.gather_mm),
        (mx, "quantized_matmul", matmul.quantized_matmul),
        (nn.SiLU, "__call__", lambda _, x: silu(x)),
    ]
    for name, kind in (("silu", SILU), ("gelu", GELU), ("gelu_approx", GELU_TANH)):
        places += [(owner, name, partial(ops.activate, kind)) for owner in (nn, activations)]
    return places + [(module, "swiglu", ops.swiglu) for module in _importers_of_swiglu()]


def _importers_of_swiglu() -> list[object]:
    """Return the modules that import mlx-lm's swiglu by name, and not those with their own."""
    home = sys.modules.get("mlx_lm.models.activations")
    if home is None:
        return []
    return [
        module
        for name, module in list(sys.modules.items())
        if name.startswith(("mlx_lm.models.", "mlxq.models."))
        and module is not home
        and unpatched(getattr(module, "swiglu", None)) is home.swiglu
    ]
