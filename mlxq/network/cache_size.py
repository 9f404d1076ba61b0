"""How much generation keeps of the tokens that it has read."""

from collections.abc import Callable, Iterator
from typing import Any

import mlx.core as mx
import numpy as np
from mlx.utils import tree_flatten
from mlx_lm.models.cache import make_prompt_cache

from mlxq.errors import MODEL_FAULTS, MlxqError
from mlxq.network.layers import Call
from mlxq.network.streaming import StreamedNetwork

CacheBytes = Callable[[int], int]  # after so many tokens


def cache_growth(streamed: StreamedNetwork, dtype: mx.Dtype) -> CacheBytes | None:
    """Return the size of the model's own KV cache at any length, from its shapes after two tokens.

    Return None for a class that cannot be run so.
    """
    try:
        caches = make_prompt_cache(streamed.network.model)
        streamed.forward(np.zeros((1, 2), np.int32), Call.zeros, inputs={"cache": caches})
        parts = [part for cache in caches for part in _parts(cache, dtype)]
    except (MlxqError, *MODEL_FAULTS):
        return None
    return lambda tokens: sum(size * min(tokens, window or tokens) for size, window in parts)


def _parts(cache: Any, dtype: mx.Dtype) -> Iterator[tuple[int, int | None]]:
    """Yield the bytes that a token takes in each part of a layer's cache, and its window."""
    if hasattr(cache, "caches"):
        for inner in cache.caches:
            yield from _parts(inner, dtype)
    elif hasattr(cache, "keys"):
        held = (each for each in (cache.keys, cache.values) if each is not None)
        window = getattr(cache, "max_size", None) or getattr(cache, "chunk_size", None)
        yield sum(a.size // a.shape[2] for a in held) * dtype.size, window
    else:  # a recurrent state, which is float32 and does not grow
        states = dict(tree_flatten(cache.state)).values()
        yield sum(a.nbytes for a in states if isinstance(a, mx.array)), 1
