"""The loop that turns a prompt's ids into the ids that follow."""

import sys
from collections.abc import Generator, Iterable, Iterator

import mlx.core as mx

from mlxq.cpu.backend import on_cpu
from mlxq.models.context_limit import Overflow
from mlxq.runtime.kv_cache import Context
from mlxq.runtime.model import LoadedModel
from mlxq.runtime.options import UNLIMITED, GenerationOptions
from mlxq.runtime.sampling import DeviceSampler, HostSampler, check_finite
from mlxq.runtime.speculation import MOST_GUESSES, DraftModel, PromptLookup, Speculator
from mlxq.runtime.steering import Steering

_CLEAR_BUFFERS_EVERY = 256  # tokens: the cache grows by this step, leaving its old buffers behind


class Decoder:
    """Generates one text. It knows nothing of stop tokens: the caller stops asking."""

    def __init__(
        self,
        model: LoadedModel,
        context: Context,
        options: GenerationOptions,
        steering: Steering | None = None,
    ) -> None:
        self.steps = 0  # of the model; fewer than the tokens when speculation pays
        self._context = context
        self._max_tokens = sys.maxsize if options.max_tokens == UNLIMITED else options.max_tokens
        self._sampler = (DeviceSampler if model.samples_on_device else HostSampler)(
            options, steering
        )
        self.has_company = False  # then it takes one token a step, so that a batch can run them
        self._history: list[int] = []
        self._cached_end = 0
        self._supplied: mx.array | None = None
        looks_up = on_cpu() if options.lookup is None else options.lookup
        self._lookup = PromptLookup() if looks_up else None
        self._draft = DraftModel(model.draft, model.vocabulary) if model.draft else None
        limit = model.limit
        bounded = limit is not None and limit.overflow is not Overflow.DEGRADES
        self._positions = limit.length if limit and bounded else sys.maxsize
        self._slides = limit is not None and limit.overflow is Overflow.SLIDES

    def tokens(self, prompt: list[int]) -> Generator[int, None, None]:
        self._history, end = list(prompt), len(prompt) + self._max_tokens
        self._cached_end = min(end, self._positions + 1)  # the last position predicts one more
        return self._guarded(self._tokens(self._history, end, self._cached_end))

    def waiting_token(self) -> int | None:
        """Return the token whose logits give the next, if a batch may run it and `supply` them."""
        is_next = len(self._history) == len(self._context.tokens) + 1
        return self._history[-1] if is_next and len(self._history) < self._cached_end else None

    def supply(self, logits: mx.array) -> None:
        self._supplied = logits

    def settle(self) -> None:
        """Let another thread ask for the next token."""
        self._context.settle()
        if self._draft:
            self._draft.context.settle()

    def _guarded(self, tokens: Iterator[int]) -> Generator[int, None, None]:
        try:
            yield from tokens
        except RuntimeError as error:  # a GPU reports a lack of memory when a token is read
            raise self._context.failure(error) from error

    def _tokens(self, history: list[int], end: int, cached_end: int) -> Iterator[int]:
        if len(history) < cached_end and self._supplied is None:
            self._context.move_to(history[:-1])
        while len(history) < (end if self._slides else cached_end):
            fits = len(history) < cached_end
            for token in self._advance(history, cached_end) if fits else self._slide(history):
                history.append(token)
                yield token
                if len(history) % _CLEAR_BUFFERS_EVERY == 0:
                    mx.clear_cache()

    def _advance(self, history: list[int], end: int) -> Iterable[int]:
        """Give one token or more. The caller appends each to `history` before it asks again."""
        if self._supplied is not None:
            logits, self._supplied = self._supplied, None
            return self._sampler.pick(logits, history)
        fresh = history[len(self._context.tokens) :]
        most = min(MOST_GUESSES, end - len(history) - 1, self._context.most_guesses())
        # A cache that had to go back to its mark catches up first, or its backlog could only grow.
        if most and len(fresh) == 1 and not self.has_company:
            for speculator in (self._lookup, self._draft):
                if speculator and (guesses := speculator.guess(history, most)):
                    return self._check(speculator, guesses, history)
        self.steps += 1
        logits = self._context.run(fresh)
        if isinstance(self._sampler, DeviceSampler) and not (self._draft or self._sampler.steering):
            return self._overlapped(self._sampler, logits, history, end)
        return self._sampler.pick(logits, history)

    def _check(self, speculator: Speculator, guesses: list[int], history: list[int]) -> list[int]:
        self.steps += 1
        self._context.mark(len(guesses) + 1)
        picked = self._sampler.pick(self._context.run([history[-1], *guesses]), history, guesses)
        speculator.learn(len(guesses), len(picked) - 1)
        self._context.rewind(len(history) + len(picked) - 1)
        return picked

    def _overlapped(
        self, sampler: DeviceSampler, logits: mx.array, history: list[int], end: int
    ) -> Iterator[int]:
        """Queue each step before reading the last one's token, so that the GPU never waits.

        It ends when the text starts to repeat, because a lookup needs the newest token on the host.
        """
        pending, peak = _queued(sampler, logits, history)
        while len(history) + 1 < end and not self.has_company:
            if self._lookup and self._lookup.guess(history, 1):
                break
            self.steps += 1
            following = _queued(sampler, self._context.run_ahead(pending), history, pending)
            check_finite(float(peak))
            token = int(pending)
            self._context.confirm([token])
            yield token
            pending, peak = following
        check_finite(float(peak))
        yield int(pending)

    def _slide(self, history: list[int]) -> list[int]:
        self.steps += 1
        self._context.rewind(0)
        return self._sampler.pick(self._context.run(history[-self._positions :]), history)


def _queued(
    sampler: DeviceSampler, logits: mx.array, history: list[int], ahead: mx.array | None = None
) -> tuple[mx.array, mx.array]:
    """Start computing the next token and the highest logit, which shows a NaN in any of them."""
    row = logits[:, -1]
    token, peak = sampler.draw(row, history, ahead), row.max()
    mx.async_eval(token, peak)
    return token, peak
