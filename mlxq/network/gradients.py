"""A backward pass through any model, with one block's activations and one weight in memory."""

import copy
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import mlx.core as mx

from mlxq.cpu.arrays import view
from mlxq.errors import MlxqError
from mlxq.files.scratch import Scratch, Stored
from mlxq.models.mlx_lm_bridge import experts_in_token_order
from mlxq.network.blocks import PartCall, blocks_of, intercepted
from mlxq.network.derivatives import Visit, differentiable_ops, with_derivative
from mlxq.network.layers import Call, Tap, tapped
from mlxq.network.streaming import StreamedNetwork
from mlxq.text.windows import Windows

Stream = Callable[[mx.array], mx.array]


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
        if not self._steps:
            self._vjp(lambda _: self._model(self._tokens), mx.zeros(1), gradient, visit)
            return
        gradient = self._vjp(self._after_blocks, _stream_in(self._last_result), gradient, visit)
        for call, stream in reversed(self._steps):
            gradient = self._vjp(_rerun(call), mx.array(self._scratch.get(stream)), gradient, visit)
        self._vjp(self._before_blocks, mx.zeros(1), gradient, visit)

    def _before_blocks(self, _: mx.array) -> mx.array:
        def stop(call: PartCall) -> Any:
            raise _Reached(call.arguments[0])

        with intercepted(self._blocks, stop):
            logits: mx.array = self._model(self._tokens)
        return logits

    def _after_blocks(self, stream: mx.array) -> mx.array:
        last = self._last_result
        result = stream if isinstance(last, mx.array) else (stream, *last[1:])
        with intercepted(self._blocks, lambda call: result):
            logits: mx.array = self._model(self._tokens)
        return logits

    def _vjp(self, part: Stream, x: mx.array, gradient: mx.array, visit: Visit) -> mx.array:
        """Return the gradient at `x`, from the one at `part(x)`."""
        streamed = self._streamed

        def traced(x: mx.array) -> mx.array:
            def tap(call: Call) -> mx.array:
                if streamed.is_head(call):
                    raise _Reached(call.inputs)
                return with_derivative(call, x, visit)

            try:
                with tapped(streamed.layers, self._tokens, streamed.weight, tap):
                    return part(x)
            except _Reached as reached:
                return reached.value

        self._model.train()  # which takes the paths that have derivatives
        try:
            with differentiable_ops(), experts_in_token_order():
                _, (found,) = mx.vjp(traced, [x], [gradient])
                mx.eval(found)
        except ValueError as error:
            if not str(error).startswith("["):  # as MLX's messages do: [Primitive::vjp] ...
                raise
            raise NoGradients(f"MLX cannot take this model's gradients: {error}") from error
        finally:
            self._model.eval()
        return found


def _rerun(call: PartCall) -> Stream:
    return lambda x: _stream_in(call.own(x, *call.arguments, **call.keywords))


def _stream_in(result: Any) -> mx.array:
    """Return the residual stream in a block's result. A few blocks return more after it."""
    stream: mx.array = result if isinstance(result, mx.array) else result[0]
    return stream


def _snapshot(argument: Any) -> Any:
    """A cache as it was before the block added to it."""
    is_cache = hasattr(argument, "update_and_fetch")
    return copy.deepcopy(argument) if is_cache else argument
