"""mlx-lm's server around one model that mlxq runs. Its private names are all in this file."""

import argparse
import contextlib
import importlib
import json
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import chain
from typing import Any

from mlx_lm import server, tokenizer_utils
from mlx_lm.generate import TextStateMachine, make_text_state_machine
from mlx_lm.models.cache import LRUPromptCache

from mlxq.errors import MlxqError


class Markup:
    """How a model marks its reasoning and its tool calls, as far as mlx-lm knows."""

    def __init__(self, backend: Any, name: str) -> None:
        settings = backend.init_kwargs
        kind = settings.get("tool_parser_type") or tokenizer_utils._infer_tool_parser(backend)
        parser = _module("tool_parsers", kind, name)
        template = _module("chat_templates", settings.get("chat_template_type"), name)

        def wrapped(**tools: Any) -> Any:
            layout = getattr(template, "RESPONSE_FORMAT", None)
            return tokenizer_utils.TokenizerWrapper(
                backend, lambda _: None, response_format=layout, **tools
            )

        self._parser, self.reads_calls = parser, parser is not None
        self._plain = self._calling = wrapped()
        if parser:
            marks = {
                "tool_call_start": parser.tool_call_start,
                "tool_call_end": parser.tool_call_end,
            }
            self._calling = wrapped(**marks)

    def splitter(self, start: list[int], has_tools: bool) -> tuple[TextStateMachine, str]:
        """Return what splits an answer into its parts, and the part that is open after `start`."""
        marks = self._calling if has_tools else self._plain
        thinks = marks.has_thinking and marks.rfind_think_start(start) > marks.rfind_think_end(
            start
        )
        part = marks.response_initial_state or ("reasoning" if thinks else "normal")
        return make_text_state_machine(marks), part

    def read_calls(self, text: str, tools: Any) -> list[dict[str, Any]]:
        """Return the calls in `text`, which stood between a call's marks, if it is well formed."""
        with contextlib.suppress(Exception):  # the parsers expect a model that makes no mistakes
            parsed = self._parser.parse_tool_call(text, tools)
            return [_call(each) for each in (parsed if isinstance(parsed, list) else [parsed])]
        return []

    def split_calls(self, answer: str, tools: Any) -> tuple[str, list[dict[str, Any]]]:
        """Return an answer's words before its first call, and its calls; if all can be read."""
        if not self.reads_calls or not self._parser.tool_call_start:
            return answer, []
        words, *marked = answer.split(self._parser.tool_call_start)
        end = self._parser.tool_call_end
        calls = [self.read_calls(text.partition(end)[0] if end else text, tools) for text in marked]
        return (words, [*chain(*calls)]) if all(calls) else (answer, [])


def _call(parsed: Any) -> dict[str, Any]:
    arguments = parsed.get("arguments", {} if parsed.keys() <= {"name", "id"} else None)
    arguments = json.loads(arguments) if isinstance(arguments, str) else arguments
    if not isinstance(parsed["name"], str) or not isinstance(arguments, dict):
        raise ValueError(parsed)
    json.dumps(arguments)  # a parser of Python's syntax may give a set
    return {"id": parsed.get("id"), "name": parsed["name"], "arguments": arguments}


def _module(package: str, kind: Any, name: str) -> Any:
    try:
        return importlib.import_module(f"mlx_lm.{package}.{kind}") if kind else None
    except ImportError:
        raise MlxqError(f"The tokenizer of {name} names {kind!r}, which mlx-lm lacks.") from None


@dataclass(frozen=True)
class Opening:
    """What the server must know of an answer before its text."""

    prompt: list[int]
    splitter: tuple[TextStateMachine, str] | None  # None leaves the text whole
    parse_call: Callable[[str, Any], Any]


# The Opening, the prompt's tokens that are read with their total, or a piece of text.
Step = Opening | tuple[int, int] | str


@dataclass(frozen=True)
class Job:
    """One request, which is run with a function that sends each Step of its answer."""

    run: Callable[[Callable[[Step], None]], None]
    tools: Any
    streams: bool


class Abandoned(Exception):
    """The client or the server has gone before the answer's end."""


class Failed(BaseException):
    """A job raised `error`. mlx-lm's handler would answer any Exception with 404."""

    def __init__(self, error: Exception) -> None:
        self.error = error


class _OneModel(server.ModelProvider):
    """Whatever a request names, nothing is loaded."""

    def __init__(self, settings: argparse.Namespace, model: Any) -> None:
        super().__init__(settings)
        self.model = model

    def load(self, *_: Any, **__: Any) -> tuple[Any, Any]:
        return self.model, self.tokenizer


class Worker(server.ResponseGenerator):
    """mlx-lm's queue and its thread, which runs each Job in turn."""

    def __init__(self, model: Any, allowed_origins: list[str]) -> None:
        unused = dict.fromkeys(("model", "adapter_path", "draft_model", "chat_template"))
        # mlx-lm's handler reads these before a Job, which has its own, takes their place.
        sampling = dict.fromkeys(("temp", "top_p", "top_k", "min_p", "num_draft_tokens"), 0)
        settings = argparse.Namespace(
            **unused,
            **sampling,
            max_tokens=1,
            pipeline=False,
            trust_remote_code=False,
            allowed_origins=allowed_origins,
        )
        super().__init__(_OneModel(settings, model), LRUPromptCache())

    def generate(
        self, request: Any, generation_args: Any, progress_callback: Any = None
    ) -> tuple[Any, Iterator[Any]]:
        try:
            context, pieces = super().generate(request, generation_args, progress_callback)
            # A whole answer is awaited here, so that its failure can still set the status.
            return context, pieces if request.streams else iter(list(pieces))
        except Exception as error:
            raise Failed(error) from None

    def _serve_single(self, request: Any, stream: Any) -> None:
        queue, job, _ = request

        def send(step: Step) -> None:
            if self._stop:
                raise Abandoned("The server is stopping.")
            if isinstance(step, Opening):
                machine, start = step.splitter or (TextStateMachine(), "normal")
                queue.put(
                    server.GenerationContext(
                        True, True, step.parse_call, machine, start, step.prompt
                    )
                )
            else:
                queue.put(_piece(step) if isinstance(step, str) else step)

        try:
            job.run(send)
        except Exception as error:
            queue.put(error)
        else:
            # At "stop" the handler would drop text that it holds back as a possible marker.
            queue.put(_piece("", "length"))
            queue.put(None)


def _piece(text: str, finish_reason: str | None = None) -> server.Response:
    return server.Response(
        text, token=0, logprob=0.0, finish_reason=finish_reason, top_tokens=({},)
    )


class Handler(server.APIHandler):
    def send_json_headers(self, status: int) -> None:
        """Start a response, with the headers for an origin that is allowed."""
        self._set_completion_headers(status)
