"""The float types that scales and biases are kept in, as float32 values."""

from typing import Literal

import ml_dtypes
import numpy as np

from mlxq.arrays import Floats

Storage = Literal["float32", "float16", "bfloat16"]
STORAGES: tuple[Storage, ...] = ("float32", "float16", "bfloat16")  # in the order of grid.h
FLOAT16_MAX = 65504.0


def stored(values: Floats, storage: Storage) -> Floats:
    """The nearest finite values of the stored type."""
    if storage == "float16":
        return values.clip(-FLOAT16_MAX, FLOAT16_MAX).astype(np.float16).astype(np.float32)
    if storage == "bfloat16":
        return values.astype(ml_dtypes.bfloat16).astype(np.float32)
    return values
