"""The folders of one run, which differ only in their bits, on their way to disk."""

from collections.abc import Iterable, Sequence
from contextlib import ExitStack
from pathlib import Path

from mlxq.conversion.calibration.saved import LayerStatistics
from mlxq.conversion.calibration.statistics import Statistics
from mlxq.conversion.job import Job
from mlxq.conversion.layer_quantizer import LayerQuantizer
from mlxq.conversion.layer_writer import LayerWriter
from mlxq.conversion.plan import Plan
from mlxq.conversion.progress import QUANTIZING, RunProgress
from mlxq.conversion.solvers import Solver
from mlxq.ranks import Ranks
from mlxq.report.record import LayerRecord


class FolderWriters:
    """They last as long as `stack`. Layers that are already in a folder are kept."""

    def __init__(
        self,
        stack: ExitStack,
        job: Job,
        plans: Sequence[Plan],
        folders: Sequence[Path],
        solver: Solver | None,
        ranks: Ranks | None,
        listener: RunProgress,
    ) -> None:
        streamed = job.streamed
        towers = [n for n in job.layers if n not in streamed.layers and plans[0].formats.get(n)]
        self._order, self.quantizers = [*towers, *streamed.order], list[LayerQuantizer]()
        self._turns = sorted(self._order, key=lambda name: name == streamed.head)
        total = sum(bool(plan.formats[name]) for plan in plans for name in self._order)

        def written() -> int:
            return sum(len(each.writer.written) for each in self.quantizers)

        def advance(name: str) -> None:
            listener.progress(QUANTIZING, written(), total)

        for plan, folder in zip(plans, folders, strict=True):
            writer = stack.enter_context(LayerWriter(folder, plan, advance))
            writer.resume(ranks)
            self.quantizers.append(LayerQuantizer(job.layers, plan, writer, solver, ranks))
        if written():
            listener.note(f"Resuming: {written()} of {total} layers are done.")
        # A family is written block by block, unless each follows its own quantized layers.
        due = [(name, each) for name in self._turns for each in self.quantizers]
        if job.request.recipe.method.sequential:
            due = [(name, each) for each in self.quantizers for name in self._turns]
        sizes = [job.plan.weights[f"{n}.weight"].size for n, each in due if each.is_due(n)]
        listener.begin(QUANTIZING, [0] * written() + sizes)

    def is_due(self, name: str) -> bool:
        """Return whether any folder is still to solve this layer."""
        return any(each.is_due(name) and name not in each.plan.carried for each in self.quantizers)

    def has_written(self, names: Iterable[str]) -> bool:
        return not any(each.is_due(name) for name in names for each in self.quantizers)

    def take(self, names: Sequence[str], statistics: Statistics | LayerStatistics | None) -> None:
        """Quantize layers that share their inputs."""
        for each in self.quantizers:
            if due := [n for n in names if each.is_due(n) and n not in each.plan.carried]:
                each.take(due, statistics)

    def carry(self, names: Iterable[str]) -> None:
        """Write those of `names` that keep their source's codes."""
        for name in names:
            for each in self.quantizers:
                if name in each.plan.carried and each.is_due(name):
                    each.carry(name)

    def finish(self) -> list[tuple[LayerRecord, ...]]:
        """Write all that is left, and return each layer's record, in the model's order."""
        self.carry(self._turns)
        for each in self.quantizers:
            each.quantize_unseen(self._turns)
        records = [each.writer.finish() for each in self.quantizers]
        return [tuple(found[name] for name in self._order) for found in records]
