"""What each layer of a vision tower costs. No gradient reaches a tower, so rounding it is tried."""

from collections.abc import Collection, Mapping
from dataclasses import replace

import mlx.core as mx

from mlxq.conversion.vision import VisionSetup
from mlxq.evaluation.vision import evaluate_pictures
from mlxq.listener import Listener
from mlxq.network.plain_rounding import rounded
from mlxq.quantize.allocation import typical_loss
from mlxq.quantize.formats import WeightFormat
from mlxq.sensitivity.costs import Costs

_CHATS = 2
_TRIED = WeightFormat(4, 32)
_PICTURE_SHARE = 0.5  # of a model's use: a tower's errors spare its text


def tower_costs(
    vision: VisionSetup, formats: Mapping[str, Collection[WeightFormat]], listener: Listener
) -> Costs:
    """Share out evenly the KL on answers about pictures, were these layers plainly rounded."""
    assert vision.streamed is not None
    model, keys = vision.vision_model, [f"{name}.weight" for name in formats]
    changed = {key: rounded(model.towers.weights[key], _TRIED, mx.float32) for key in keys}
    trial = replace(
        model, towers=replace(model.towers, weights={**model.towers.weights, **changed})
    )
    (score,) = evaluate_pictures(vision.streamed, [trial], vision.chats[:_CHATS], listener)
    rate = _PICTURE_SHARE * score.kl / len(formats) / typical_loss(_TRIED)
    return {name: {f: rate * typical_loss(f) for f in some} for name, some in formats.items()}
