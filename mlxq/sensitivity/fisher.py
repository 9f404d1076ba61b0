"""The second moment of the loss's gradient at each layer's output, which the solvers heed."""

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
from mlxq.quantize.yaqa import band_for, loss_left
from mlxq.sensitivity.probe import Hook, by_window

_HEAVIEST_OPENING = 256
_MOST_LEFT = 0.97  # of a layer's loss: for a smaller gain its rows are solved apart


class FisherSums(Hook):
    """Sums the moments of one block's layers, by token and by pair of rows. Experts share them."""

    def __init__(self, layers: Collection[str], tokens: int) -> None:
        self._layers, self._tokens = layers, tokens
        self._openings = defaultdict[str, Floats](lambda: np.zeros((), np.float32))
        self._bands: dict[str, list[Floats]] = {}

    def at_layer(self, call: Call, gradient: mx.array) -> None:
        if call.role in ("linear", "experts") and call.layer.name in self._layers:
            self.add(call.layer.name, by_window(call, gradient))

    @np.errstate(all="ignore")  # sums that overflow show no gain
    def add(self, name: str, slopes: Floats) -> None:
        """Take in a batch's gradient, [windows, tokens, outputs]."""
        squares = np.einsum("wtc,wtc->wt", slopes, slopes)
        first_and_mean = np.array([squares[:, 0].sum(), squares.mean(axis=1).sum()])
        self._openings[name] = self._openings[name] + first_and_mean
        rows = slopes.reshape(-1, slopes.shape[-1])
        rows = rows * np.sqrt(token_weights(rows))[:, None]
        bands = panels(rows.shape[1], band_for(self._tokens))
        found = [product(rows[:, band].T, rows[:, band]) for band in bands]
        self._bands[name] = list(map(np.add, found, self._bands.get(name, [0] * len(found))))

    def take(self) -> tuple[NamedArrays, dict[str, float]]:
        """Return the sums, and the loss that feedback across rows leaves where it pays."""
        left = {name: loss_left(bands, self._tokens) for name, bands in self._bands.items()}
        left = {name: share for name, share in left.items() if share <= _MOST_LEFT}
        bands = {_band_key(name, n): g for name in left for n, g in enumerate(self._bands[name])}
        sums = dict(self._openings) | bands
        self._openings.clear()
        self._bands.clear()
        return sums, left


class Fisher:
    """What `FisherSums` found on so many tokens, which lies in these entries of a journal."""

    def __init__(self, journal: ArrayJournal, entries: Iterable[str], tokens: int) -> None:
        self._journal, self._entry_of = journal, dict[str, str]()
        self.band = band_for(tokens)
        for entry in entries:
            with journal.open(entry) as arrays:
                self._entry_of |= dict.fromkeys(arrays, entry)

    def has_bands(self, name: str) -> bool:
        return _band_key(name, 0) in self._entry_of

    def among(self, name: str, rows: slice) -> list[Floats]:
        """Return G for these rows, band by band."""
        with self._journal.open(self._entry_of[name]) as arrays:
            found = []
            for start in range(rows.start - rows.start % self.band, rows.stop, self.band):
                within = slice(max(0, rows.start - start), rows.stop - start)
                found.append(arrays[_band_key(name, start // self.band)][within, within])
            return found

    def opening_weight(self, names: Iterable[str]) -> float:
        """Return how many tokens a window's first counts for, in layers that share their inputs.

        Attention rests on it, so an error in its value reaches every token.
        """
        ratios = [1.0]
        for name in filter(self._entry_of.__contains__, names):
            with self._journal.open(self._entry_of[name]) as arrays:
                first, mean = arrays[name]
            ratios += [float(first / mean)] if 0 < mean < np.inf else []
        return min(max(ratios), _HEAVIEST_OPENING)


def _band_key(name: str, place: int) -> str:
    return f"{name} band {place}"
