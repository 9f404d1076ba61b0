"""A layer's inputs, [tokens, channels], made hard for a method with error feedback."""

import numpy as np


def normal(seed, *shape):
    return np.random.default_rng(seed).normal(size=shape).astype(np.float32)


HARD_INPUTS = {
    "dead channels": lambda x: x * (np.arange(x.shape[1]) % 3 > 0).astype(np.float32),
    "repeated channels": lambda x: np.tile(x[:, :8], x.shape[1] // 8),
    "a large mean": lambda x: x + 1000,
    "no signal": lambda x: x * 0,
    "huge values": lambda x: x * 1e15,
    "tiny values": lambda x: x * 1e-15,
    "unrelated channels": lambda x: normal(len(x), *x.shape),
}
