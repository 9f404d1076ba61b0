"""Refuses a source whose logits are constant, as any copy of it would score as perfect."""

import mlx.core as mx
import numpy as np

from mlxq.errors import DamagedModel
from mlxq.listener import Listener
from mlxq.models.layer_names import block_number
from mlxq.network.streaming import StreamedNetwork
from mlxq.network.wiring import norms_of
from mlxq.tensors.checkpoint import LazyTensor
from mlxq.tensors.chunks import float_chunks, take_rows

_SAMPLED_ROWS = 8


def refuse_constant_logits(streamed: StreamedNetwork, allowed: bool, listener: Listener) -> None:
    """Check what each token passes outside the blocks, which the residual stream goes around.

    That takes a few rows of two tables, so it holds for a conversion that never runs the model.
    """
    if (found := _dead_part(streamed)) is None:
        return
    weight = streamed.network.weights[f"{found}.weight"]
    fault = f"{weight.file}: the model's logits are constant, as nothing gets through {found}."
    if not allowed:
        raise DamagedModel(
            f"{fault} The checkpoint is damaged or untrained. --allow-zeros converts it anyway."
        )
    listener.warn(f"{fault} Its scores mean nothing.")


def _dead_part(streamed: StreamedNetwork) -> str | None:
    if (head := streamed.head) is None:
        return None
    width = streamed.weight(head).shape[-1]
    for name, norm in norms_of(streamed.network.model).items():
        is_outside = block_number(name) is None and "weight" in norm
        if is_outside and norm["weight"].shape == (width,) and _is_constant(norm(_varied(width))):
            return name
    tables = [name for name in streamed.order if streamed.layers[name].kind == "embedding"]
    for name in dict.fromkeys([*tables[:1], head]):
        if _has_equal_rows(streamed.weight(name)):
            return name
    return head if _is_constant(streamed.after_head(_varied(streamed.wiring.vocabulary))) else None


def _varied(width: int) -> mx.array:
    """Return two rows that differ in every place."""
    row = mx.linspace(1, 2, width)
    return mx.stack([row, -row])


def _is_constant(rows: mx.array) -> bool:
    return bool(mx.array_equal(rows[0], rows[1]).item())


def _has_equal_rows(table: LazyTensor) -> bool:
    some = take_rows(table, np.linspace(0, table.shape[0] - 1, _SAMPLED_ROWS).astype(int))
    return bool((some == some[0]).all()) and all((c == some[0]).all() for c in float_chunks(table))
