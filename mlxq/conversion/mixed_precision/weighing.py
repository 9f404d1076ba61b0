"""The backward sweep of a conversion, with each block's result in the journal."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from functools import lru_cache

import mlx.core as mx
import numpy as np

from mlxq.arrays import Floats, view
from mlxq.conversion.calibration.saved import SavedStatistics
from mlxq.conversion.job import Job
from mlxq.conversion.mixed_precision.allocation import trial_formats
from mlxq.conversion.solvers import Matrix, Solver
from mlxq.errors import MlxqError
from mlxq.files.array_journal import ArrayJournal
from mlxq.listener import WEIGHING, Listener
from mlxq.network.blocks import parts_of
from mlxq.network.gradients import Arrays, NoGradients
from mlxq.network.layers import Weights
from mlxq.network.replay import Replay
from mlxq.quantize.formats import WeightFormat
from mlxq.sensitivity.costs import SAMPLE_EXPERTS, Costs, CostSums, costs_from
from mlxq.sensitivity.fisher import Fisher, FisherSums
from mlxq.sensitivity.probe import Probe
from mlxq.sensitivity.shared_keys import blocks_sharing_keys, with_shared_keys
from mlxq.tensors.checkpoint import ALL

_PLACE = "backward"  # the entry that has how far the sweep is, and the gradients there


class Weighing:
    """`open` it before the forward sweep, which takes its text along. Then ask for the `costs`."""

    def __init__(
        self, jobs: Sequence[Job], saved: SavedStatistics, solver: Solver, journal: ArrayJournal
    ) -> None:
        self._job, self._saved, self._solver, self._journal = jobs[0], saved, solver, journal
        self._formats = _formats_to_try(jobs)
        # Layers that share their inputs come in a row, and share their Hessian's factors.
        self._matrix_statistics = lru_cache(SAMPLE_EXPERTS)(saved.matrix)
        self._running: tuple[Probe, Weights] | None = None
        self._done, self._steps = 0, 1 if self._formats else 0
        if _PLACE in journal:
            done, steps = journal.load(_PLACE)["steps"].tolist()
            if all(f"{kind} {n}" in journal for n in range(done) for kind in ("costs", "fisher")):
                self._done, self._steps = done, steps

    def open(self, stack: ExitStack, weights: Weights) -> list[Replay]:
        if self._done == self._steps:
            return []
        assert self._job.text is not None
        probe = stack.enter_context(Probe(self._job.streamed, self._job.text.probed, weights))
        self._running = probe, weights
        stack.callback(setattr, self, "_running", None)
        return [probe.replay]

    def costs(self, listener: Listener) -> Costs | None:
        """Return None, after a warning, for a model whose gradients cannot be had."""
        try:
            if self._running:
                self._sweep(*self._running, listener)
            sharing = blocks_sharing_keys(parts_of(self._job.streamed))
            return with_shared_keys(self._summed(with_head=True), sharing)
        except Exception as error:  # even a bug here must not hold back the model
            if isinstance(error, MlxqError | OSError) and not isinstance(error, NoGradients):
                raise
            self._done = 0
            cause = error if isinstance(error, NoGradients) else f"mlxq failed with {error!r}."
            listener.warn(f"{_without_gradients(self._job)} {cause}")
            return None
        finally:
            self._matrix_statistics.cache_clear()
            listener.progress(WEIGHING, 1, 1)

    def costs_before_head(self) -> Costs:
        """Return them less the head's, which scoring measures. A tied table's lookups count."""
        return self._summed(with_head=False)

    def _summed(self, with_head: bool) -> Costs:
        assert self._job.text is not None
        taken = [dict(self._journal.load(f"costs {step}")) for step in range(self._done)]
        if taken and not with_head:
            taken[0].pop(self._job.streamed.head or "", None)
        return costs_from(taken, self._formats, self._job.text.probed.size)

    def fisher(self) -> Fisher:
        assert self._job.text is not None
        entries = (f"fisher {step}" for step in range(self._done))
        return Fisher(self._journal, entries, self._job.text.probed.size)

    def _sweep(self, probe: Probe, weights: Weights, listener: Listener) -> None:
        streamed, method = self._job.streamed, self._job.request.recipe.method
        costs = CostSums(weights, streamed.head, self._formats, self._quantizer)
        solved = streamed.wiring.called_once & self._formats.keys() if method.across_rows else ()
        fisher = FisherSums(solved, probe.tokens)
        for gradients in probe.backward([costs, fisher], self._done, self._saved_gradients()):
            moments, left = fisher.take()
            eased = ((name, sums * left.get(name, 1)) for name, sums in costs.take().items())
            self._journal.save(f"costs {self._done}", eased)
            self._journal.save(f"fisher {self._done}", moments.items())
            self._done, self._steps = self._done + 1, probe.steps
            arrays = {
                f"{batch} {place}": view(array)
                for batch, some in enumerate(gradients)
                for place, array in enumerate(some)
            }
            self._journal.save(
                _PLACE, [*arrays.items(), ("steps", np.array([self._done, self._steps]))]
            )
            listener.progress(WEIGHING, self._done, self._steps + 1)

    def _saved_gradients(self) -> list[Arrays]:
        batches: dict[str, Arrays] = {}
        for key, values in self._journal.load(_PLACE).items() if self._done else ():
            if key != "steps":
                batches.setdefault(key.split()[0], []).append(mx.array(values))
        return list(batches.values())

    def _quantizer(self, name: str, index: int) -> Callable[[Floats, WeightFormat], Floats]:
        streamed = self._job.streamed
        seen = self._matrix_statistics(self._saved.first_of(name), index)

        def quantize(rows: Floats, weight_format: WeightFormat) -> Floats:
            matrix = Matrix(streamed.layers[name], streamed.weight(name), weight_format)
            ((_, prepared),) = self._solver.prepare([matrix], seen)
            return prepared.quantize(rows, ALL).dense()

        return quantize


def _formats_to_try(jobs: Sequence[Job]) -> dict[str, list[WeightFormat]]:
    """Return enough formats to allocate by for a layer that is free, and for another its own."""
    formats: dict[str, list[WeightFormat]] = {}
    for job in jobs:
        for name in job.layers_to_solve & job.streamed.layers.keys():
            sizes = job.budget.sizes.get(name) if job.budget else None
            own = trial_formats(list(sizes)) if sizes else [job.plan.formats[name]]
            formats[name] = list(dict.fromkeys(filter(None, (*formats.get(name, ()), *own))))
    return formats


def _without_gradients(job: Job) -> str:
    recipe, lost = job.request.recipe, "The layers' shares of the KL are left out"
    if recipe.has_budget:
        lost += ", and bits are shared out by the layers' sizes alone, which is a poorer guide"
    elif job.budget:
        lost += ", and all layers get the same bits"
    return f"{lost}."
