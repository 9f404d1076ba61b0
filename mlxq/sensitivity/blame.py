"""Each layer's share of a quantized model's KL."""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence

import mlx.core as mx
import numpy as np

from mlxq.arrays import Floats
from mlxq.listener import WEIGHING, Listener
from mlxq.network.gradients import NoGradients
from mlxq.network.held_block import one_block_held
from mlxq.network.layers import Call
from mlxq.network.streaming import StreamedNetwork, Subject
from mlxq.quantize.methods import Method
from mlxq.sensitivity.probe import Hook, Probe, by_window, without_spikes
from mlxq.tensors.ops import difference
from mlxq.text.windows import Windows

_CLEAR_OF_CHANCE = 0.75  # of the loss is left, at most, if the channels really cancel


class _RealErrors(Hook):
    """Sums what a finished model's errors cost, layer by layer."""

    def __init__(self, model: Subject, method: Method | None, windows: Windows) -> None:
        self._model, self._method, self._windows = model, method, windows
        self.losses = defaultdict[str, float](float)

    def at_layer(self, call: Call, gradient: mx.array) -> None:
        name, method = call.layer.name, self._method
        slopes = without_spikes(by_window(call, gradient))
        error = by_window(call, call.product(difference(self._model.weight(name), call.weight)))
        if method and method.sequential and call.role != "embedding":
            error = _varying(error, error.shape[1] // self._windows.shape[1])
        left = _uncancelled(error, slopes) if method and method.across_rows else 1
        self.losses[name] += left * loss_of(error, slopes) / self._windows.size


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
    hooks = [_RealErrors(*pair, windows) for pair in zip(models, methods, strict=True)]
    with Probe(source, windows, one_block_held(source)) as probe:
        for done, _ in enumerate(probe.backward(hooks), 1):
            listener.progress(WEIGHING, done, probe.steps)
    if not all(math.isfinite(sum(hook.losses.values())) for hook in hooks):
        raise NoGradients("The model's gradients overflow.")
    return [dict(hook.losses) for hook in hooks]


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
    together = np.square(effects.sum(axis=-1, dtype=np.float64)).sum()
    return float(together / apart) if together < _CLEAR_OF_CHANCE * apart else 1.0


def _varying(values: Floats, opening: int) -> Floats:
    """Return [windows, rows, width] less its mean, and less each window's `opening` rows.

    Attention rests on a window's first token, whose state is much the same whatever the text.
    """
    result, rest = np.zeros_like(values), values[:, opening:]
    count = rest.shape[0] * rest.shape[1]
    result[:, opening:] = rest - rest.sum(axis=(0, 1)) / (count + 1)  # or a lone row would vanish
    return result
