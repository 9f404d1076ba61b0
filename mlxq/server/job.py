"""One answer, which the engine takes forward a little at a time."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

from mlxq.arrays import floats
from mlxq.runtime.decoding import Decoder
from mlxq.runtime.kv_cache import Context
from mlxq.runtime.markup.events import CallEnd, CallStart, Event, Reasoning, Text
from mlxq.runtime.markup.reader import Reader
from mlxq.runtime.model import LoadedModel
from mlxq.runtime.options import GenerationOptions
from mlxq.runtime.prompt_cache import PromptCache, context_for
from mlxq.runtime.prompts import Prompt
from mlxq.runtime.sampling import check_finite
from mlxq.runtime.steering import Score, Steering, score
from mlxq.runtime.text_stream import Detokenizer, StopFilter
from mlxq.server.refusals import Refusal

_LEAST_KEPT_START = 32  # tokens
_SCORED_AT_ONCE = 128  # tokens of a prompt, each with a whole vocabulary's logits


@dataclass(frozen=True)
class Finish:
    reason: str  # "stop", "length" or "tool_calls"
    stop: str | None  # the string that ended the text
    prompt_tokens: int
    cached_tokens: int
    tokens: int
    reasoning_tokens: int


News = Event | Score | Finish | Refusal  # the last two end an answer


@dataclass(frozen=True)
class Order:
    """All that decides an answer."""

    prompt: Prompt
    options: GenerationOptions
    steering: Steering
    reader: Reader
    system_tokens: int = 0  # at the prompt's start, which other chats are likely to share
    is_single: bool = False  # it ends with its first call
    echo: str | None = None  # the prompt's text, to give before the answer
    only_echoes: bool = False

    @property
    def most_tokens(self) -> int:
        return len(self.prompt.ids) + (0 if self.only_echoes else self.options.max_tokens)


class Job:
    def __init__(
        self, model: LoadedModel, order: Order, owner: object, send: Callable[[list[News]], None]
    ) -> None:
        self.order, self.owner, self.send = order, owner, send
        self.is_wanted = True  # another thread clears it when the client has left
        self.is_done = False
        self.context: Context | None = None
        self.decoder: Decoder | None = None  # once the prompt is read
        self._model, self._head = model, order.prompt.ids[:-1]
        self._scores_prompt = order.echo is not None and order.steering.top_logprobs is not None
        self._detokenizer = Detokenizer(model.tokenizer, order.prompt.lead_in)
        self._stops = StopFilter(order.options.stop)
        self._tokens: Iterator[int] = iter(())
        self._branch_points: list[int] = []
        self._cached = self._count = self._reasoning_count = self._calls = 0

    def unread(self, cache: PromptCache, busy: Sequence[Context]) -> int:
        """Return how many of the prompt's tokens are still to be run."""
        if self.context:
            return len(self._head) - len(self.context.tokens)
        return len(self._head) - (
            0 if self._scores_prompt else cache.reusable(self.order.prompt, busy)
        )

    def start(self, cache: PromptCache, busy: Sequence[Context]) -> None:
        model, order, prompt = self._model, self.order, self.order.prompt
        shared = cache.shared(prompt)
        held = None if self._scores_prompt else cache.take(model, prompt, busy)
        context = self.context = context_for(model, prompt, held)
        context.is_kept = True
        self._cached = context.start_reading(self._head, len(prompt.ids))
        if not (context.can_be_cut or self._scores_prompt):  # it could not come back to these
            point = len(context.tokens)
            for length in sorted((order.system_tokens, shared)):
                if point + _LEAST_KEPT_START <= length < len(self._head):
                    self._branch_points.append(point := length)
        if order.echo:
            self.send([Text(order.echo)])
        if self._scores_prompt:
            self.send([Score(prompt.ids[0], math.nan, [])])  # nothing predicts the first token

    def read(self, most: int, cache: PromptCache) -> None:
        """Run up to `most` more tokens of the prompt."""
        context, order = self.context, self.order
        assert context
        if (start := len(context.tokens)) < len(self._head):
            if self._scores_prompt:
                self._score(context, start, min(most, _SCORED_AT_ONCE))
            else:
                context.read_on(
                    self._head, min([most, *(at - start for at in self._branch_points)])
                )
        if len(context.tokens) in self._branch_points:
            cache.keep_start(context)
            del self._branch_points[0]
        if len(context.tokens) < len(self._head):
            return
        if order.only_echoes:
            self._finish([], "length")
        else:
            self.decoder = Decoder(self._model, context, order.options, order.steering)
            self._tokens = self.decoder.tokens(order.prompt.ids)

    def advance(self) -> None:
        """Take the next token, and send what it adds."""
        order, token = self.order, next(self._tokens)
        news: list[News] = [*order.steering.scores[self._count : self._count + 1]]
        if token in order.prompt.stop_ids:
            # Who scores a prompt by echo drops the last token's score, so there must be one.
            self._finish(news if self._scores_prompt else [], "stop")
            return
        self._count += 1
        news += self._filtered(order.reader.add(token, self._detokenizer.add(token)))
        if self._has_enough:
            self._finish(news, "stop")
        elif self._count == order.options.max_tokens:
            self._finish(news, "length")
        elif news:
            self.send(news)

    @property
    def _has_enough(self) -> bool:
        return bool(self._stops.stopped or (self.order.is_single and self._calls))

    def _filtered(self, events: list[Event]) -> list[Event]:
        """Return `events` up to a stop string. Those are meant for the words, and no other part."""
        passed: list[Event] = []
        for event in events:
            if self._has_enough:
                break
            if isinstance(event, Text):
                passed += _texts(self._stops.add(event.text))
                continue
            if isinstance(event, Reasoning | CallStart):
                passed += _texts(self._stops.finish(""))
            if isinstance(event, Reasoning):
                self._reasoning_count = self._count
            self._calls += isinstance(event, CallEnd) and event.is_whole
            passed.append(event)
        return passed

    def _finish(self, news: list[News], reason: str) -> None:
        rest = self.order.reader.finish(self._detokenizer.finish(), reason == "stop")
        news += [*self._filtered(rest), *_texts(self._stops.finish(""))]
        if self._has_enough or reason == "stop":
            reason = "tool_calls" if self._calls else "stop"
        counts = len(self.order.prompt.ids), self._cached, self._count, self._reasoning_count
        self.is_done = True
        self.send([*news, Finish(reason, self._stops.stopped, *counts)])

    def _score(self, context: Context, start: int, most: int) -> None:
        rows = floats(context.run(self._head[start : start + most]))[0]
        check_finite(float(rows.max()))
        count, following = self.order.steering.top_logprobs or 0, self.order.prompt.ids[start + 1 :]
        self.send([score(row, token, count) for row, token in zip(rows, following, strict=False)])


def _texts(text: str) -> list[Event]:
    return [Text(text)] if text else []
