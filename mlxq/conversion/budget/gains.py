"""How much of each layer's loss error feedback will leave."""

import numpy as np

from mlxq.arrays import Floats
from mlxq.files.scratch import Scratch
from mlxq.quantize.hessian import Hessian
from mlxq.quantize.importance import token_weights

_CHANNELS = 256  # a budget's text is enough for so many, and they show the strongest directions
_DAMPING, _FLOOR = 0.05, 1e-3


class FeedbackGain:
    """Of feedback along one side of a matrix, from the second moment of its first channels."""

    def __init__(self, channels: int, scratch: Scratch) -> None:
        self._scratch, self._moment = scratch, scratch.reserve((min(channels, _CHANNELS),) * 2)

    def add(self, values: Floats) -> None:
        """Take in the layer's inputs, or the gradients at its output: [..., channels]."""
        rows = values.reshape(-1, values.shape[-1])
        with np.errstate(all="ignore"):
            some = rows[:, :_CHANNELS] * np.sqrt(token_weights(rows))[:, None]
            self._scratch.overwrite(self._moment, self._scratch.get(self._moment) + some.T @ some)

    @property
    def left(self) -> float:
        """A channel's error costs its diagonal entry without feedback, and its pivot with it."""
        moment = self._scratch.get(self._moment)
        diagonal = moment.diagonal()
        with np.errstate(all="ignore"):
            hessian = Hessian.of(moment, _DAMPING * diagonal + _FLOOR * diagonal.mean())
        return float(hessian.pivots.sum() / (diagonal + hessian.added).sum()) if hessian else 1.0
