"""The sums over tokens from which `gptq` fits a matrix.

X is the matrix's inputs in the original model, and Z those that it gets in the quantized one.
"""

from dataclasses import dataclass

import numpy as np

from mlxq.arrays import Floats
from mlxq.device import product
from mlxq.quantize.hessian import panels


@dataclass(frozen=True)
class Tokens:
    """A row for each of some tokens, scaled by the root of how much an error on it matters."""

    inputs: Floats  # Z, [n, columns]
    target: Floats  # the wanted output Y, [n, outputs]; or X - Z, if X W' is wanted


class Moments:
    """Matrices that read the same inputs, and have no target of their own, can share them."""

    def __init__(self, columns: int, outputs: int | None = None) -> None:
        self.has_target = outputs is not None
        self.count = 0
        self.cross = np.zeros((columns, outputs or columns), np.float32)  # Z'Y, or Z'(X - Z)
        self._gram = np.zeros((columns, columns), np.float32)
        self._is_mirrored = True

    def add(self, tokens: Tokens) -> None:
        z, self._is_mirrored = tokens.inputs, False
        self.count += len(z)
        differs = tokens.target.any()
        with np.errstate(all="ignore"):  # sums that overflow give no Hessian
            for panel in panels(z.shape[1]):
                self._gram[panel, : panel.stop] += product(z[:, panel].T, z[:, : panel.stop])
                if differs:
                    self.cross[panel] += product(z[:, panel].T, tokens.target)

    @property
    def gram(self) -> Floats:
        """Z'Z, [columns, columns]. Only its lower half is summed."""
        if not self._is_mirrored:
            for panel in panels(len(self._gram)):
                for earlier in panels(panel.start):
                    self._gram[earlier, panel] = self._gram[panel, earlier].T
            self._is_mirrored = True
        return self._gram

    def slope(self, weight: Floats, rows: slice) -> Floats:
        """Return Z'(wanted output - Z W'), [columns, n], for `weight`: these rows of the matrix."""
        if self.has_target:
            return self.cross[:, rows] - product(self.gram, weight.T)
        return product(self.cross, weight.T)

    def wanted(self, tokens: Tokens, weight: Floats, rows: slice) -> Floats:
        """Return the output that these rows should give on `tokens`, [n, rows]."""
        if self.has_target:
            return tokens.target[:, rows]
        return product(tokens.inputs + tokens.target, weight.T)
