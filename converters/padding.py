"""MLP units that are added so that a group divides the width."""

import mlx.core as mx

from mlxq.tensors.checkpoint import LazyTensor

UNPADDED_WIDTH = "mlxq_unpadded_intermediate_size"  # in the config, where the MLP was padded


def resized_mlp(name: str, tensor: LazyTensor, units: int) -> LazyTensor:
    """An MLP's matrix cut or padded to `units`. Added units are zero, so they change nothing."""
    if ".mlp." not in name or len(tensor.shape) != 2:
        return tensor
    had_rows, had_columns = tensor.shape
    rows, columns = (had_rows, units) if "down_proj" in name else (units, had_columns)
    if (rows, columns) == tensor.shape:
        return tensor
    padding = [(0, max(rows - had_rows, 0)), (0, max(columns - had_columns, 0))]
    return tensor.then(lambda weight: mx.pad(weight, padding)[:rows, :columns], (rows, columns))
