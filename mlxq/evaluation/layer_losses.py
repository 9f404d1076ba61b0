"""Each layer's share of a quantized model's KL, from one backward pass through its source."""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from functools import partial

import mlx.core as mx
import numpy as np

from mlxq.arrays import Floats
from mlxq.evaluation.probe import BACKWARD_TOKENS, backward_tokens, by_window, probe
from mlxq.listener import BLAMING, Listener
from mlxq.network.gradients import NoGradients
from mlxq.network.layers import Call
from mlxq.network.streaming import StreamedNetwork, Subject
from mlxq.quantize.methods import Method
from mlxq.tensors.ops import difference
from mlxq.text.windows import Windows

WINDOW_TOKENS = 64
_BACKWARD_VALUES = 2**22  # in one array
_MOST_BATCHES = 2  # each reads the source three times


def probe_shape(source: StreamedNetwork) -> tuple[int, int]:
    """Return how many windows to weigh the layers on, and their length.

    A wide model gets fewer, as its estimates are sums over more channels and so vary less.
    """
    length = source.network.window_length(WINDOW_TOKENS)
    at_once = max(1, backward_tokens(source, _BACKWARD_VALUES) // length)
    return min(BACKWARD_TOKENS // length, _MOST_BATCHES * at_once), length


def layer_losses(
    source: StreamedNetwork,
    models: Sequence[Subject],
    methods: Sequence[Method | None],
    windows: Windows,
    listener: Listener,
) -> list[dict[str, float]]:
    """Estimate the KL of `source` with one layer taken from a model, for each layer and model.

    The head is left out, as is a layer that no gradient reaches. Where a model's method corrects
    errors, as gptq does, what is the same for every token does not count.
    """
    losses = [defaultdict[str, float](float) for _ in models]
    batches = source.batches(windows, backward_tokens(source, _BACKWARD_VALUES))
    visited = set[tuple[int, str]]()
    total = len(batches) * len(source.layers) + 1

    def visit(batch: int, call: Call, gradient: mx.array) -> None:
        name = call.layer.name
        slopes = by_window(call, gradient)
        for model, method, found in zip(models, methods, losses, strict=True):
            error = by_window(call, call.product(difference(model.weight(name), call.weight)))
            if method and method.feedback and call.role != "embedding":
                error = varying(error, error.shape[1] // windows.shape[1])
            left = _uncancelled(error, slopes) if method and method.gradients else 1
            found[name] += left * loss_of(error, slopes) / windows.size
        visited.add((batch, name))
        listener.progress(BLAMING, len(visited), total)

    listener.progress(BLAMING, 0, total)
    try:
        for place, batch in enumerate(batches):
            probe(source, batch, partial(visit, place))
    finally:
        listener.progress(BLAMING, total, total)
    if not all(math.isfinite(sum(found.values())) for found in losses):
        raise NoGradients("The model's gradients overflow.")
    return list(map(dict, losses))


def shares_of(
    kl: float, losses: Mapping[str, float], head: str | None, head_fraction: float
) -> dict[str, float]:
    """Split the measured `kl`: the head gets its measured part, and the rest goes as `losses`."""
    if not (total := sum(losses.values())):
        head_fraction = float(head_fraction > 0)
    shares = {name: kl * (1 - head_fraction) * loss / (total or 1) for name, loss in losses.items()}
    return shares | ({head: shares.get(head, 0) + kl * head_fraction} if head else {})


def loss_of(error: Floats, gradient: Floats) -> float:
    """Return the KL, summed over tokens, of `error` at a layer's output, [windows, rows, width].

    A window's tokens are summed before squaring: they meet the same wrong weights, so their errors
    add up, above all in attention's values. Output channels are squared apart, as their weights are
    rounded apart, and that takes most of the noise out of the estimate.
    """
    effects = np.einsum("wtc,wtc->wc", gradient, error)
    return float(np.square(effects, dtype=np.float64).sum()) / 2


def _uncancelled(error: Floats, gradient: Floats) -> float:
    """Return the share of `loss_of` that is left where output channels make up for each other."""
    effects = gradient * error
    apart = np.square(effects, dtype=np.float64).sum()
    return float(np.square(effects.sum(axis=-1, dtype=np.float64)).sum() / apart) if apart else 1.0


def varying(values: Floats, opening: int) -> Floats:
    """`values`, [windows, rows, width], less their mean and less each window's `opening` rows.

    Attention rests on a window's first token, whose state is much the same whatever the text.
    """
    result, rest = np.zeros_like(values), values[:, opening:]
    count = rest.shape[0] * rest.shape[1]
    result[:, opening:] = rest - rest.sum(axis=(0, 1)) / (count + 1)  # or a lone row would vanish
    return result
