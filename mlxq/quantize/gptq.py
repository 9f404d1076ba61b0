"""The `gptq` method: refit a matrix to the original's output, then round it with error feedback."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from mlxq.arrays import Floats
from mlxq.device import product
from mlxq.quantize import native
from mlxq.quantize.error_feedback import quantize_with_feedback
from mlxq.quantize.formats import WeightFormat
from mlxq.quantize.hessian import Hessian
from mlxq.quantize.imatrix import search
from mlxq.quantize.moments import Moments, Tokens
from mlxq.quantize.packing import Quantized
from mlxq.quantize.storage import Storage

# Each adds that fraction of the Hessian's diagonal to it: trust in the text, from much to little.
DAMPINGS = (0.01, 0.05, 0.25, 1.5)
_FLOOR = 0.01  # of the median diagonal entry, for channels that the text never woke
_LOOKUP_WEIGHT = 0.4  # of the same: a tied head is also read row by row, where all channels count
SWEEPS = 2
_FEWEST_TOKENS = 32  # on fewer, the best damping is chance


@dataclass(frozen=True)
class Candidate:
    """A matrix to fit, and the few rows of it on which the dampings are tried."""

    height: int
    sample: Floats  # its `sample_rows`
    weight_format: WeightFormat


@dataclass(frozen=True)
class FitInputs:
    """What the calibration text shows of the inputs that some matrices share."""

    moments: Moments  # of the tokens to fit; those to validate on are added once they have served
    validation: Callable[[], Iterable[Tokens]]
    validation_count: int
    importance: Floats  # imatrix's
    looked_up: bool = False  # the matrix is also an embedding


@dataclass(frozen=True)
class Fit:
    """Solves any rows of the matrices that it was made for."""

    moments: Moments
    hessian: Hessian
    refits: bool
    correction: Floats | None  # the refit as one matrix, where that saves time

    def target(self, weight: Floats, rows: slice) -> Floats:
        """Return the float rows whose output is nearest to the wanted one. `weight` is `rows`."""
        if not self.refits:
            return weight
        if self.correction is not None:
            return weight + product(weight, self.correction.T)
        return weight + self.hessian.solve(self.moments.slope(weight, rows)).T

    def quantize(self, target: Floats, weight_format: WeightFormat, storage: Storage) -> Quantized:
        return quantize_with_feedback(target, self.hessian, weight_format, storage, SWEEPS)


def sample_rows(height: int) -> slice:
    return slice(0, height, -(-height // native.ROWS))


def fit_matrices(
    candidates: Sequence[Candidate], inputs: FitInputs, storage: Storage
) -> Iterator[tuple[list[int], Fit | None]]:
    """Yield each fit, with the places of the candidates that take it. None is for `imatrix`.

    Some rows are fitted at each damping, and scored on tokens that this fit has not seen. The
    best damping is then used with all the text. Drop one fit before taking the next.
    """
    moments, places = inputs.moments, list(range(len(candidates)))
    chosen: dict[int, tuple[float, bool]] = {}
    if min(moments.count, inputs.validation_count) >= _FEWEST_TOKENS:
        chosen = _Trials(candidates, inputs, storage).choose()
    if plain := [place for place in places if place not in chosen]:
        yield plain, None
    for tokens in inputs.validation() if chosen else ():
        moments.add(tokens)
    for choice in sorted(set(chosen.values())):
        takers = [place for place in places if chosen.get(place) == choice]
        yield from _fits({place: candidates[place].height for place in takers}, inputs, *choice)


def _fits(
    heights: Mapping[int, int], inputs: FitInputs, damping: float, refits: bool
) -> Iterator[tuple[list[int], Fit | None]]:
    """Yield each fit, with the places of the matrices that it serves.

    A matrix's arithmetic must not depend on the others, which a resumed run may not have.
    """
    moments = inputs.moments
    if (hessian := _hessian(inputs, damping)) is None:
        yield list(heights), None
        return
    refits = refits and (moments.has_target or bool(moments.cross.any()))
    shifts = refits and not moments.has_target
    tall = [place for place, height in heights.items() if shifts and height > len(moments.cross)]
    if short := [place for place in heights if place not in tall]:
        yield short, Fit(moments, hessian, refits, None)
    if tall:
        yield tall, Fit(moments, hessian, refits, hessian.solve(moments.cross))


def _typical(moments: Moments) -> np.float32:
    diagonal = moments.gram.diagonal()
    return np.float32(np.median(diagonal[diagonal > 0]) if (diagonal > 0).any() else 1)


def _hessian(inputs: FitInputs, damping: float) -> Hessian | None:
    gram, typical = inputs.moments.gram, _typical(inputs.moments)
    lookups = _LOOKUP_WEIGHT * typical * inputs.looked_up
    with np.errstate(all="ignore"):
        return Hessian.of(gram, (gram.diagonal() + lookups) * damping + lookups + _FLOOR * typical)


class _Trials:
    """Each Cholesky factor serves all the candidates."""

    def __init__(
        self, candidates: Sequence[Candidate], inputs: FitInputs, storage: Storage
    ) -> None:
        self._candidates, self._inputs, self._storage = candidates, inputs, storage

    def choose(self) -> dict[int, tuple[float, bool]]:
        """Return the damping, and whether to refit, for each candidate that gains on `imatrix`."""
        plain = {
            place: self._loss(
                each,
                search(each.sample, self._inputs.importance, each.weight_format, self._storage),
            )
            for place, each in enumerate(self._candidates)
        }
        chosen: dict[int, tuple[float, bool]] = {}
        for refits in (True, False):  # a refit can fit the text's noise where feedback still pays
            for place, (loss, damping) in self._best(plain.keys() - chosen.keys(), refits).items():
                if loss < plain[place]:
                    chosen[place] = damping, refits
        return chosen

    def _best(self, places: set[int], refits: bool) -> dict[int, tuple[float, float]]:
        """Return the lowest validation loss of each candidate, and the damping that gave it."""
        best = dict.fromkeys(places, (np.inf, 0.0))
        for damping in DAMPINGS:
            for place, loss in self._losses(places, damping, refits).items():
                if loss > best[place][0]:
                    places.remove(place)
                best[place] = min(best[place], (loss, damping))
        return best

    def _losses(self, places: set[int], damping: float, refits: bool) -> dict[int, float]:
        if not places or (hessian := _hessian(self._inputs, damping)) is None:
            return {}
        fit, losses = Fit(self._inputs.moments, hessian, refits, None), {}
        for place in places:
            each = self._candidates[place]
            target = fit.target(each.sample, sample_rows(each.height))
            found = quantize_with_feedback(
                target, hessian, each.weight_format, self._storage, sweeps=0
            )
            losses[place] = self._loss(each, found)
        return losses

    def _loss(self, candidate: Candidate, quantized: Quantized) -> float:
        """Return the squared error of the sample's output on the validation tokens."""
        inputs, moments = self._inputs, self._inputs.moments
        dense, loss = quantized.dense(), 0.0
        for tokens in inputs.validation():
            wanted = moments.wanted(tokens, candidate.sample, sample_rows(candidate.height))
            loss += np.square(product(tokens.inputs, dense.T) - wanted, dtype=np.float64).sum()
        if inputs.looked_up:
            weight = _LOOKUP_WEIGHT * _typical(moments) * inputs.validation_count / moments.count
            loss += weight * np.square(dense - candidate.sample, dtype=np.float64).sum()
        return float(loss)
