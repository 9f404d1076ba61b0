"""One answer, in pieces as it comes."""

import contextlib
import functools
import time
from collections.abc import Generator
from dataclasses import replace

from mlxq.errors import MlxqError
from mlxq.formatting.lists import listed
from mlxq.listener import Listener
from mlxq.models.context_limit import Overflow
from mlxq.runtime.decoding import Decoder
from mlxq.runtime.kv_cache import Context
from mlxq.runtime.markup.events import Event, Text
from mlxq.runtime.markup.grammar import Shape
from mlxq.runtime.markup.reader import PlainReader, Reader, Stage
from mlxq.runtime.model import LoadedModel
from mlxq.runtime.options import GenerationOptions
from mlxq.runtime.prompt_cache import PromptCache, context_for
from mlxq.runtime.prompts import Prompt, constraint_for
from mlxq.runtime.steering import Steering
from mlxq.runtime.text_stream import Detokenizer, StopFilter
from mlxq.runtime.wired_memory import wired_memory


class Generation:
    """One answer. Its attributes are filled in as `pieces()` is read."""

    def __init__(
        self,
        model: LoadedModel,
        prompt: Prompt,
        options: GenerationOptions,
        listener: Listener,
        held: Context | PromptCache | None = None,  # what it shares with the prompt is not rerun
    ) -> None:
        check_prompt(model, prompt, listener)
        steering = None
        self._reader: Reader = PlainReader()
        if options.json_schema is not None:
            steering = Steering(
                constraint=constraint_for(model, prompt, Shape(options.json_schema))
            )
            prompt = replace(prompt, stop_ids=model.markup.end_ids)  # the grammar's, if raw too
            self._reader = model.markup.reader(prompt.ids, prompt.stage, ())
        self.stage = prompt.stage if steering is None else Stage.ANSWERING  # where `text` starts
        self.text = ""
        self.tokens: list[int] = []  # without the token that ended the text
        self.finish_reason = "length"  # or "stop", or "context"
        self.prompt_tokens = len(prompt.ids)
        self.reused_tokens = 0
        self.prompt_seconds = 0.0  # up to the first token
        self.decode_seconds = 0.0  # from the first token to the last in `tokens`
        self._model, self._prompt, self._options, self._listener = model, prompt, options, listener
        self._cache = held if isinstance(held, PromptCache) else None
        context = held.take(model, prompt) if isinstance(held, PromptCache) else held
        self.context = context_for(model, prompt, context)
        self.context.is_kept = held is not None
        self._decoder: Decoder | None = Decoder(model, self.context, options, steering)

    def pieces(self) -> Generator[str, None, None]:
        try:
            with contextlib.closing(self._pieces()) as pieces:
                for piece in filter(None, pieces):
                    self.text += piece
                    yield piece
        except MlxqError:
            self._cache = None  # the context may hold what a failed step left
            raise
        finally:
            self._decoder = None  # a chat keeps its answers, and this holds the draft's cache
            if self._cache:
                self._cache.keep(self.context, self.prompt_tokens)

    def settle(self) -> None:
        """Let another thread read the next piece."""
        if self._decoder:
            self._decoder.settle()

    @property
    def prefill_tps(self) -> float:
        run = self.prompt_tokens - self.reused_tokens
        return run / self.prompt_seconds if self.prompt_seconds else 0.0

    @property
    def decode_tps(self) -> float:
        """Return the tokens a second, or 0 until there are two tokens to time."""
        return (len(self.tokens) - 1) / self.decode_seconds if self.decode_seconds else 0.0

    def _pieces(self) -> Generator[str, None, None]:
        detokenizer = Detokenizer(self._model.tokenizer, self._prompt.lead_in)
        stops = StopFilter(self._options.stop)
        with wired_memory(self._listener), contextlib.closing(self._tokens()) as tokens:
            for token in tokens:
                yield stops.add(_words(self._reader.add(token, detokenizer.add(token))))
                if stops.stopped:
                    break
        if not stops.stopped:
            rest = self._reader.finish(detokenizer.finish(), self.finish_reason == "stop")
            yield stops.finish(_words(rest))
        if stops.stopped:
            self.finish_reason = "stop"

    def _tokens(self) -> Generator[int, None, None]:
        started, ids, limit = time.perf_counter(), self._prompt.ids, self._model.limit
        if not (limit and limit.overflow is Overflow.SLIDES and len(ids) > limit.length):
            progress = functools.partial(self._listener.progress, "Reading the prompt")
            self.reused_tokens = self.context.move_to(ids[:-1], progress)
        assert self._decoder, "an answer is read once"
        for token in self._decoder.tokens(ids):
            elapsed = time.perf_counter() - started
            self.prompt_seconds = self.prompt_seconds or elapsed
            if token in self._prompt.stop_ids:
                self.finish_reason = "stop"
                return
            self.decode_seconds = elapsed - self.prompt_seconds
            self.tokens.append(token)
            yield token
        if len(self.tokens) != self._options.max_tokens:
            self.finish_reason = "context"

    def warn_past_context(self) -> None:
        """Warn if the text passed the context. Call it after the text is shown, not inside it."""
        limit, seen = self._model.limit, self.prompt_tokens + len(self.tokens) - 1
        if limit is None:
            return
        context = f"the {limit.length} positions of {self._model.name}"
        if self.finish_reason == "context":
            self._listener.warn(f"The text was cut off: it fills {context}.")
        elif limit.overflow is Overflow.DEGRADES and self.prompt_tokens <= limit.length < seen:
            self._listener.warn(f"The text ran past {context}, so its end may be poor.")


def _words(events: list[Event]) -> str:
    return "".join(event.text for event in events if isinstance(event, Text))


def check_prompt(model: LoadedModel, prompt: Prompt, listener: Listener) -> None:
    ids = prompt.ids
    if prompt.dropped:
        dropped = listed(map(repr, prompt.dropped))
        listener.warn(f"Left out of the prompt, as {model.name} has no token for it: {dropped}.")
    if max(ids) >= model.vocabulary:
        raise MlxqError(
            f"The prompt holds the token {model.tokenizer.decode([max(ids)])!r} (id {max(ids)}), "
            f"but {model.name} has only {model.vocabulary} ids. Is its tokenizer the right one?"
        )
    if model.limit is None or len(ids) <= model.limit.length:
        return
    fault = f"The prompt has {len(ids)} tokens, and {model.name} has {model.limit.length} positions"
    if model.limit.overflow is Overflow.STOPS:
        raise MlxqError(f"{fault}. Shorten it.")
    slides = model.limit.overflow is Overflow.SLIDES
    listener.warn(f"{fault}, so {'only its end is read' if slides else 'the text may be poor'}.")
