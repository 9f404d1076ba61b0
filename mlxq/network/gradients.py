"""A backward pass through any model, with one block's activations and one weight in memory."""

import copy
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any

import mlx.core as mx

from mlxq.arrays import view
from mlxq.errors import MlxqError
from mlxq.files.scratch import Scratch, Stored
from mlxq.models.mlx_lm_bridge import experts_in_token_order
from mlxq.network.blocks import PartCall, blocks_of, intercepted
from mlxq.network.derivatives import Visit, differentiable_ops, with_derivative
from mlxq.network.layers import Call, Tap, tapped
from mlxq.network.streaming import StreamedNetwork
from mlxq.text.windows import Windows

Arrays = list[mx.array]


class NoGradients(MlxqError):
    """The model runs, but its gradients cannot be had."""


class _Reached(Exception):
    def __init__(self, value: mx.array) -> None:
        self.value = value


class BackwardPass:
    """Call `forward`, then `backward`. Each block is run again when its gradients are due."""

    def __init__(self, streamed: StreamedNetwork, windows: Windows, scratch: Scratch) -> None:
        self._streamed, self._windows, self._scratch = streamed, windows, scratch
        self._model, self._tokens = streamed.network.model, mx.array(windows)
        self._blocks = blocks_of(self._model)
        # Each block's call, without its first argument: the residual stream, which waits on disk.
        self._steps: list[tuple[PartCall, Stored]] = []
        self._last_result: Any = None

    def forward(self, tap: Tap) -> mx.array:
        """Run as `StreamedNetwork.forward` does."""

        def record(call: PartCall) -> Any:
            stream, *others = call.arguments
            keywords = {key: _snapshot(value) for key, value in call.keywords.items()}
            kept = replace(call, arguments=tuple(map(_snapshot, others)), keywords=keywords)
            self._steps.append((kept, self._scratch.put(view(stream))))
            self._last_result = call.run()[0]
            return self._last_result

        with intercepted(self._blocks, record):
            return self._streamed.forward(self._windows, tap)

    def backward(self, gradient: mx.array, visit: Visit) -> None:
        """Carry back `gradient`, which is at what `forward` returned."""
        anchor = [mx.zeros(1)]
        if not self._steps:
            self._vjp(lambda _: [self._model(self._tokens)], anchor, [gradient], visit)
            return
        last = [_stream_in(self._last_result)]
        (gradient,), beside = self._vjp(self._after_blocks, last, [gradient], visit), Arrays()
        for call, stream in reversed(self._steps):
            inputs = [mx.array(self._scratch.get(stream)), *self._beside_stream(call)]
            gradient, *others = self._vjp(partial(self._rerun, call), inputs, [gradient], visit)
            beside = others + beside
        self._vjp(self._before_blocks, anchor, [gradient, *beside], visit)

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
                with tapped(streamed.layers, self._tokens, streamed.weight, tap):
                    return part(list(inputs))
            except _Reached as reached:
                return [reached.value]

        self._model.train()  # which takes the paths that have derivatives
        try:
            with differentiable_ops(), experts_in_token_order():
                _, found = mx.vjp(traced, inputs, gradients)
                mx.eval(found)
        except ValueError as error:
            if not str(error).startswith("["):  # as MLX's messages do: [Primitive::vjp] ...
                raise
            raise NoGradients(f"MLX cannot take this model's gradients: {error}") from error
        finally:
            self._model.eval()
        return found


def _stream_in(result: Any) -> mx.array:
    """Return the residual stream in a block's result. A few blocks return more after it."""
    stream: mx.array = result if isinstance(result, mx.array) else result[0]
    return stream


def _snapshot(argument: Any) -> Any:
    """A cache as it was before the block added to it."""
    is_cache = hasattr(argument, "update_and_fetch")
    return copy.deepcopy(argument) if is_cache else argument
