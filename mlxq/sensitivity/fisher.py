"""The second moment of the loss's gradient at each layer's output, for the sequential methods."""

from collections import defaultdict
from collections.abc import Collection, Iterable

import mlx.core as mx
import numpy as np

from mlxq.arrays import Floats
from mlxq.device import product
from mlxq.files.array_journal import ArrayJournal, NamedArrays
from mlxq.network.layers import Call
from mlxq.quantize.hessian import panels
from mlxq.quantize.importance import token_weights
from mlxq.quantize.yaqa import BAND
from mlxq.sensitivity.probe import Hook, by_window

_HEAVIEST_OPENING = 256


class FisherSums(Hook):
    """Sums the moments of one block's plain layers: by token, and with `bands` by pair of rows."""

    def __init__(self, layers: Collection[str], bands: bool) -> None:
        self._layers, self._bands = layers, bands
        self._sums = defaultdict[str, Floats](lambda: np.zeros((), np.float32))

    def at_layer(self, call: Call, gradient: mx.array) -> None:
        if call.role == "linear" and call.layer.name in self._layers:
            self.add(call.layer.name, by_window(call, gradient))

    def add(self, name: str, slopes: Floats) -> None:
        """Take in a batch's gradient, [windows, tokens, outputs]."""
        sums = self._sums
        with np.errstate(all="ignore"):  # sums that overflow give no factor
            squares = np.einsum("wtc,wtc->wt", slopes, slopes)
            # At a window's first token, and at a mean one.
            sums[name] = sums[name] + np.array([squares[:, 0].sum(), squares.mean(axis=1).sum()])
            if not self._bands:
                return
            rows = slopes.reshape(-1, slopes.shape[-1])
            rows = rows * np.sqrt(token_weights(rows))[:, None]
            for place, band in enumerate(panels(rows.shape[1], BAND)):
                key = _band_key(name, place)
                sums[key] = sums[key] + product(rows[:, band].T, rows[:, band])

    def take(self) -> NamedArrays:
        """Return the sums so far, and start anew."""
        sums = dict(self._sums)
        self._sums.clear()
        return sums


class Fisher:
    """What `FisherSums` found, which lies in these entries of a journal."""

    def __init__(self, journal: ArrayJournal, entries: Iterable[str]) -> None:
        self._journal, self._entry_of = journal, dict[str, str]()
        for entry in entries:
            with journal.open(entry) as arrays:
                self._entry_of |= dict.fromkeys(arrays, entry)

    def has_bands(self, name: str) -> bool:
        return _band_key(name, 0) in self._entry_of

    def among(self, name: str, rows: slice) -> Floats:
        """Return G for some rows of one band."""
        place, start = divmod(rows.start, BAND)
        within = slice(start, start + rows.stop - rows.start)
        return self._read(_band_key(name, place))[within, within]

    def opening_weight(self, names: Iterable[str]) -> float:
        """Return how many tokens a window's first counts for, in layers that share their inputs.

        Attention rests on it, so an error in its value reaches every token.
        """
        sums = (self._read(name) for name in names if name in self._entry_of)
        ratios = [float(first / mean) for first, mean in sums if 0 < mean < np.inf]
        return min(max([1.0, *ratios]), _HEAVIEST_OPENING)

    def _read(self, key: str) -> Floats:
        with self._journal.open(self._entry_of[key]) as arrays:
            return arrays[key]


def _band_key(name: str, place: int) -> str:
    return f"{name} band {place}"
