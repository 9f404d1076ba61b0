"""Holds a GPU's logits to those that the CPU computes from the same folder."""

from dataclasses import dataclass
from pathlib import Path

import mlx.core as mx
import numpy as np
from scipy.special import log_softmax

from mlxq.arrays import Floats, floats
from mlxq.runtime.loading import load
from mlxq.runtime.model import LoadedModel

_TOKENS = 32
_SINGLE_STEPS = 8  # of those: decoding has kernels of its own
_MOST_KL = 0.05  # 16-bit activations alone should stay well below this


@dataclass(frozen=True)
class CpuCheck:
    tokens: int
    kl: float | None  # the mean KL(CPU || GPU); None if a logit is not finite
    top1: float
    agrees: bool


def sample_logits(model: LoadedModel, prompt: list[int]) -> Floats:
    """Return [tokens, vocabulary] for the start of `prompt`, read at once and then one by one."""
    tokens, context = prompt[:_TOKENS], model.new_context()
    together = max(1, len(tokens) - _SINGLE_STEPS)
    steps = [tokens[:together], *([token] for token in tokens[together:])]
    try:
        return np.concatenate([floats(context.run(step))[0] for step in steps])
    except RuntimeError as error:  # a GPU reports a lack of memory when a result is read
        raise context.failure(error) from error


def check_on_cpu(
    logits: Floats, folder: Path, prompt: list[int], kv_bits: int | None, trust_remote_code: bool
) -> CpuCheck:
    """Load `folder` on the CPU, and compare its `sample_logits` with these."""
    with mx.stream(mx.cpu):
        model = load(folder, kv_bits=kv_bits, trust_remote_code=trust_remote_code)
        expected = sample_logits(model, prompt)
    top1 = float(np.mean(logits.argmax(axis=1) == expected.argmax(axis=1)))
    if not (np.isfinite(logits).all() and np.isfinite(expected).all()):
        return CpuCheck(len(logits), None, top1, agrees=False)
    p, q = (log_softmax(each.astype(np.float64), axis=1) for each in (expected, logits))
    kl = float((np.exp(p) * (p - q)).sum(axis=1).mean())
    return CpuCheck(len(logits), kl, top1, agrees=kl <= _MOST_KL)
