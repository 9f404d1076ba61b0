"""OpenAI's /v1/completions, and what chat completions shares with it."""

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import msgspec

from mlxq.errors import MlxqError
from mlxq.runtime.markup.events import Text
from mlxq.runtime.steering import Score
from mlxq.server.apis.exchange import Exchange, Json, event, new_id
from mlxq.server.job import News
from mlxq.server.request import Alternatives, Body, Choices, Length, Request, Stop, Stops, read_body
from mlxq.version import __version__

_UNSUPPORTED = {
    "best_of": (1,),
    "suffix": ("",),
    "tools": ([],),
    "response_format": ({"type": "text"},),
}


class _StreamOptions(msgspec.Struct):
    include_usage: bool | None = None


class ChoicesBody(Body):
    max_tokens: Length | None = None
    max_completion_tokens: Length | None = None
    n: Choices = 1
    stop: Stop | Stops = []
    logprobs: bool | Alternatives = False  # a chat's switch, or a completion's count
    top_logprobs: Alternatives = 0
    stream_options: _StreamOptions | None = None


class _Body(ChoicesBody):
    prompt: str | list[str | int | list[int]] | None = None
    echo: bool = False


class ChoicesExchange(Exchange):
    """An API whose response is a list of choices."""

    id_prefix: str
    kinds: tuple[str, str]  # of the response and of a chunk

    def request_of(self, body: ChoicesBody, asked: Any, echoes: bool = False) -> Request:
        self._id = new_id(self.id_prefix)
        self._ends_with_usage = body.stream_options and body.stream_options.include_usage
        length = (
            body.max_tokens if body.max_completion_tokens is None else body.max_completion_tokens
        )
        counted = 0 if isinstance(body.logprobs, bool) else body.logprobs
        is_scored = body.logprobs is not False or body.top_logprobs > 0
        top = max(counted, body.top_logprobs) if is_scored else None
        stop = [body.stop] if isinstance(body.stop, str) else body.stop
        return Request(body, asked, length, stop, top, body.n, echoes)

    def response(self, choices: list[Json], is_chunk: bool = False) -> Json:
        return {
            "id": self._id,
            "object": self.kinds[is_chunk],
            "created": self.created,
            "model": self.service.model.name,
            "system_fingerprint": f"mlxq-{__version__}",
            "choices": choices,
        }

    def choice(self, index: int, scores: Sequence[Score], **fields: Any) -> Json:
        finish, is_scored = self.choices[index].finish, self.request.top_logprobs is not None
        logprobs = self.logprobs(index, scores) if is_scored else None
        return {
            "index": index,
            **fields,
            "logprobs": logprobs,
            "finish_reason": finish and finish.reason,
        }

    def logprobs(self, index: int, scores: Sequence[Score]) -> Json:
        raise NotImplementedError

    def closing(self) -> Iterator[str]:
        if self._ends_with_usage:
            yield event(self.response([], is_chunk=True) | self.usage())
        yield "data: [DONE]\n\n"

    def usage(self) -> Json:
        firsts = self.finishes[:: self.request.choices]  # a prompt counts once
        prompt = sum(each.prompt_tokens for each in firsts)
        written = sum(each.tokens for each in self.finishes)
        reasoned = sum(each.reasoning_tokens for each in self.finishes)
        usage = {
            "prompt_tokens": prompt,
            "completion_tokens": written,
            "total_tokens": prompt + written,
            "prompt_tokens_details": {"cached_tokens": sum(each.cached_tokens for each in firsts)},
            "completion_tokens_details": {"reasoning_tokens": reasoned},
        }
        return {"usage": usage}


class Completions(ChoicesExchange):
    id_prefix, kinds = "cmpl-", ("text_completion", "text_completion")

    def read(self, fields: Mapping[str, Any]) -> Request:
        body = read_body(fields, _Body, _UNSUPPORTED)
        self._offsets: dict[int, int] = {}  # of each choice's next token in its text
        return self.request_of(body, _prompts(body.prompt), body.echo)

    def whole(self) -> Json:
        choices = [
            self.choice(index, each.scores, text=each.answer.joined(Text))
            for index, each in enumerate(self.choices)
        ]
        return self.response(choices) | self.usage()

    def streamed(self, index: int, news: list[News]) -> Iterator[str]:
        for item in news:
            self.choices[index].add(item)
        text = "".join(item.text for item in news if isinstance(item, Text))
        scores = [item for item in news if isinstance(item, Score)]
        yield event(self.response([self.choice(index, scores, text=text)], is_chunk=True))

    def logprobs(self, index: int, scores: Sequence[Score]) -> Json:
        spelling, offsets = self.service.spelling, []
        for each in scores:
            offsets.append(self._offsets.get(index, 0))
            self._offsets[index] = offsets[-1] + len(spelling(each.token))

        def top(score: Score) -> dict[str, float]:
            ranked: dict[str, float] = {}
            for token, logprob in score.top:
                ranked.setdefault(spelling(token), logprob)  # parts of characters look alike
            return ranked

        return {
            "tokens": [spelling(each.token) for each in scores],
            "token_logprobs": [
                None if math.isnan(each.logprob) else each.logprob for each in scores
            ],
            "top_logprobs": [None if math.isnan(each.logprob) else top(each) for each in scores],
            "text_offset": offsets,
        }


def _prompts(given: str | list[str | int | list[int]] | None) -> list[str | list[int]]:
    if isinstance(given, str):
        return [given]
    if not given:
        raise MlxqError("The request has no prompt.")
    ids = [each for each in given if isinstance(each, int)]
    if ids and len(ids) < len(given):
        raise MlxqError("prompt must be a text, a list of token ids, or a list of either.")
    return [ids] if ids else [each for each in given if not isinstance(each, int)]
