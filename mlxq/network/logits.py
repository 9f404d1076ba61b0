"""Logits, of which only a few rows fit in memory at a time."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from mlxq.device import array_values


def row_chunks(count: int, vocabulary: int) -> Iterator[slice]:
    """Yield the rows whose logits are held together. The head is read again for each chunk."""
    step = max(1, array_values() // vocabulary)
    for start in range(0, count, step):
        yield slice(start, min(start + step, count))


def log_probabilities(logits: Any, xp: Any = np) -> Any:
    """Return the log-softmax over the last axis. `xp` is the array's library, NumPy or MLX."""
    # A masked token's -inf would make the KL NaN.
    shifted = xp.maximum(logits - logits.max(axis=-1, keepdims=True), -1e4)
    return shifted - xp.log(xp.exp(shifted).sum(axis=-1, keepdims=True))
