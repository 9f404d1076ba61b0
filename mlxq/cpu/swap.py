"""Puts fast stand-ins in the place of MLX's slow CPU ops, for the length of a `with` block."""

import os
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import lru_cache, partial
from typing import Any

import mlx.core as mx
import mlx.nn as nn
from mlx.nn.layers import activations

from mlxq.cpu import matmul, ops
from mlxq.cpu.backend import on_cpu
from mlxq.cpu.twins import GELU, GELU_TANH, SILU

StandIn = Callable[..., mx.array | None]


@dataclass(frozen=True)
class _Patch:
    owner: object
    name: str
    original: object
    replacement: object


class _Swap:
    """Patches are global, so nested and concurrent blocks share one set of them."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._blocks = 0
        self._applied: list[_Patch] = []

    def enter(self) -> None:
        with self._lock:
            if self._blocks == 0:
                self._applied = _patches(len(sys.modules))
                for patch in self._applied:
                    setattr(patch.owner, patch.name, patch.replacement)
                # On a CPU, mx.compile runs a C++ compiler, which is slow and may be absent.
                mx.disable_compile()
            self._blocks += 1

    def leave(self) -> None:
        with self._lock:
            self._blocks -= 1
            if self._blocks == 0:
                for patch in self._applied:
                    setattr(patch.owner, patch.name, patch.original)
                if "MLX_DISABLE_COMPILE" not in os.environ:
                    mx.enable_compile()


_swap = _Swap()


@contextmanager
def fast_ops() -> Iterator[None]:
    """On a CPU, run norms, rope, attention, activations and float products outside MLX.

    The stand-ins evaluate their inputs at once and have no gradients. On a GPU nothing changes.
    """
    if not on_cpu():
        yield
        return
    _swap.enter()
    try:
        yield
    finally:
        _swap.leave()


@lru_cache(maxsize=1)
def _patches(modules_loaded: int) -> list[_Patch]:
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
        (mx, "gather_mm", matmul.gather_mm),
        (mx, "quantized_matmul", matmul.quantized_matmul),
        (nn.SiLU, "__call__", lambda _, x: silu(x)),
    ]
    for name, kind in (("silu", SILU), ("gelu", GELU), ("gelu_approx", GELU_TANH)):
        places += [(owner, name, partial(ops.activate, kind)) for owner in (nn, activations)]
    places += [(module, "swiglu", ops.swiglu) for module in _importers_of_swiglu()]
    return [_patch(*place) for place in places]


def _importers_of_swiglu() -> list[object]:
    """Models import it by name. A few define another function of that name, which stays."""
    home = sys.modules.get("mlx_lm.models.activations")
    if home is None:
        return []
    return [
        module
        for name, module in list(sys.modules.items())
        if name.startswith(("mlx_lm.models.", "mlxq.models."))
        and module is not home  # or a model imported inside the block would keep the patch
        and getattr(module, "swiglu", None) is home.swiglu
    ]


def _patch(owner: object, name: str, stand_in: StandIn) -> _Patch:
    original = getattr(owner, name)

    def replacement(*arguments: Any, **keywords: Any) -> Any:
        result = stand_in(*arguments, **keywords)
        return original(*arguments, **keywords) if result is None else result

    return _Patch(owner, name, original, replacement)
