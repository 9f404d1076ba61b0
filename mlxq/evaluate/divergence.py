"""How far one model's predictions are from another's: KL, top-1 agreement and perplexity."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from mlxq.errors import MlxqError
from mlxq.report.record import Quality

# A model's logits [rows, vocabulary], from MLX or NumPy, for some of the windows × length tokens.
Logits = Callable[[slice], Any]

_ROWS_AT_ONCE = 128  # with fewer, the head's matrix product waits on memory
_FEWEST_RUNS = 8


@dataclass(frozen=True)
class Divergence:
    """A model against its source. KL is KL(source || model), in nats per token."""

    kl: float
    kl_standard_error: float
    kl_median: float
    kl_p99: float
    top1: float
    perplexity: float
    source_perplexity: float
    tokens: int

    def quality(self) -> Quality:
        return Quality(
            kl=self.kl, kl_standard_error=self.kl_standard_error, top1=self.top1, tokens=self.tokens
        )


def measure_divergence(
    tokens: NDArray[np.int32],
    source: Logits,
    model: Logits,
    progress: Callable[[int], None] = lambda done: None,
) -> Divergence:
    """Score `tokens` [windows, length], holding only a few rows of logits at a time."""
    targets = np.roll(tokens, -1, axis=1).ravel()
    scores = np.empty((tokens.size, 4))
    for rows in row_chunks(tokens.size):
        ours, theirs = np.asarray(source(rows), np.float32), np.asarray(model(rows), np.float32)
        shared = min(ours.shape[1], theirs.shape[1])  # a vocabulary may be padded
        # Row by row, the dozen passes over each stay in cache.
        scores[rows] = list(map(_compare, ours[:, :shared], theirs[:, :shared], targets[rows]))
        progress(rows.stop)
    kl, agrees = scores[:, 0], scores[:, 1]
    # The last token of a window has no next token to predict.
    source_loss, loss = scores[:, 2:].reshape(*tokens.shape, 2)[:, :-1].mean(axis=(0, 1))
    return Divergence(
        kl=float(kl.mean()),
        kl_standard_error=_standard_error(kl, len(tokens)),
        kl_median=float(np.median(kl)),
        kl_p99=float(np.percentile(kl, 99)),
        top1=float(agrees.mean()),
        perplexity=math.exp(min(loss, 700)),
        source_perplexity=math.exp(min(source_loss, 700)),
        tokens=tokens.size,
    )


def log_probabilities(logits: NDArray[np.float32]) -> NDArray[np.float32]:
    """The log-softmax over the last axis."""
    peak = logits.max(axis=-1, keepdims=True)
    if not np.isfinite(peak).all():
        raise MlxqError("The model's outputs are NaN or infinite, so it cannot be scored.")
    shifted: NDArray[np.float32] = logits - peak
    np.maximum(shifted, -1e4, out=shifted)  # a masked token's -inf would make the KL NaN
    shifted -= np.log(np.exp(shifted).sum(axis=-1, keepdims=True))
    return shifted


def row_chunks(count: int) -> Iterator[slice]:
    """The rows whose logits are held together."""
    for start in range(0, count, _ROWS_AT_ONCE):
        yield slice(start, min(start + _ROWS_AT_ONCE, count))


def _compare(
    source: NDArray[np.float32], model: NDArray[np.float32], target: int
) -> tuple[float, float, float, float]:
    """One token's KL, whether the two agree, and each one's loss on `target`."""
    p, q = log_probabilities(source), log_probabilities(model)
    kl = max(0.0, float((np.exp(p) * (p - q)).sum()))
    return kl, float(p.argmax() == q.argmax()), -float(p[target]), -float(q[target])


def _standard_error(kl: NDArray[np.float64], windows: int) -> float:
    """From the means of whole windows, or of long runs if they are few: neighbours are alike."""
    runs = min(kl.size, max(windows, _FEWEST_RUNS))
    means = [run.mean() for run in np.array_split(kl, runs)]
    return float(np.std(means, ddof=1) / math.sqrt(runs)) if runs > 1 else 0.0
