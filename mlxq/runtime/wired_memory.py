"""Keeping a model's weights resident on a Mac while it generates."""

import contextlib
from collections.abc import Iterator
from typing import Any

import mlx.core as mx

from mlxq.formatting.sizes import format_size
from mlxq.listener import Listener
from mlxq.patches import ProcessWide


@contextlib.contextmanager
def wired_memory(listener: Listener) -> Iterator[None]:
    """Keep the model's buffers resident on a Mac, which would else page them between steps."""
    recommended: Any = mx.device_info().get("max_recommended_working_set_size")
    if recommended is None:
        yield
        return
    if mx.get_active_memory() > 0.9 * recommended:
        listener.warn(
            f"The model takes {format_size(mx.get_active_memory())} of the "
            f"{format_size(recommended)} that macOS gives the GPU, so it may run slowly."
        )
    with _wired:
        yield


@ProcessWide
def _wired() -> Iterator[None]:
    previous = mx.set_wired_limit(int(mx.device_info()["max_recommended_working_set_size"]))
    yield
    mx.synchronize()  # the limit must not change under a step that is still queued
    mx.set_wired_limit(previous)
