"""One weight with a LoRA or DoRA update added as it is loaded."""

from dataclasses import replace

import mlx.core as mx
import numpy as np
from numpy.typing import NDArray

from mlxq.arrays import floats
from mlxq.errors import DamagedModel, MlxqError
from mlxq.tensors.checkpoint import ALL, LazyTensor
from mlxq.tensors.ops import extents_of


def updated(
    layer: str,
    weight: LazyTensor,
    left: LazyTensor,
    right: LazyTensor,
    scale: float,
    lengths: LazyTensor | None = None,
) -> LazyTensor:
    """weight + scale x left @ right, in the weight's type. DoRA then gives each row its length.

    weight is [..., rows, columns], left [..., rows, rank], right [..., rank, columns].
    """
    parts = [weight, left, right, *([lengths] if lengths else [])]
    if not (
        len(weight.shape) == len(left.shape) == len(right.shape) >= 2
        and left.shape[:-1] == weight.shape[:-1]
        and right.shape == (*weight.shape[:-2], left.shape[-1], weight.shape[-1])
        and (lengths is None or lengths.shape == weight.shape[:-1])
        and all(mx.issubdtype(part.dtype, mx.floating) for part in parts)
    ):
        raise MlxqError(
            f"{left.file}: the update of {layer}, {list(left.shape)} x {list(right.shape)}, does "
            f"not fit its weight, {list(weight.shape)}. Was the adapter trained on this model?"
        )

    def finite(part: LazyTensor, rows: slice) -> NDArray[np.float32]:
        values = floats(part.read(rows))
        if not np.isfinite(values).all():
            raise DamagedModel(
                f"{part.file}: {layer} holds NaN or infinity. Its training diverged."
            )
        return values

    def read(rows: slice) -> mx.array:
        matrices = rows if len(weight.shape) > 2 else ALL
        with np.errstate(all="ignore"):  # an overflow is refused later, as any infinity is
            merged = (np.float32(scale) * finite(left, rows)) @ finite(right, matrices)
            merged += finite(weight, rows)
            if lengths:
                norms = np.maximum(np.linalg.norm(merged, axis=-1), np.finfo(np.float32).tiny)
                merged *= (finite(lengths, rows) / norms)[..., None]
        return mx.array(merged).astype(weight.dtype)

    return replace(weight, read=read, extents=extents_of(parts))
