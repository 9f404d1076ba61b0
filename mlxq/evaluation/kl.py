"""How far one model's predictions are from another's: KL, top-1 agreement and perplexity."""

import math
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass, fields
from typing import Any

import mlx.core as mx
import numpy as np
from numpy.typing import NDArray

from mlxq.arrays import floats, view
from mlxq.cpu.backend import on_cpu
from mlxq.errors import MlxqError
from mlxq.network.logits import log_probabilities, row_chunks
from mlxq.report.record import Score

# A model's logits [rows, vocabulary], for some of the windows × length tokens.
Logits = Callable[[slice], mx.array]

Values = NDArray[np.float64]

_FEWEST_RUNS = 8
_CACHED = 2**15  # logits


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


@dataclass(frozen=True)
class Predictions:
    logits: Logits
    with_source_head: Logits | None = None  # if given, the head's part of the loss is measured


@dataclass(frozen=True)
class TokenScores:
    """A model against its source, for each token."""

    kl: Values
    agrees: Values  # 1 where the two pick the same next token
    source_loss: Values
    loss: Values
    source_is_right: Values  # 1 where it picks the text's next token
    is_right: Values
    # (q - p) · z, for the whole change z in the logits and for the head's part of it. The first is
    # about twice the KL, and the parts of any split of z add up to it.
    whole_effect: Values
    head_effect: Values

    @property
    def head_fraction(self) -> float:
        return float(np.clip(self.head_effect.sum() / (self.whole_effect.sum() or 1), 0, 1))

    def part(self, tokens: NDArray[np.bool_] | slice = slice(None), windows: int = 0) -> Score:
        kl = self.kl[tokens]
        return Score(
            kl=float(kl.mean()),
            kl_standard_error=_standard_error(kl, windows),
            top1=float(self.agrees[tokens].mean()),
            tokens=len(kl),
        )

    def divergence(self, tokens: NDArray[np.bool_] | slice, windows: int) -> Divergence:
        predicts = np.zeros(len(self.kl), bool)
        predicts[tokens] = True
        predicts.reshape(windows, -1)[:, -1] = False  # a window's last token has no next one

        def perplexity(losses: Values) -> float:
            return math.exp(min(losses[predicts].mean(), 700))

        return Divergence(
            **asdict(self.part(tokens, windows)),
            kl_median=float(np.median(self.kl[tokens])),
            kl_p99=float(np.percentile(self.kl[tokens], 99)),
            perplexity=perplexity(self.loss),
            source_perplexity=perplexity(self.source_loss),
        )


def score_tokens(
    targets: NDArray[np.int32],
    source: Logits,
    models: Sequence[Predictions],
    vocabulary: int,
    progress: Callable[[int], None] = lambda done: None,
) -> list[TokenScores]:
    """Score the predictions of `targets`, [tokens], holding only a few rows of logits at a time."""
    scores = np.empty((len(models), len(targets), len(fields(TokenScores))))
    has_third = any(model.with_source_head for model in models)
    for rows in row_chunks(len(targets), vocabulary * 3 // 2 if has_third else vocabulary):
        expected = source(rows)
        for place, model in enumerate(models):
            sides = filter(None, (model.logits, model.with_source_head))
            scores[place, rows] = _scores(targets[rows], expected, *(side(rows) for side in sides))
        del expected
        progress(rows.stop)
    return [TokenScores(*each.T) for each in scores]


def _scores(targets: NDArray[np.int32], *logits: mx.array) -> NDArray[Any]:
    """Return the fields of `TokenScores` for each token."""
    shared = min(each.shape[1] for each in logits)  # a vocabulary may be padded
    if on_cpu():  # a row or a few at a time, so that the dozen passes over each stay in cache
        step, arrays = -(-_CACHED // shared), [floats(each)[:, :shared] for each in logits]
        parts = (slice(start, start + step) for start in range(0, len(targets), step))
        with np.errstate(all="ignore"):
            found = [_compare(np, targets[rows], *(a[rows] for a in arrays)) for rows in parts]
        scores = np.concatenate(found)
    else:
        scores = view(_compare(mx, mx.array(targets), *(each[:, :shared] for each in logits)))
    if not np.isfinite(scores).all():
        raise MlxqError("The model's outputs are NaN or infinite, so it cannot be scored.")
    return scores


def _compare(xp: Any, targets: Any, source: Any, model: Any, with_source_head: Any = None) -> Any:
    p, q = log_probabilities(source, xp), log_probabilities(model, xp)
    chances, change = xp.exp(p), q - p
    kl = xp.maximum(-(chances * change).sum(axis=-1), 0)
    picks = [each.argmax(axis=-1) for each in (p, q)]
    losses = [-xp.take_along_axis(each, targets[:, None], axis=-1)[:, 0] for each in (p, q)]
    effects = [xp.zeros_like(kl)] * 2
    if with_source_head is not None:
        slope = xp.exp(q) - chances
        changes = (change, q - log_probabilities(with_source_head, xp))
        effects = [(slope * each).sum(axis=-1) for each in changes]
    columns = [kl, picks[0] == picks[1], *losses, *(pick == targets for pick in picks), *effects]
    return xp.stack([column.astype(xp.float32) for column in columns], axis=-1)


def _standard_error(kl: Values, windows: int) -> float:
    """Return the mean's error, from the means of windows or long runs, as neighbours are alike."""
    runs = min(kl.size, max(windows, _FEWEST_RUNS))
    means = [run.mean() for run in np.array_split(kl, runs)]
    return float(np.std(means, ddof=1) / math.sqrt(runs)) if runs > 1 else 0.0
