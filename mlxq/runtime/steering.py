"""What is added to one answer's logits before sampling, and the logprobs that are kept of them."""

from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

import numpy as np

from mlxq.arrays import Floats
from mlxq.runtime.markup.constraint import Constraint

_BARRED_OR_ALLOWED = np.array([-np.inf, 0], np.float32)
_LEAST_LOGPROB = -9999  # JSON has no infinity


@dataclass(frozen=True)
class Score:
    """A token's log-probability, and the likeliest tokens in its place with theirs."""

    token: int
    logprob: float
    top: list[tuple[int, float]]


@dataclass(eq=False)
class Steering:
    biases: Mapping[int, float] = field(default_factory=dict)
    presence_penalty: float = 0
    frequency_penalty: float = 0
    top_logprobs: int | None = None  # None for no logprobs at all
    constraint: Constraint | None = None
    scores: list[Score] = field(default_factory=list, init=False)  # before any steering
    _counts: Counter[int] = field(default_factory=Counter, init=False)

    def __bool__(self) -> bool:
        return self._changes_logits or self.top_logprobs is not None

    def offsets(self, size: int) -> Floats | None:
        """Return what to add to the next `size` logits, or None to leave them as they are."""
        if not self._changes_logits:
            return None
        if self.constraint:
            allowed = np.zeros(size, np.uint8)
            known = self.constraint.allowed()[:size]  # a head may be padded past the vocabulary
            allowed[: len(known)] = known
            offsets = _BARRED_OR_ALLOWED.take(allowed, mode="clip")
        else:
            offsets = np.zeros(size, np.float32)
        offsets[list(self.biases)] += list(self.biases.values())
        counts = np.fromiter(self._counts.values(), np.float32)
        offsets[list(self._counts)] -= self.presence_penalty + self.frequency_penalty * counts
        return offsets

    def record(self, token: int, logits: Callable[[], Floats]) -> None:
        """Take in the token that was drawn. The logits are fetched only if they are needed."""
        if self.presence_penalty or self.frequency_penalty:
            self._counts[token] += 1
        if self.constraint:
            self.constraint.advance(token)
        if self.top_logprobs is not None:
            self.scores.append(score(logits(), token, self.top_logprobs))

    @property
    def _changes_logits(self) -> bool:
        return bool(
            self.biases or self.presence_penalty or self.frequency_penalty or self.constraint
        )


def score(logits: Floats, token: int, count: int) -> Score:
    """Return the score of `token` under `logits` [vocabulary], with `count` alternatives."""
    gaps = logits - logits.max()
    total = np.log(np.exp(gaps).sum())
    count = min(count, len(gaps))
    best = (
        [gaps.argmax()] if count == 1 else np.argpartition(gaps, -count)[-count:] if count else []
    )

    def logprob(each: int) -> float:
        return max(float(gaps[each] - total), _LEAST_LOGPROB)

    ranked = sorted(map(int, best), key=lambda each: -gaps[each])
    return Score(token, logprob(token), [(each, logprob(each)) for each in ranked])
