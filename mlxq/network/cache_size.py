"""How much generation keeps of the tokens that it has read."""

from typing import Any

import mlx.core as mx
import numpy as np
from mlx.utils import tree_flatten
from mlx_lm.models.cache import make_prompt_cache

from mlxq.network.layers import Call
from mlxq.network.streaming import StreamedNetwork


def cache_bytes(streamed: StreamedNetwork, tokens: int, dtype: mx.Dtype) -> int:
    """Return the size of the model's own cache after `tokens` tokens, from its shapes after two."""
    caches = make_prompt_cache(streamed.network.model)
    streamed.forward(np.zeros((1, 2), np.int32), Call.zeros, inputs={"cache": caches})

    def size(cache: Any) -> int:
        if hasattr(cache, "caches"):
            return sum(map(size, cache.caches))
        if not hasattr(cache, "keys"):  # a recurrent state, which is float32 and does not grow
            states = dict(tree_flatten(cache.state)).values()
            return sum(a.nbytes for a in states if isinstance(a, mx.array))
        window = getattr(cache, "max_size", None) or getattr(cache, "chunk_size", None) or tokens
        held = (each for each in (cache.keys, cache.values) if each is not None)
        return int(sum(a.size // a.shape[2] for a in held) * min(tokens, window) * dtype.size)

    return sum(map(size, caches))
