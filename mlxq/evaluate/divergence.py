"""How far one model's predictions are from another's: KL, top-1 agreement and perplexity."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import mlx.core as mx
import numpy as np
from numpy.typing import NDArray

from mlxq.cpu.arrays import floats, view
from mlxq.cpu.backend import on_cpu
from mlxq.device import array_values
from mlxq.errors import MlxqError
from mlxq.report.record import Quality

# A model's logits [rows, vocabulary], for some of the windows × length tokens.
Logits = Callable[[slice], mx.array]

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
    vocabulary: int,
    progress: Callable[[int], None] = lambda done: None,
) -> Divergence:
    """Score `tokens` [windows, length], holding only a few rows of logits at a time."""
    targets = np.roll(tokens, -1, axis=1).ravel()
    scores = np.empty((tokens.size, 4))
    for rows in row_chunks(tokens.size, vocabulary):
        scores[rows] = _scores(source(rows), model(rows), targets[rows])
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


def _scores(source: mx.array, model: mx.array, targets: NDArray[np.int32]) -> NDArray[Any]:
    """Return for each token its KL, whether the two agree, and each one's loss on its target."""
    shared = min(source.shape[1], model.shape[1])  # a vocabulary may be padded
    if on_cpu():  # row by row, the dozen passes over each stay in cache
        ours, theirs = floats(source)[:, None, :shared], floats(model)[:, None, :shared]
        with np.errstate(all="ignore"):
            scores = np.concatenate(list(map(_compare, ours, theirs, targets[:, None])))
    else:
        scores = view(_compare(source[:, :shared], model[:, :shared], mx.array(targets), mx))
    if not np.isfinite(scores).all():
        raise MlxqError("The model's outputs are NaN or infinite, so it cannot be scored.")
    return scores


def _compare(source: Any, model: Any, targets: Any, xp: Any = np) -> Any:
    p, q = log_probabilities(source, xp), log_probabilities(model, xp)
    kl = xp.maximum((xp.exp(p) * (p - q)).sum(axis=-1), 0)
    agree = (p.argmax(axis=-1) == q.argmax(axis=-1)).astype(xp.float32)
    losses = [-xp.take_along_axis(each, targets[:, None], axis=-1)[:, 0] for each in (p, q)]
    return xp.stack([kl, agree, *losses], axis=-1)


def _standard_error(kl: NDArray[np.float64], windows: int) -> float:
    """Return the mean's error, from the means of windows or long runs, as neighbours are alike."""
    runs = min(kl.size, max(windows, _FEWEST_RUNS))
    means = [run.mean() for run in np.array_split(kl, runs)]
    return float(np.std(means, ddof=1) / math.sqrt(runs)) if runs > 1 else 0.0
