"""Choosing the next token from logits: in NumPy on a CPU, and without leaving the device on a GPU.

After any steering, both apply the repetition penalty, top-p, min-p, top-k and then the temperature,
in mlx-lm's order. The random draw depends only on the seed and the position, so neither speculation
nor a batch changes a text.
"""

import math
import secrets
from collections.abc import Iterable, Sequence

import mlx.core as mx
import numpy as np
from mlx_lm.sample_utils import apply_min_p, apply_top_k, apply_top_p, make_repetition_penalty

from mlxq.arrays import floats, view
from mlxq.errors import MlxqError
from mlxq.runtime.options import GenerationOptions
from mlxq.runtime.steering import Steering

PENALTY_WINDOW = 20  # tokens, as in mlx-lm
_BLOCK = 256
_COLDEST = 1e-4  # a lower temperature is greedy in effect, and dividing by it overflows


class Sampler:
    def __init__(self, options: GenerationOptions, steering: Steering | None = None) -> None:
        self.steering = steering
        self._options = options
        self._greedy = options.temp < _COLDEST
        self._seed = secrets.randbits(64) if options.seed is None else options.seed

    def pick(self, logits: mx.array, history: list[int], guesses: Sequence[int] = ()) -> list[int]:
        """The tokens after `history`: those of `guesses` that the model picks too, and one more.

        `logits` is [1, length, vocabulary], and its last len(guesses) + 1 rows are used. Each token
        is drawn from the model's own distribution; a guess decides only if the next row counts.
        """
        picked: list[int] = []
        for token in self._draw_rows(logits, history, guesses):
            picked.append(token)
            if len(picked) > len(guesses) or token != guesses[len(picked) - 1]:
                break
        return picked

    def _draw_rows(
        self, logits: mx.array, history: list[int], guesses: Sequence[int]
    ) -> Iterable[int]:
        raise NotImplementedError


class HostSampler(Sampler):
    """MLX's CPU sort, softmax and argmax over a vocabulary each cost a good part of a step."""

    def _draw_rows(
        self, logits: mx.array, history: list[int], guesses: Sequence[int]
    ) -> Iterable[int]:
        rows = floats(logits)[0, -len(guesses) - 1 :]
        recent = history[-PENALTY_WINDOW:]
        for index, row in enumerate(rows):
            offsets = self.steering.offsets(len(row)) if self.steering else None
            steered = row if offsets is None else row + offsets
            token = self._draw(steered, [*recent, *guesses[:index]], len(history) + index)
            if self.steering:
                self.steering.record(token, lambda: row)  # noqa: B023 (it is called at once)
            yield token

    def _draw(self, logits: np.ndarray, recent: list[int], position: int) -> int:
        if (penalty := self._options.repetition_penalty) != 1:
            seen = recent[-PENALTY_WINDOW:]
            logits = logits.copy()
            logits[seen] *= np.where(logits[seen] < 0, penalty, 1 / penalty)
        best = int(logits.argmax())  # or the first NaN
        check_finite(float(logits[best]))
        if self._greedy:
            return best
        ids, gaps = _candidates(logits - logits[best], self._options)
        chance = np.random.default_rng([self._seed, position]).random()
        gaps *= np.float32(1 / self._options.temp)
        index = _weighted_index(np.exp(gaps, out=gaps), chance)
        return index if ids is None else int(ids[index])


class DeviceSampler(Sampler):
    def draw(self, logits: mx.array, history: list[int], ahead: mx.array | None = None) -> mx.array:
        """The unevaluated next token, [1], from logits [1, vocabulary].

        `ahead` holds the tokens after `history` that the host has not read yet.
        """
        options = self._options
        if options.repetition_penalty != 1:
            recent = mx.array(history[-PENALTY_WINDOW:], mx.uint32)
            recent = recent if ahead is None else mx.concatenate([recent, ahead])
            penalize = make_repetition_penalty(options.repetition_penalty, PENALTY_WINDOW)
            logits = penalize(recent, logits)
        if self._greedy:
            return mx.argmax(logits, axis=-1)
        scores = logits - logits.max(keepdims=True)  # so the best stays finite at any temperature
        if 0 < options.top_p < 1:
            scores = apply_top_p(scores, options.top_p)
        if options.min_p:
            scores = apply_min_p(scores, options.min_p)
        if 0 < options.top_k < scores.shape[-1]:
            scores = apply_top_k(scores, options.top_k)
        position = len(history) + (0 if ahead is None else ahead.size)
        key = mx.random.key(((self._seed << 32) + (self._seed >> 32) + position) % 2**64)
        return mx.random.categorical(scores * (1 / options.temp), key=key)

    def _draw_rows(
        self, logits: mx.array, history: list[int], guesses: Sequence[int]
    ) -> Iterable[int]:
        count = len(guesses) + 1
        if self.steering:  # each row's offsets depend on the token before it
            for row in range(count):
                yield self._steered(
                    self.steering, logits[:, row - count], [*history, *guesses[:row]]
                )
            return
        tokens = [
            self.draw(logits[:, row - count], history, mx.array(list(guesses[:row]), mx.uint32))
            for row in range(count)
        ]
        drawn, peaks = mx.concatenate(tokens), logits[0, -count:].max(axis=-1).astype(mx.float32)
        mx.eval(drawn, peaks)
        for token, peak in zip(view(drawn), view(peaks), strict=True):
            check_finite(float(peak))
            yield int(token)

    def _steered(self, steering: Steering, logits: mx.array, history: list[int]) -> int:
        offsets = steering.offsets(logits.shape[-1])
        drawn = self.draw(logits if offsets is None else logits + mx.array(offsets), history)
        mx.eval(drawn, peak := logits.max())
        check_finite(float(peak))
        steering.record(int(drawn), lambda: floats(logits)[0])
        return int(drawn)


def check_finite(best_logit: float) -> None:
    if not math.isfinite(best_logit):
        raise MlxqError(
            "The model's output is not finite: its weights are damaged, or they overflow "
            "float16. Convert it again, with --dtype bfloat16 if it was float16."
        )


def _candidates(
    gaps: np.ndarray, options: GenerationOptions
) -> tuple[np.ndarray | None, np.ndarray]:
    """The ids that pass the filters (None for all) and their `gaps`, the logits less the best."""
    floor = np.log(options.min_p) if options.min_p else -np.inf
    if 0 < options.top_p < 1:
        floor = max(floor, _nucleus_floor(gaps, options.top_p))
    if 0 < options.top_k < len(gaps):
        floor = max(floor, np.partition(gaps, -options.top_k)[-options.top_k])
    if floor == -np.inf:
        return None, gaps
    ids = np.flatnonzero(gaps >= floor)
    if 0 < options.top_k < len(ids):  # ties at the last place
        ids = ids[np.argsort(-gaps[ids], kind="stable")[: options.top_k]]
    return ids, gaps[ids]


def _nucleus_floor(gaps: np.ndarray, top_p: float) -> float:
    """The lowest gap among the fewest tokens that together hold `top_p` of the probability."""
    total = float(np.exp(gaps).sum())
    # Tokens below this hold less than 1 - top_p all together, so they need no sorting.
    negligible = min(0.0, float(np.log((1 - top_p) * total / len(gaps))))
    ranked = np.sort(gaps[gaps >= negligible])[::-1]
    last = np.searchsorted(np.cumsum(np.exp(ranked), dtype=np.float64), top_p * total)
    return float(ranked[min(int(last), len(ranked) - 1)])


def _weighted_index(weights: np.ndarray, chance: float) -> int:
    """The index at which the running sum of `weights` passes `chance` (0 to 1) of their total."""
    # Block by block, as a running sum over a whole vocabulary takes a tenth of a small step.
    sums = np.add.reduceat(weights, np.arange(0, len(weights), _BLOCK))
    block, chance = _place(sums, chance)
    return block * _BLOCK + _place(weights[block * _BLOCK : (block + 1) * _BLOCK], chance)[0]


def _place(weights: np.ndarray, chance: float) -> tuple[int, float]:
    """The weight that `chance` falls in, and how far into it, from 0 to just under 1."""
    running = np.cumsum(weights, dtype=np.float64)
    target = chance * running[-1]
    index = int(np.searchsorted(running, target, side="right"))
    inside = 1 - (running[index] - target) / float(weights[index])
    return index, min(max(float(inside), 0.0), 1 - 1e-9)
