"""How much an error in a vision tower costs. No gradient reaches it, so it is tried."""

from collections.abc import Mapping
from dataclasses import replace

import mlx.core as mx

from mlxq.conversion.seeing import Seeing
from mlxq.converters.checkpoint import LazyTensor
from mlxq.evaluate.pictures import evaluate_pictures
from mlxq.listener import Listener
from mlxq.quantize.formats import WeightFormat

_CHATS = 2


def rounding_kl(seeing: Seeing, formats: Mapping[str, WeightFormat], listener: Listener) -> float:
    """Return the KL on answers about pictures, were these layers plainly rounded."""
    assert seeing.streamed is not None

    def rounded(tensor: LazyTensor, format_: WeightFormat) -> LazyTensor:
        def change(rows: mx.array) -> mx.array:
            return format_.decode(*format_.encode(rows.astype(mx.float32)))

        return tensor.rowwise(change, dtype=mx.float32)

    towers = seeing.sight.towers
    changed = {f"{n}.weight": rounded(towers.weights[f"{n}.weight"], f) for n, f in formats.items()}
    trial = replace(seeing.sight, towers=replace(towers, weights={**towers.weights, **changed}))
    return evaluate_pictures(seeing.streamed, [trial], seeing.chats[:_CHATS], listener)[0].kl
