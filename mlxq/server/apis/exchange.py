"""One request and its response, whole or as server-sent events."""

import json
import secrets
import time
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from mlxq.runtime.markup.events import Answer, Arguments, Part, Reasoning, Text
from mlxq.runtime.steering import Score
from mlxq.server.job import Finish, News
from mlxq.server.refusals import Refusal
from mlxq.server.request import Request
from mlxq.server.service import Service

Json = dict[str, Any]


@dataclass
class Choice:
    answer: Answer = field(default_factory=Answer)
    scores: list[Score] = field(default_factory=list)
    finish: Finish | None = None

    def add(self, item: News) -> None:
        if isinstance(item, Refusal):
            raise item
        if isinstance(item, Finish):
            self.finish = item
        elif isinstance(item, Score):
            self.scores.append(item)
        else:
            self.answer.add(item)


class Exchange:
    """An API reads its fields into `request`, and writes what the engine sends back."""

    request: Request

    def __init__(self, fields: Mapping[str, Any], service: Service) -> None:
        self.service, self.created = service, int(time.time())
        self.choices: list[Choice] = []
        self.request = self.read(fields)

    def read(self, fields: Mapping[str, Any]) -> Request:
        raise NotImplementedError

    def whole(self) -> Json:
        """Return the response, once every choice has finished."""
        raise NotImplementedError

    def opening(self, prompt_tokens: int) -> Iterator[str]:
        """Give the first events of a stream."""
        yield from ()

    def streamed(self, index: int, news: list[News]) -> Iterator[str]:
        """Add `news` to a choice, and give its events."""
        raise NotImplementedError

    def closing(self) -> Iterator[str]:
        raise NotImplementedError

    def failing(self, refusal: Refusal) -> Iterator[str]:
        """Give the events with which a stream ends, so that the API's SDK raises an error."""
        yield event(self.error(refusal))

    @staticmethod
    def error(refusal: Refusal) -> Json:
        kind = "invalid_request_error" if refusal.status < 500 else "server_error"
        return {
            "error": {"message": str(refusal), "type": kind, "param": None, "code": refusal.code}
        }

    @property
    def finishes(self) -> list[Finish]:
        return [choice.finish for choice in self.choices if choice.finish]


class BlockExchange(Exchange):
    """An API whose stream opens, fills and closes a block for each part of its one answer."""

    def opened(self, index: int, part: Part) -> Iterator[str]:
        raise NotImplementedError

    def grown(self, index: int, part: Part, text: str) -> Iterator[str]:
        raise NotImplementedError

    def closed(self, index: int, part: Part) -> Iterator[str]:
        raise NotImplementedError

    def streamed(self, index: int, news: list[News]) -> Iterator[str]:
        parts = self.choices[index].answer.parts
        for item in news:
            count = len(parts)
            self.choices[index].add(item)
            if count and (len(parts) > count or isinstance(item, Finish)):
                yield from self.closed(count - 1, parts[count - 1])
            if len(parts) > count:
                yield from self.opened(count, parts[-1])
            if isinstance(item, Text | Reasoning | Arguments):
                yield from self.grown(len(parts) - 1, parts[-1], item.text)


def event(data: Json, name: str | None = None) -> str:
    return (f"event: {name}\n" if name else "") + f"data: {json.dumps(data)}\n\n"


def new_id(prefix: str) -> str:
    return prefix + secrets.token_hex(12)
