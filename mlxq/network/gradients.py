"""A backward pass through any model, with one block's activations and one weight in memory."""

import copy
import re
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import partial
from typing import Any

import mlx.core as mx

from mlxq.arrays import in_mlx, view
from mlxq.errors import MlxqError
from mlxq.files.scratch import Scratch, Stored
from mlxq.models.mlx_lm_bridge import experts_in_token_order
from mlxq.network.blocks import PartCall, blocks_of, intercepted
from mlxq.network.derivatives import Visit, differentiable_ops, with_derivative
from mlxq.network.layers import Call, Weights, tapped
from mlxq.network.streaming import StreamedNetwork
from mlxq.text.windows import Windows

Arrays = list[mx.array]

# As MLX says that an op has no derivative, and Metal that a kernel is not yet implemented.
_NO_DERIVATIVE = re.compile(r"^ValueError: \[|\bNYI\b")


class NoGradients(MlxqError):
    """The model runs, but its gradients cannot be had."""


class _Reached(Exception):
    def __init__(self, value: mx.array) -> None:
        self.value = value


class BackwardPass:
    """One batch. Run it forward while `recording`, then `carry` its gradient back in steps."""

    def __init__(
        self, streamed: StreamedNetwork, windows: Windows, weights: Weights, scratch: Scratch
    ) -> None:
        self._streamed, self._weights, self._scratch = streamed, weights, scratch
        self._model, self._tokens = streamed.network.model, mx.array(windows)
        self._blocks = blocks_of(self._model)
        # Each call of a block, by its name and count. Its arrays wait on disk.
        self._calls: dict[tuple[str, int], PartCall] = {}
        self._last_result: Any = None

    @contextmanager
    def recording(self) -> Iterator[None]:
        """Keep what the blocks are given in one run, which may be paused and taken up again."""
        counts = Counter[str]()

        def record(call: PartCall) -> Any:
            counts[call.name] += 1
            if (key := (call.name, counts[call.name])) not in self._calls:
                self._calls[key] = _with_arguments(call, self._put_away)
            self._last_result = call.run()[0]
            return self._last_result

        with intercepted(self._blocks, record):
            yield

    @property
    def steps(self) -> int:
        """What follows the blocks, each of those, and what comes before them."""
        return len(self._calls) + 2 if self._calls else 1

    def carry(self, step: int, gradients: Arrays, visit: Visit) -> Arrays:
        """Return the gradients that the next step takes. The first takes the head's input's."""
        anchor, calls = [mx.zeros(1)], list(self._calls.values())
        if not calls:
            return self._vjp(lambda _: [self._model(self._tokens)], anchor, gradients, visit)
        if step == 0:
            return self._vjp(self._after_blocks, [_stream_in(self._last_result)], gradients, visit)
        if step > len(calls):
            return self._vjp(self._before_blocks, anchor, gradients, visit)
        call = _with_arguments(calls[-step], self._fetch)
        stream, call = call.arguments[0], replace(call, arguments=call.arguments[1:])
        inputs = [stream, *self._beside_stream(call)]
        return self._vjp(partial(self._rerun, call), inputs, gradients[:1], visit) + gradients[1:]

    def _put_away(self, argument: Any) -> Any:
        if hasattr(argument, "update_and_fetch"):  # a cache, before the block adds to it
            return copy.deepcopy(argument)
        is_states = isinstance(argument, mx.array) and argument.dtype == mx.float32
        return self._scratch.put(view(argument)) if is_states else argument

    def _fetch(self, argument: Any) -> Any:
        return in_mlx(self._scratch.get(argument)) if isinstance(argument, Stored) else argument

    def _is_per_token(self, value: Any) -> bool:
        is_states = isinstance(value, mx.array) and value.dtype == mx.float32
        return is_states and value.shape[:-1] == self._tokens.shape

    def _beside_stream(self, call: PartCall) -> Arrays:
        """Return what else a block is given for each token, as by Gemma's per-layer table."""
        return list(filter(self._is_per_token, (*call.arguments, *call.keywords.values())))

    def _rerun(self, call: PartCall, inputs: Arrays) -> Arrays:
        stream, traced = inputs[0], iter(inputs[1:])
        arguments = [next(traced) if self._is_per_token(a) else a for a in call.arguments]
        keywords = {
            k: next(traced) if self._is_per_token(a) else a for k, a in call.keywords.items()
        }
        return [_stream_in(call.own(stream, *arguments, **keywords))]

    def _before_blocks(self, _: Arrays) -> Arrays:
        """Return the first block's stream, and what each block is given beside its own."""
        given: Arrays = []

        def note(call: PartCall) -> Any:
            given.extend([] if given else call.arguments[:1])
            given.extend(self._beside_stream(replace(call, arguments=call.arguments[1:])))
            return self._last_result

        with suppress(_Reached), intercepted(self._blocks, note):
            self._model(self._tokens)
        return given

    def _after_blocks(self, inputs: Arrays) -> Arrays:
        last = self._last_result
        result = inputs[0] if isinstance(last, mx.array) else (inputs[0], *last[1:])
        with intercepted(self._blocks, lambda call: result):
            return [self._model(self._tokens)]

    def _vjp(
        self, part: Callable[[Arrays], Arrays], inputs: Arrays, gradients: Arrays, visit: Visit
    ) -> Arrays:
        """Return the gradients at `inputs`, from those at `part(inputs)`."""
        streamed = self._streamed

        def traced(*inputs: mx.array) -> Arrays:
            def tap(call: Call) -> mx.array:
                if streamed.is_head(call):
                    raise _Reached(call.inputs)
                return with_derivative(call, inputs[0], visit)

            try:
                with tapped(streamed.layers, self._tokens, self._weights, tap):
                    return part(list(inputs))
            except _Reached as reached:
                return [reached.value]

        self._model.train()  # which takes the paths that have derivatives
        try:
            with differentiable_ops(), experts_in_token_order():
                _, found = mx.vjp(traced, inputs, gradients)
                mx.eval(found)
        except (ValueError, RuntimeError) as error:
            if not _NO_DERIVATIVE.search(f"{type(error).__name__}: {error}"):
                raise
            raise NoGradients(f"MLX cannot take this model's gradients: {error}") from error
        finally:
            self._model.eval()
        return found


def _stream_in(result: Any) -> mx.array:
    """Return the residual stream in a block's result. A few blocks return more after it."""
    stream: mx.array = result if isinstance(result, mx.array) else result[0]
    return stream


def _with_arguments(call: PartCall, change: Callable[[Any], Any]) -> PartCall:
    keywords = {key: change(value) for key, value in call.keywords.items()}
    return replace(call, arguments=tuple(map(change, call.arguments)), keywords=keywords)
