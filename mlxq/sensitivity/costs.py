"""How much KL each layer would cause at each format, known before anything is quantized.

A few rows are really quantized. A row's error is in proportion to its norm, so their errors stand
for every row's, and each is taken against the gradients of all rows. That varies far less than
each against its own.
"""

import math
from collections import ChainMap, defaultdict
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import mlx.core as mx
import numpy as np
from numpy.typing import NDArray

from mlxq.arrays import Floats, view
from mlxq.cpu.threads import thread_count
from mlxq.device import product
from mlxq.files.array_journal import NamedArrays
from mlxq.network.gradients import NoGradients
from mlxq.network.layers import Call, Weights
from mlxq.quantize.formats import WeightFormat
from mlxq.sensitivity.blame import loss_of
from mlxq.sensitivity.probe import Hook, by_window, without_spikes
from mlxq.tensors.checkpoint import LazyTensor
from mlxq.tensors.chunks import float_chunks, take_rows

Costs = Mapping[str, Mapping[WeightFormat, float]]  # in nats per token, by layer
# Given a layer and the place of one of its matrices, returns what some rows become in a format.
Quantizers = Callable[[str, int], Callable[[Floats, WeightFormat], Floats]]

SAMPLE_ROWS, SAMPLE_EXPERTS = 32, 6
_Sums = NDArray[np.float64]  # one for each format


class _Trial:
    """One layer's sample rows, and the sums of its turn."""

    def __init__(
        self,
        weight: LazyTensor,
        formats: Sequence[WeightFormat],
        quantizer: Callable[[int], Callable[[Floats, WeightFormat], Floats]],
    ) -> None:
        self._weight, self._formats, self._quantizer = weight, formats, quantizer
        squares = [np.einsum("...c,...c->...", rows, rows).ravel() for rows in float_chunks(weight)]
        self._norms = np.sqrt(np.concatenate(squares)).reshape(-1, weight.shape[-2])
        self._errors: dict[int, Floats] = {}
        self._sums = np.zeros((len(self._norms), len(formats)))
        self._energies = np.zeros(len(self._norms))  # of each expert's inputs times its gradients

    def total(self) -> _Sums:
        """Return the KL summed over tokens. Experts that were not tried fare as those that were."""
        total: _Sums = self._sums.sum(axis=0) / 2
        if tried := [matrix for matrix in self._errors if self._energies[matrix]]:
            rates = np.median(self._sums[tried] / self._energies[tried, None], axis=0)
            total += rates * np.delete(self._energies, tried).sum() / 2
        return total

    def add_products(self, inputs: Floats, gradient: Floats, matrix: int = 0) -> None:
        """Take in [windows, rows, width] of each. A window's errors add up, as in `loss_of`."""
        errors = self._output_errors(inputs.reshape(-1, inputs.shape[-1]), matrix)
        for error, slopes in zip(np.split(errors, len(inputs)), gradient, strict=True):
            self._add_window(error, slopes, matrix)

    def add_experts(self, inputs: Floats, gradient: Floats, routes: NDArray[np.intp]) -> None:
        slopes = gradient * self._norms[routes]
        energies = np.einsum("wtc,wtc->wt", inputs, inputs).astype(np.float64)
        energies *= np.einsum("wtc,wtc->wt", slopes, slopes)
        self._energies += np.bincount(routes.ravel(), energies.ravel(), len(self._energies))
        for expert in list(self._errors) or set(_draw(self._energies, SAMPLE_EXPERTS).tolist()):
            sent = routes == expert
            errors = self._output_errors(inputs[sent], expert)
            for window, error in enumerate(np.split(errors, sent.sum(axis=1).cumsum()[:-1])):
                self._add_window(error, gradient[window, sent[window]], expert)

    def add_head(self, states: Floats, gradient: Floats) -> None:
        """Take in [tokens, width] of each. At the head, one token's error reaches no other."""
        squares = np.einsum("tv,tv,v->t", gradient, gradient, np.square(self._norms[0]))
        self._add(0, squares @ np.square(self._output_errors(states, 0)))

    def add_lookups(self, ids: NDArray[np.intp], gradient: Floats) -> None:
        columns = np.zeros(gradient.shape[-1])
        for tokens, slopes in zip(ids, gradient, strict=True):
            rows, places = np.unique(tokens, return_inverse=True)
            summed = product(np.eye(len(rows), dtype=np.float32)[:, places], slopes)
            columns += np.square(self._norms[0, rows]) @ np.square(summed)
        self._add(0, np.square(self._sample_errors(0)) @ columns)

    def add_unknown(self, call: Call, gradient: Floats) -> None:
        """Take in a layer whose arithmetic is not known, by trying noise on all of it."""
        noise = mx.random.normal(call.layer.shape, key=mx.random.key(0))
        noise *= mx.array(self._norms).reshape(*call.layer.shape[:-1], 1)
        error = by_window(call, call.product(call.weight.holding(noise)))
        variances = np.square(self._sample_errors(0)).mean(axis=1)
        self._add(0, 2 * loss_of(error, gradient) * variances)

    def _add_window(self, errors: Floats, gradient: Floats, matrix: int) -> None:
        slopes = gradient * self._norms[matrix]
        self._add(matrix, np.einsum("tj,tj->j", product(slopes, slopes.T) @ errors, errors))

    def _add(self, matrix: int, by_row: NDArray[np.floating]) -> None:
        self._sums[matrix] += by_row.reshape(len(self._formats), -1).mean(axis=1)

    def _output_errors(self, inputs: Floats, matrix: int) -> Floats:
        return product(inputs, self._sample_errors(matrix).T)

    def _sample_errors(self, matrix: int) -> Floats:
        """Return [formats × rows, columns]: each sample row's error, over the row's norm."""
        if matrix not in self._errors:
            norms, quantize = self._norms[matrix], self._quantizer(matrix)
            rows = _draw(norms, SAMPLE_ROWS if len(self._norms) == 1 else SAMPLE_ROWS // 2)
            sample = take_rows(self._weight, matrix * len(norms) + rows)
            errors = _side_by_side(partial(quantize, sample), self._formats) - sample
            errors /= np.maximum(norms[rows, None], 1e-30)
            self._errors[matrix] = errors.reshape(-1, errors.shape[-1])
        return self._errors[matrix]


class CostSums(Hook):
    """Sums what each layer of one block would cost at each of its `formats`."""

    def __init__(
        self,
        weights: Weights,
        head: str | None,
        formats: Mapping[str, Sequence[WeightFormat]],
        quantizers: Quantizers,
    ) -> None:
        self._weights, self._head, self._formats = weights, head, formats
        self._quantizers, self._trials = quantizers, dict[str, _Trial]()

    @np.errstate(all="ignore")  # sums that overflow are refused at the end
    def at_layer(self, call: Call, gradient: mx.array) -> None:
        if call.layer.name not in self._formats:
            return
        trial, slopes = self._trial(call.layer.name), without_spikes(by_window(call, gradient))
        if call.role == "embedding":
            trial.add_lookups(view(call.inputs).reshape(len(slopes), -1), slopes)
        elif call.role == "linear":
            trial.add_products(by_window(call, call.inputs), slopes)
        elif call.experts is not None:
            routes = view(call.experts).reshape(len(slopes), -1)
            trial.add_experts(by_window(call, call.inputs), slopes, routes)
        else:
            trial.add_unknown(call, slopes)

    @np.errstate(all="ignore")
    def at_head(self, states: Floats, gradient: Floats) -> None:
        if self._head and self._head in self._formats:
            self._trial(self._head).add_head(states, gradient)

    def take(self) -> NamedArrays:
        """Return each layer's sums so far, and start anew."""
        trials, self._trials = self._trials, {}
        return {name: trial.total() for name, trial in trials.items()}

    def _trial(self, name: str) -> _Trial:
        if name not in self._trials:
            self._trials[name] = _Trial(
                self._weights(name), self._formats[name], lambda n: self._quantizers(name, n)
            )
        return self._trials[name]


def costs_from(
    taken: Sequence[NamedArrays], formats: Mapping[str, Sequence[WeightFormat]], tokens: int
) -> Costs:
    """Add up what `CostSums` gave, turn by turn, on so many tokens."""
    sums = defaultdict[str, _Sums](lambda: np.zeros(()))
    for name, some in (item for turn in taken for item in turn.items()):
        sums[name] = sums[name] + some / tokens
    if not all(math.isfinite(some.sum()) for some in sums.values()):
        raise NoGradients("The model's gradients overflow.")
    return {name: dict(zip(formats[name], sums[name].tolist(), strict=True)) for name in sums}


def _side_by_side(
    solve: Callable[[WeightFormat], Floats], formats: Sequence[WeightFormat]
) -> Floats:
    """Solve each format. Those of one group size share a Hessian's factor, and a thread."""

    def of_group(group: int) -> dict[WeightFormat, Floats]:
        return {each: solve(each) for each in formats if each.group_size == group}

    with ThreadPoolExecutor(thread_count()) as pool:
        found = ChainMap(*pool.map(of_group, {each.group_size for each in formats}))
    return np.stack([found[each] for each in formats])


def _draw(chances: NDArray[np.floating], count: int) -> NDArray[np.intp]:
    """Return `count` places at even steps through the summed chances."""
    ends = chances.cumsum(dtype=np.float64)
    marks = (np.arange(count) + 0.5) * float(ends[-1]) / count
    return np.searchsorted(ends[:-1], marks)
