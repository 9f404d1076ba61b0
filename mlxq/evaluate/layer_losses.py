"""Each layer's share of a quantized model's KL, from one backward pass through its source."""

import math
from collections import defaultdict
from dataclasses import replace

import mlx.core as mx
import numpy as np

from mlxq.converters.checkpoint import LazyTensor
from mlxq.converters.lazy_ops import difference
from mlxq.device import full_precision
from mlxq.evaluate.divergence import measure_divergence
from mlxq.evaluate.probe import BACKWARD_TOKENS, by_window, probe
from mlxq.listener import Listener
from mlxq.network.build import Network
from mlxq.network.gradients import NoGradients
from mlxq.network.layers import Call
from mlxq.network.streaming import StreamedNetwork
from mlxq.report.record import Report
from mlxq.text.tokenizer import Tokenizer
from mlxq.text.windows import Windows, held_out_windows

_TOKENS, _WINDOW_TOKENS = 512, 64


def with_layer_losses(
    report: Report,
    source: StreamedNetwork,
    model: Network,
    tokenizer: Tokenizer,
    listener: Listener,
    batch_tokens: int = BACKWARD_TOKENS,
) -> Report:
    """`report` with each layer's `kl`; as it was, after a warning, if they cannot be had."""
    length = source.network.window_length(_WINDOW_TOKENS)
    windows = held_out_windows(tokenizer, _TOKENS // length, length)
    try:
        losses = layer_losses(source, model, windows, listener, batch_tokens)
    except NoGradients as error:
        listener.warn(f"The layers' shares of the KL are left out. {error}")
        return report
    layers = tuple(replace(layer, kl=losses.get(layer.name)) for layer in report.layers)
    return replace(report, layers=layers)


@full_precision()
def layer_losses(
    source: StreamedNetwork,
    model: Network,
    windows: Windows,
    listener: Listener,
    batch_tokens: int = BACKWARD_TOKENS,
) -> dict[str, float]:
    """For each layer, the KL of `source` with that one layer taken from `model`.

    The head's is measured and the others' estimated. A layer that no gradient reaches has none.
    """
    losses: defaultdict[str, float] = defaultdict(float)

    def visit(call: Call, gradient: mx.array) -> None:
        error = call.product(difference(model.weights[f"{call.layer.name}.weight"], call.weight))
        losses[call.layer.name] += loss_of(call, error, gradient) / windows.size

    head = model.weights.get(f"{source.head}.weight")
    for batch in source.batches(windows, batch_tokens):
        states = probe(source, batch, visit, listener)
        if source.head is not None and head is not None:
            losses[source.head] += (
                _head_loss(source, batch, states, head) * len(batch) / len(windows)
            )
    if not math.isfinite(sum(losses.values())):
        raise NoGradients("The model's gradients overflow.")
    return dict(losses)


def _head_loss(
    source: StreamedNetwork, batch: Windows, states: mx.array, head: LazyTensor
) -> float:
    return measure_divergence(
        batch,
        lambda rows: source.logits(states[rows]),
        lambda rows: source.logits(states[rows], head),
        source.wiring.vocabulary,
    ).kl


def loss_of(call: Call, error: mx.array, gradient: mx.array) -> float:
    """The KL, summed over tokens, that `error` at the call's output causes.

    A window's tokens are summed before squaring: they meet the same wrong weights, so their errors
    add up, above all in attention's values. Output channels are squared apart, as their weights are
    rounded apart, and that takes most of the noise out of the estimate.
    """
    effects = np.einsum("wtc,wtc->wc", by_window(call, gradient), by_window(call, error))
    return float(np.square(effects, dtype=np.float64).sum()) / 2
