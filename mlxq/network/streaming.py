"""A model's own forward pass in float32, with a piece of one weight in memory at a time."""

import math
import traceback
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cached_property, partial
from itertools import pairwise
from typing import Any

import mlx.core as mx
from mlx.utils import tree_unflatten

from mlxq.cpu.fast_ops import fast_ops
from mlxq.device import array_values
from mlxq.errors import MODEL_FAULTS, MlxqError
from mlxq.models.mlx_lm_bridge import delta_rule_replaced, experts_in_token_order
from mlxq.network.build import Network
from mlxq.network.delta_rule import chunked_delta_rule
from mlxq.network.layers import Call, Tap, Weights, quantizable_layers, tapped
from mlxq.network.products import linear
from mlxq.network.wiring import Sample, norms_of, trace, watching_norms
from mlxq.tensors.checkpoint import LazyTensor
from mlxq.tensors.extents import read_ahead
from mlxq.text.windows import Windows

_BATCH_TOKENS = 2048  # enough that reading a weight takes little time beside using it
_READ_AHEAD_BYTES = 2**29
_LAYERS_A_TURN = 16  # a block's many batches need the disk started on its layers only once
_PASSES_ON = ("mlx.", "numpy.", "mlxq.patches")  # modules that only hand a caller's fault on


class ReachedHead(Exception):
    """Ends a forward pass at the head's input."""

    def __init__(self, hidden: mx.array) -> None:
        self.hidden = hidden


def _as_float32(tensor: mx.array) -> mx.array:
    return tensor.astype(mx.float32) if mx.issubdtype(tensor.dtype, mx.floating) else tensor


def is_the_models(error: Exception) -> bool:
    """Return whether `error` arose in the model's class, and not in mlxq or on the device."""
    frames = traceback.walk_tb(error.__traceback__)
    modules = [str(frame.f_globals.get("__name__")) for frame, _ in frames]
    origin = next(name for name in reversed(modules) if not name.startswith(_PASSES_ON))
    return origin.startswith("mlxq.models.") or not origin.startswith("mlxq.")


class StreamedNetwork:
    def __init__(self, network: Network, sample: Sample | None = None) -> None:
        self.network, self.sample = network, sample or Sample()
        self.layers = quantizable_layers(network.model)
        large = {f"{name}.weight" for name in self.layers}
        small = [(k, _as_float32(v.load())) for k, v in network.weights.items() if k not in large]
        mx.eval([tensor for _, tensor in small])
        if small:
            network.model.update(tree_unflatten(small))
        self.resident_bytes = sum(tensor.nbytes for _, tensor in small)
        norms = norms_of(network.model)
        with self._running():
            self.wiring = trace(network.model, self.layers, norms, self.weight, self.sample)
        self._norms = {name: norms[name] for name in self.wiring.streams.values()}
        self._following = dict(pairwise(self.wiring.order))
        self._asked_for = deque[str](maxlen=_LAYERS_A_TURN)
        self.head = self.wiring.head
        self.order = list(dict.fromkeys((*self.wiring.order, *self.layers)))  # uncalled ones last
        # When each layer is due. A tied embedding is due as the head.
        called = filter(None, (*self.wiring.order, self.head))
        self.places = {name: place for place, name in enumerate(called)}
        self._streams: dict[str, mx.array] = {}

    def weight(self, name: str) -> LazyTensor:
        return self.network.weights[f"{name}.weight"]

    def is_table(self, name: str) -> bool:
        """Return whether a layer is only looked up."""
        return self.layers[name].kind == "embedding" and name != self.head

    @property
    def is_mixture(self) -> bool:
        return any(layer.kind == "experts" for layer in self.layers.values())

    @cached_property
    def read_shares(self) -> dict[str, float]:
        """How much of each layer one token reads. Of a table that is next to nothing."""
        return {
            name: min(1, rows / math.prod(self.layers[name].shape[:-2]))
            for name, rows in self.wiring.uses.items()
        }

    def batches(self, windows: Windows, tokens: int | None = None) -> list[Windows]:
        """Split `windows` so that a batch has at most `tokens`, and no array of it is too large."""
        fitting = min(tokens or _BATCH_TOKENS, array_values() // max(1, self.wiring.widest))
        step = max(1, fitting // windows.shape[1])
        return [windows[start : start + step] for start in range(0, len(windows), step)]

    def forward(
        self,
        tokens: Windows,
        tap: Tap = Call.apply,
        weights: Weights | None = None,
        around: Callable[[Callable[[], mx.array]], mx.array] = lambda run: run(),
        inputs: Mapping[str, Any] | None = None,
    ) -> mx.array:
        """Return the head's input for `tokens`, [windows, length]; the logits if there is no head.

        `tap` gives each layer's output in place of the layer. The head is left to `logits`,
        because its output for a whole batch can be larger than any weight. `around` runs the
        model, once every layer is tapped. `inputs` are its other arguments.
        """
        ids = mx.array(tokens)

        def evaluate(call: Call) -> mx.array:
            mx.eval(call.inputs)
            if self.is_head(call):
                raise ReachedHead(call.inputs)
            self._read_ahead(call.layer.name)
            output = tap(call)
            mx.async_eval(output)  # the next layer waits for it
            return output

        def keep_stream(norm: str, x: mx.array) -> None:
            self._streams = {norm: x}

        try:
            with (
                self._running(),
                tapped(self.layers, ids, weights or self.weight, evaluate),
                watching_norms(self._norms, keep_stream),
            ):
                logits = around(partial(self.network.model, ids, **(inputs or {})))
                mx.eval(logits)
                return logits
        except ReachedHead as reached:
            return reached.hidden
        finally:
            self._streams = {}

    def is_head(self, call: Call) -> bool:
        return call.layer.name == self.head and call.role == "linear"

    def stream_of(self, call: Call) -> mx.array | None:
        """Return the residual stream that this call's output is about to be added to, if it is."""
        return self._streams.get(self.wiring.streams.get(call.layer.name, ""))

    def logits(self, hidden: mx.array, head: LazyTensor | None = None) -> mx.array:
        """Return the model's output, [n, vocabulary], for [n, width] of what `forward` returned."""
        return self.after_head(self.head_output(hidden, head))

    def head_output(self, hidden: mx.array, head: LazyTensor | None = None) -> mx.array:
        """Apply the head alone, with its own weight unless `head` is given."""
        if self.head is None:
            return hidden
        module = self.layers[self.head].module
        output = linear(hidden, head or self.weight(self.head))
        return output + module["bias"] if "bias" in module else output

    def after_head(self, output: mx.array) -> mx.array:
        """Apply the scaling or cap that some models put after their head."""
        if self.head is None or self.wiring.plain_head:
            return output

        def only_head(call: Call) -> mx.array:
            return output[None] if self.is_head(call) else call.zeros()

        # Only the model knows what follows its head, so it runs on one token up to there.
        token = mx.zeros((1, 1), mx.int32)
        with self._running(), tapped(self.layers, token, self.weight, only_head):
            logits: mx.array = self.network.model(token)[0]
            mx.eval(logits)
        return logits

    @contextmanager
    def _running(self) -> Iterator[None]:
        delta_rule = partial(chunked_delta_rule, lambda a, b: a @ b)
        try:
            with fast_ops(), experts_in_token_order(), delta_rule_replaced(delta_rule):
                yield
        except MODEL_FAULTS as error:
            if isinstance(error, RuntimeError) or not is_the_models(error):
                raise
            folder = next(iter(self.network.weights.values())).file.parent
            cause = " ".join(str(error).split())[:300]
            raise MlxqError(f"The model in {folder} cannot be run: {cause}") from error

    def _read_ahead(self, name: str) -> None:
        following = self._following.get(name)
        if following and following not in self._asked_for and self.network.has_values:
            self._asked_for.append(following)
            if self.weight(following).nbytes <= _READ_AHEAD_BYTES:
                read_ahead(self.weight(following).extents)


@dataclass(frozen=True)
class Subject:
    """A network to score, with some of its layers' weights replaced."""

    streamed: StreamedNetwork
    replaced: Mapping[str, LazyTensor] = field(default_factory=dict)
    splits_head: bool = False  # whether to measure the head's part of the loss

    def weight(self, name: str) -> LazyTensor:
        return self.replaced.get(name) or self.streamed.weight(name)
