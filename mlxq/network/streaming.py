"""A model's own forward pass in float32, with one large weight in memory at a time."""

from collections.abc import Iterator
from contextlib import contextmanager
from itertools import pairwise

import mlx.core as mx
import numpy as np
from mlx.utils import tree_unflatten
from numpy.typing import NDArray

from mlxq.cpu.matmul import linear
from mlxq.cpu.swap import fast_ops
from mlxq.errors import MODEL_FAULTS, MlxqError
from mlxq.models.mlx_lm_bridge import experts_in_token_order
from mlxq.network.build import Network
from mlxq.network.layers import Call, Layer, Tap, quantizable_layers, tapped
from mlxq.network.wiring import trace, watching_norms


class _ReachedHead(Exception):
    def __init__(self, hidden: mx.array) -> None:
        self.hidden = hidden


def _as_float32(tensor: mx.array) -> mx.array:
    return tensor.astype(mx.float32) if mx.issubdtype(tensor.dtype, mx.floating) else tensor


class StreamedNetwork:
    def __init__(self, network: Network) -> None:
        self.network = network
        self.layers = quantizable_layers(network.model)
        large = {f"{name}.weight" for name in self.layers}
        small = [(k, _as_float32(v.load())) for k, v in network.weights.items() if k not in large]
        mx.eval([tensor for _, tensor in small])
        if small:
            network.model.update(tree_unflatten(small))
        self._following: dict[str, str] = {}
        with self._running():
            self.wiring = trace(network.model, self.layers, self._read)
        self._following = dict(pairwise(self.wiring.order))
        self.head = self.wiring.head
        self.order = list(dict.fromkeys((*self.wiring.order, *self.layers)))  # uncalled ones last
        self._streams: dict[str, mx.array] = {}

    def weight(self, name: str) -> mx.array:
        """A layer's weight as float32, read afresh."""
        weight = self.network.weights[f"{name}.weight"].load().astype(mx.float32)
        mx.eval(weight)
        return weight

    def forward(self, tokens: NDArray[np.int32] | mx.array, tap: Tap | None = None) -> mx.array:
        """The head's input for `tokens`, [windows, length]; the logits if there is no head.

        `tap` gives each layer's output in place of the layer. The head is left to `logits`,
        because its output for a whole batch can be larger than any weight.
        """
        ids = mx.array(tokens)
        wanted_norms = set(self.wiring.streams.values())

        def evaluate(call: Call) -> mx.array:
            mx.eval(call.inputs)
            if call.layer.name == self.head and call.role == "linear":
                raise _ReachedHead(call.inputs)
            output = tap(call) if tap else call.apply(call.weight())
            mx.eval(output)
            return output

        def keep_stream(norm: str, x: mx.array) -> None:
            if norm in wanted_norms:
                self._streams = {norm: x}

        try:
            with (
                self._running(),
                tapped(self.layers, ids, self._read, evaluate),
                watching_norms(self.network.model, keep_stream),
            ):
                logits: mx.array = self.network.model(ids)
                mx.eval(logits)
                return logits
        except _ReachedHead as reached:
            return reached.hidden
        finally:
            self._streams = {}

    def stream_of(self, call: Call) -> mx.array | None:
        """The residual stream that this call's output is about to be added to, if it is."""
        return self._streams.get(self.wiring.streams.get(call.layer.name, ""))

    def logits(self, hidden: mx.array, head_weight: mx.array) -> mx.array:
        """The model's output, [n, vocabulary], for [n, width] of what `forward` returned."""
        if self.head is None:
            return hidden
        module = self.layers[self.head].module
        output = linear(hidden, head_weight)
        if "bias" in module:
            output = output + module["bias"]
        if self.wiring.plain_head:
            return output

        def only_head(call: Call) -> mx.array:
            is_head = call.layer.name == self.head and call.role == "linear"
            return output[None] if is_head else call.zeros()

        # Only the model knows what follows its head, so it runs on one token up to there.
        token = mx.zeros((1, 1), mx.int32)
        with fast_ops(), tapped(self.layers, token, self._read, only_head):
            logits: mx.array = self.network.model(token)[0]
        return logits

    @contextmanager
    def _running(self) -> Iterator[None]:
        try:
            with fast_ops(), experts_in_token_order():
                yield
        except MODEL_FAULTS as error:
            folder = next(iter(self.network.weights.values())).file.parent
            cause = " ".join(str(error).split())[:300]
            raise MlxqError(f"The model in {folder} cannot be run: {cause}") from error

    def _read(self, layer: Layer) -> mx.array:
        weight = self.weight(layer.name)
        if following := self._following.get(layer.name):
            self.network.weights[f"{following}.weight"].read_ahead()
        return weight
