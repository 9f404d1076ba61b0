"""Cheap guesses at the next tokens, which the model then checks in a single step."""

from collections import defaultdict
from typing import Protocol

import mlx.core as mx

from mlxq.arrays import view
from mlxq.errors import MlxqError
from mlxq.models.context_limit import Overflow
from mlxq.runtime.model import LoadedModel
from mlxq.runtime.options import GenerationOptions
from mlxq.runtime.sampling import HostSampler

MOST_GUESSES = 7  # with the token before them, a step of 8


class Speculator(Protocol):
    def guess(self, history: list[int], most: int) -> list[int]:
        """Up to `most` tokens that may follow `history`, which only ever grows between calls."""

    def learn(self, guessed: int, accepted: int) -> None:
        """Take in how many tokens of the last guess were right."""


class PromptLookup:
    """Guesses that text which has started to repeat itself will go on doing so.

    A wrong guess costs a fraction of a step, so the longer the repeat so far, the more it guesses,
    and each guess that fails outright makes it wait for a longer repeat.
    """

    _KEY = 3  # tokens
    _PLACES_TRIED = 8
    _LONGEST_MATCH = 32

    def __init__(self) -> None:
        self._ends: defaultdict[tuple[int, ...], list[int]] = defaultdict(list)
        self._indexed = self._KEY
        self._doubt = 0

    def guess(self, history: list[int], most: int) -> list[int]:
        for end in range(self._indexed, len(history)):
            self._ends[tuple(history[end - self._KEY : end])].append(end)
        self._indexed = max(self._indexed, len(history))
        ends = self._ends.get(tuple(history[-self._KEY :]))
        if not ends:
            return []
        matched, end = max((self._match(history, end), end) for end in ends[-self._PLACES_TRIED :])
        count = min(most, (matched - 1 - self._doubt) // 2)
        period = len(history) - end  # a repeat may overlap itself
        return [history[end + index % period] for index in range(count)]

    def learn(self, guessed: int, accepted: int) -> None:
        self._doubt = max(0, self._doubt - accepted) if accepted else min(self._doubt + 1, 16)

    def _match(self, history: list[int], end: int) -> int:
        """How many tokens before `end` equal the last ones of `history`."""
        reach = min(end, self._LONGEST_MATCH)
        return next((n for n in range(reach) if history[end - 1 - n] != history[-1 - n]), reach)


class DraftModel:
    """Guesses what a smaller model with the same tokenizer would say."""

    def __init__(self, draft: LoadedModel, vocabulary: int) -> None:
        self._draft = draft
        self._vocabulary = min(vocabulary, draft.vocabulary)  # either may be padded
        self.context = draft.new_context()
        self._greedy = HostSampler(GenerationOptions())
        self._count = 3

    def guess(self, history: list[int], most: int) -> list[int]:
        count, limit = min(most, self._count), self._draft.limit
        if limit and limit.overflow is not Overflow.DEGRADES:
            count = min(count, limit.length + 1 - len(history))
        if count < 1 or max(history) >= self._vocabulary:
            return []
        fresh = self._catch_up(history)
        logits = self.context.run(fresh)
        self.context.mark(count)
        follow = self._follow_on_device if self._draft.samples_on_device else self._follow
        guesses = follow(logits, count)
        return guesses if max(guesses) < self._vocabulary else []

    def learn(self, guessed: int, accepted: int) -> None:
        step = 1 if accepted == guessed else -1
        self._count = min(max(self._count + step, 1), MOST_GUESSES)

    def _catch_up(self, history: list[int]) -> list[int]:
        """Drop the guesses that were wrong, and return the last few tokens, still to be run."""
        self.context.keep_start_of(history[:-1])
        if len(history) - len(self.context.tokens) > MOST_GUESSES + 1:
            self.context.move_to(history[:-1])
        return history[len(self.context.tokens) :]

    def _follow(self, logits: mx.array, count: int) -> list[int]:
        guesses = self._greedy.pick(logits, [])
        while len(guesses) < count:
            guesses += self._greedy.pick(self.context.run(guesses[-1:]), [])
        return guesses

    def _follow_on_device(self, logits: mx.array, count: int) -> list[int]:
        tokens = [mx.argmax(logits[:, -1], axis=-1)]
        while len(tokens) < count:
            mx.async_eval(tokens[-1])
            tokens.append(mx.argmax(self.context.run_ahead(tokens[-1])[:, -1], axis=-1))
        guesses: list[int] = view(mx.concatenate(tokens)).tolist()
        self.context.confirm(guesses[:-1])
        return guesses


def check_draft(model: LoadedModel, draft: LoadedModel) -> None:
    """Refuse a draft to which the model's ids mean other text. Special tokens may differ."""
    if model.tokenizer.ordinary_pieces() != draft.tokenizer.ordinary_pieces():
        raise MlxqError(f"{draft.name} cannot draft for {model.name}: their tokenizers differ.")
