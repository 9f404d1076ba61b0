"""OpenAI's /v1/chat/completions."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from mlxq.errors import MlxqError
from mlxq.runtime.markup.events import Arguments, CallStart, Reasoning, Text
from mlxq.runtime.steering import Score
from mlxq.server.apis.completions import ChoicesBody, ChoicesExchange
from mlxq.server.apis.exchange import Json, event
from mlxq.server.apis.openai_fields import read_format, read_tool_choice
from mlxq.server.job import Finish, News
from mlxq.server.request import Request, read_body, read_chat

_UNSUPPORTED = {
    "best_of": (1,),
    "echo": (False,),
    "functions": ([],),
    "modalities": (["text"],),
    "web_search_options": (),
}


class _Body(ChoicesBody):
    messages: list[Any] | None = None
    tools: Any = None
    tool_choice: Any = "auto"
    parallel_tool_calls: bool = True
    response_format: Any = None
    reasoning_effort: str | None = None


class ChatCompletions(ChoicesExchange):
    id_prefix, kinds = "chatcmpl-", ("chat.completion", "chat.completion.chunk")

    def read(self, fields: Mapping[str, Any]) -> Request:
        body = read_body(fields, _Body, _UNSUPPORTED)
        if body.messages is None:
            raise MlxqError("The request has no messages.")
        choice = read_tool_choice(body.tool_choice, body.parallel_tool_calls)
        schema = read_format(body.response_format)
        self._calls = Counter[int]()  # that each choice has started
        chat = read_chat(body.messages, body.tools, choice, schema, None, body.reasoning_effort)
        return self.request_of(body, chat)

    def whole(self) -> Json:
        choices = []
        for index, choice in enumerate(self.choices):
            calls = [_call(*each) for each in choice.answer.calls]
            text, thought = choice.answer.joined(Text), choice.answer.joined(Reasoning)
            message: Json = {"role": "assistant", "content": text or (None if calls else "")}
            message |= {"reasoning": thought} if thought else {}
            message |= {"tool_calls": calls} if calls else {}
            choices.append(self.choice(index, choice.scores, message=message))
        return self.response(choices) | self.usage()

    def opening(self, prompt_tokens: int) -> Iterator[str]:
        for index in range(len(self.choices)):
            yield self._chunk(index, {"role": "assistant", "content": None})

    def streamed(self, index: int, news: list[News]) -> Iterator[str]:
        scores = [item for item in news if isinstance(item, Score)]
        for item in news:
            self.choices[index].add(item)
            if (delta := self._delta(index, item)) is not None:
                yield self._chunk(index, delta, scores)
                scores = []
        if scores:
            yield self._chunk(index, {}, scores)

    def logprobs(self, index: int, scores: Sequence[Score]) -> Json:
        def entry(token: int, logprob: float) -> Json:
            text = self.service.spelling(token)
            utf8 = None if "\ufffd" in text else [*text.encode()]
            return {"id": token, "token": text, "logprob": logprob, "bytes": utf8}

        rows = [
            entry(each.token, each.logprob) | {"top_logprobs": [entry(*top) for top in each.top]}
            for each in scores
        ]
        return {"content": rows}

    def _delta(self, index: int, item: News) -> Json | None:
        match item:
            case Text(text):
                return {"content": text}
            case Reasoning(text):
                return {"reasoning": text}
            case CallStart():
                self._calls[index] += 1
                return {"tool_calls": [{"index": self._calls[index] - 1, **_call(item, "")}]}
            case Arguments(text):
                return {
                    "tool_calls": [
                        {"index": self._calls[index] - 1, "function": {"arguments": text}}
                    ]
                }
        return {} if isinstance(item, Finish) else None

    def _chunk(self, index: int, delta: Json, scores: Sequence[Score] = ()) -> str:
        choice = self.choice(index, scores, delta=delta)
        return event(
            self.response([choice | ({} if scores else {"logprobs": None})], is_chunk=True)
        )


def _call(start: CallStart, arguments: str) -> Json:
    return {
        "id": start.id,
        "type": "function",
        "function": {"name": start.name, "arguments": arguments},
    }
