"""A backward pass through any model, with one block's activations and one weight in memory."""

import copy
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import IO, Any

import mlx.core as mx
import mlx.nn as nn
import numpy as np

from mlxq.errors import MlxqError
from mlxq.models.mlx_lm_bridge import experts_in_token_order
from mlxq.network.derivatives import Visit, differentiable_ops, with_derivative
from mlxq.network.layers import Call, overridden, tapped
from mlxq.network.streaming import StreamedNetwork
from mlxq.text.windows import Windows

Stream = Callable[[mx.array], mx.array]


@dataclass(frozen=True)
class _Step:
    """One call of a block. Its first argument, the residual stream, waits in a file."""

    block: nn.Module
    arguments: tuple[Any, ...]
    keywords: dict[str, Any]
    offset: int


class _Reached(Exception):
    def __init__(self, value: mx.array) -> None:
        self.value = value


class BackwardPass:
    """Call `forward`, then `backward`. Each block is run again when its gradients are due."""

    def __init__(self, streamed: StreamedNetwork, windows: Windows, scratch: IO[bytes]) -> None:
        self._streamed, self._tokens, self._scratch = streamed, mx.array(windows), scratch
        self._model = streamed.network.model
        blocks = getattr(self._model, "layers", [])
        self._blocks = {str(n): b for n, b in enumerate(blocks) if isinstance(b, nn.Module)}
        self._steps: list[_Step] = []
        self._last_result: Any = None

    def forward(self, tap: Callable[[Call], mx.array]) -> mx.array:
        """As `StreamedNetwork.forward`."""

        def record(block: nn.Module, run: Any, x: mx.array, *args: Any, **keywords: Any) -> Any:
            kept = {key: _snapshot(value) for key, value in keywords.items()}
            self._steps.append(
                _Step(block, tuple(map(_snapshot, args)), kept, self._scratch.tell())
            )
            self._set_aside(x)
            self._last_result = run(x, *args, **keywords)
            return self._last_result

        with self._instead_of_blocks(record):
            return self._streamed.forward(self._tokens, tap)

    def backward(self, gradient: mx.array, visit: Visit) -> None:
        """Carry back `gradient`, which is at what `forward` returned."""
        if not self._steps:
            self._pull(lambda _: self._model(self._tokens), mx.zeros(1), gradient, visit)
            return
        gradient = self._pull(self._after_blocks, _stream_in(self._last_result), gradient, visit)
        for step in reversed(self._steps):
            self._scratch.seek(step.offset)
            x = mx.array(np.load(self._scratch))
            gradient = self._pull(_rerun(step), x, gradient, visit)
        self._pull(self._before_blocks, mx.zeros(1), gradient, visit)

    def _set_aside(self, stream: mx.array) -> None:
        try:
            np.save(self._scratch, np.asarray(stream))
        except OSError as error:
            cause = f"a temporary file cannot be written ({error}). Set TMPDIR to another folder"
            raise OSError(error.errno, cause, tempfile.gettempdir()) from error

    def _before_blocks(self, _: mx.array) -> mx.array:
        def stop(block: nn.Module, run: Any, x: mx.array, *args: Any, **keywords: Any) -> Any:
            raise _Reached(x)

        with self._instead_of_blocks(stop):
            logits: mx.array = self._model(self._tokens)
        return logits

    def _after_blocks(self, stream: mx.array) -> mx.array:
        last = self._last_result
        result = stream if isinstance(last, mx.array) else (stream, *last[1:])
        with self._instead_of_blocks(lambda *args, **keywords: result):
            logits: mx.array = self._model(self._tokens)
        return logits

    def _pull(self, part: Stream, x: mx.array, gradient: mx.array, visit: Visit) -> mx.array:
        """The gradient at `x`, from the one at `part(x)`."""
        streamed = self._streamed

        def traced(x: mx.array) -> mx.array:
            def tap(call: Call) -> mx.array:
                if call.layer.name == streamed.head and call.role == "linear":
                    raise _Reached(call.inputs)
                return with_derivative(call, x, visit)

            try:
                with tapped(
                    streamed.layers, self._tokens, lambda of: streamed.weight(of.name), tap
                ):
                    return part(x)
            except _Reached as reached:
                return reached.value

        self._model.train()  # which takes the paths that have derivatives
        try:
            with differentiable_ops(), experts_in_token_order():
                _, (pulled,) = mx.vjp(traced, [x], [gradient])
                mx.eval(pulled)
        except (ValueError, RuntimeError) as error:
            raise MlxqError(f"MLX cannot take this model's gradients: {error}") from error
        finally:
            self._model.eval()
        return pulled

    @contextmanager
    def _instead_of_blocks(self, stand_in: Callable[..., Any]) -> Iterator[None]:
        """`stand_in` gets the block, the block's own call and its arguments."""

        def members(base: Any) -> dict[str, Any]:
            def call(block: nn.Module, *args: Any, **keywords: Any) -> Any:
                return stand_in(block, base.__call__.__get__(block), *args, **keywords)

            return {"__call__": call}

        with overridden(self._blocks, members):
            yield


@contextmanager
def backward_pass(streamed: StreamedNetwork, windows: Windows) -> Iterator[BackwardPass]:
    with tempfile.TemporaryFile(buffering=0, prefix="mlxq-") as scratch:
        yield BackwardPass(streamed, windows, scratch)


def _rerun(step: _Step) -> Stream:
    return lambda x: _stream_in(step.block(x, *step.arguments, **step.keywords))


def _stream_in(result: Any) -> mx.array:
    """A few blocks return more than the residual stream, after it."""
    stream: mx.array = result if isinstance(result, mx.array) else result[0]
    return stream


def _snapshot(argument: Any) -> Any:
    """A cache as it was before the block added to it."""
    is_cache = hasattr(argument, "update_and_fetch")
    return copy.deepcopy(argument) if is_cache else argument
