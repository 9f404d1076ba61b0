"""Runs a model's whole step in C, outside MLX's graph, for one text or for several at once."""

import itertools
import sys
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import mlx.core as mx
import mlx.nn as nn
import numpy as np
from numpy.typing import NDArray

from mlxq.arrays import Floats, output
from mlxq.cpu.instructions import Op, Trace
from mlxq.cpu.program import Program
from mlxq.cpu.symbols import require
from mlxq.cpu.tracing import trace_step
from mlxq.cpu.whole_step_cache import AttentionCache, Layer, RecurrentCache
from mlxq.models.corrections.ropes import is_long_text, long_text, switch_length

_TOKENS_AT_ONCE = 256  # more would push the activations out of the processor's cache
_FAR_POSITION = 2**24  # past any window, and any length at which a model changes its ways


class Text(NamedTuple):
    """The next tokens of a text, and the cache that holds its earlier ones."""

    tokens: NDArray[Any]
    cache: list[Any]


class WholeStep:
    def __init__(self, model: nn.Module) -> None:
        """Raises `Untraceable`, or whatever the model raises at a symbol, if there can be none."""
        self._switch = switch_length(model) or sys.maxsize
        with long_text(True):
            trace = _steady_trace(model, _FAR_POSITION)
        self._long = self._short = Program(trace)
        if self._switch < sys.maxsize:  # LongRoPE has other factors for a short text
            with long_text(False):
                short = _steady_trace(model, min(self._switch - 1, _FAR_POSITION))
            self._short = Program(short)
        self._shapes, self._windows = trace.head_shapes, trace.windows()
        self._attended = [each.sizes[0] for each in trace.instructions if each.op is Op.ATTEND]
        self._wide: set[int] = set()
        self._state_width, self.vocabulary = trace.state_width, self._long.vocabulary

    def widen_caches(self, needs_float32: Sequence[bool]) -> None:
        """Keep some caches in float32, given a flag for each attention in the model's order."""
        self._wide = set(itertools.compress(self._attended, needs_float32))

    def make_cache(self) -> list[Any]:
        """Return one cache for each size of window, and one for any recurrent state."""
        layers = list(enumerate(zip(self._shapes, self._windows, strict=True)))
        attention = [
            AttentionCache(
                {index: shape for index, (shape, w) in layers if w == window}, window, self._wide
            )
            for window in sorted(set(self._windows))
        ]
        return [*attention, *([RecurrentCache(self._state_width)] if self._state_width else [])]

    def logits(self, texts: Sequence[Text], shape: Sequence[int]) -> mx.array:
        """Return float32 [*shape, vocabulary], with a row for each token of each text in turn."""
        result, out = output((*shape, self.vocabulary))
        self._run(texts, out.reshape(-1, self.vocabulary))
        return result

    def prefill(self, text: Text) -> None:
        self._run([text], None)

    def _run(self, texts: Sequence[Text], logits: Floats | None) -> None:
        done = 0
        for program, batch in self._batches(texts):
            positions = [cache[0].offset + np.arange(len(tokens)) for tokens, cache in batch]
            tokens = np.concatenate([text.tokens for text in batch])
            frames = program.frames(tokens, np.concatenate(positions))
            out = None if logits is None else logits[done : done + len(tokens)]
            program.run(tuple(map(_extended, batch)), frames, out)
            done += len(tokens)

    def _batches(self, texts: Sequence[Text]) -> Iterator[tuple[Program, list[Text]]]:
        """Cut the texts into batches, in order. A text that is cut has one part in each."""
        program, batch, room = self._short, list[Text](), _TOKENS_AT_ONCE
        for tokens, cache in texts:
            is_long = is_long_text() or cache[0].offset + len(tokens) > self._switch
            wanted = self._long if is_long else self._short
            for start in range(0, len(tokens), _TOKENS_AT_ONCE):
                part = tokens[start : start + _TOKENS_AT_ONCE]
                if batch and (len(part) > room or wanted is not program):
                    yield program, batch
                    batch, room = [], _TOKENS_AT_ONCE
                program, room = wanted, room - len(part)
                batch.append(Text(part, cache))
        if batch:
            yield program, batch


def _steady_trace(model: nn.Module, far: int) -> Trace:
    """Return the trace at position `far`, provided that a text's start has the same one."""
    trace = trace_step(model, far)
    require(trace == trace_step(model, 0), "the step changes with the length of the text")
    return trace


def _extended(text: Text) -> tuple[Any, ...]:
    """Make room in the text's cache, and return the text as `run_program` takes it."""
    offset, state = text.cache[0].offset, None
    layers: dict[int, Layer] = {}
    for cache in text.cache:
        cache.extend(len(text.tokens))
        if isinstance(cache, RecurrentCache):
            state = cache.values
        else:
            layers |= cache.layers
    return len(text.tokens), offset, state, tuple(layers[index] for index in range(len(layers)))
