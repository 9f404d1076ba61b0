"""What OpenAI's API adds to sampling: biases, penalties on the answer so far, and logprobs."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from mlxq.runtime.options import GenerationOptions
from mlxq.runtime.sampling import HostSampler


@dataclass(frozen=True)
class Steering:
    biases: Mapping[int, float]
    presence_penalty: float
    frequency_penalty: float
    top_logprobs: int | None  # None for no logprobs at all

    def __bool__(self) -> bool:
        changes = self.biases or self.presence_penalty or self.frequency_penalty
        return bool(changes) or self.top_logprobs is not None


Scored = tuple[int, float]  # a token and its log-probability


class SteeredSampler(HostSampler):
    def __init__(self, options: GenerationOptions, steering: Steering) -> None:
        super().__init__(options)
        # Each token drawn and the likeliest in its place, before any bias, penalty or temperature.
        self.logprobs: list[tuple[Scored, list[Scored]]] = []
        self._steering = steering
        self._counts: Counter[int] = Counter()

    def _draw(self, logits: np.ndarray, recent: list[int], position: int) -> int:
        steering, steered = self._steering, logits.copy()
        steered[list(steering.biases)] += list(steering.biases.values())
        counts = np.fromiter(self._counts.values(), np.float32)
        penalties = steering.presence_penalty + steering.frequency_penalty * counts
        steered[list(self._counts)] -= penalties
        token = super()._draw(steered, recent, position)
        self._counts[token] += 1
        if steering.top_logprobs is not None:
            self.logprobs.append(_scored(logits, token, steering.top_logprobs))
        return token


def _scored(logits: np.ndarray, token: int, count: int) -> tuple[Scored, list[Scored]]:
    gaps = logits - logits.max()
    logprobs = np.maximum(gaps - np.log(np.exp(gaps).sum()), -9999)  # JSON has no infinity
    count = min(count, len(gaps))
    best = np.argpartition(-gaps, count - 1)[:count]
    ranked = sorted(map(int, best), key=lambda each: -gaps[each])
    return (token, float(logprobs[token])), [(each, float(logprobs[each])) for each in ranked]
