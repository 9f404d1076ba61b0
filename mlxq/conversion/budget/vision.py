"""How much an error in a vision tower costs. No gradient reaches it, so it is tried."""

from collections.abc import Mapping
from dataclasses import replace

import mlx.core as mx

from mlxq.conversion.vision import VisionSetup
from mlxq.evaluation.scoring import rounded
from mlxq.evaluation.vision import evaluate_pictures
from mlxq.listener import Listener
from mlxq.quantize.formats import WeightFormat

_CHATS = 2


def rounding_kl(
    vision: VisionSetup, formats: Mapping[str, WeightFormat], listener: Listener
) -> float:
    """Return the KL on answers about pictures, were these layers plainly rounded."""
    assert vision.streamed is not None

    towers = vision.vision_model.towers
    changed = {
        f"{n}.weight": rounded(towers.weights[f"{n}.weight"], f, mx.float32)
        for n, f in formats.items()
    }
    trial = replace(
        vision.vision_model, towers=replace(towers, weights={**towers.weights, **changed})
    )
    return evaluate_pictures(vision.streamed, [trial], vision.chats[:_CHATS], listener)[0].kl
