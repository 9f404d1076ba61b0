"""The pass over the calibration text: a block at a time, each on one batch after another."""

from collections.abc import Callable
from contextlib import ExitStack

import numpy as np

from mlxq.conversion.layer_writer import LayerWriter
from mlxq.conversion.observing import Observer
from mlxq.conversion.solving import Solver
from mlxq.conversion.stages import Group, Stage, stages_of
from mlxq.conversion.statistics import Activations, Statistics
from mlxq.converters.checkpoint import LazyTensor
from mlxq.errors import DamagedModel
from mlxq.files.scratch import Scratch
from mlxq.network.blocks import find_parts
from mlxq.network.replay import Replay
from mlxq.network.streaming import StreamedNetwork
from mlxq.text.validation import validation_windows
from mlxq.text.windows import Windows


def calibrate(
    streamed: StreamedNetwork, windows: Windows, writer: LayerWriter, solver: Solver, feedback: bool
) -> None:
    """Quantize every layer that the text reaches.

    With `feedback`, each batch runs through the original layers and through the quantized ones. A
    layer so sees both the inputs that it had and those that it will get.
    """

    def quantized_so_far(name: str) -> LazyTensor:
        return writer.stored(name) if name in writer.written else streamed.weight(name)

    is_validation = validation_windows(len(windows))
    if feedback:
        windows = windows[np.argsort(is_validation, kind="stable")]
    batches, parts = streamed.batches(windows), find_parts(streamed)
    fitted = len(windows) - int(is_validation.sum()) if len(windows) > 1 else 7 / 8
    starts = np.cumsum([0, *map(len, batches)])[:-1]
    shares = np.clip((fitted - starts) / [*map(len, batches)], 0, 1).tolist()
    with ExitStack() as stack:

        def observer(weights: Callable[[str], LazyTensor]) -> Observer:
            return Observer(
                streamed, stack.enter_context(Replay(streamed, parts, batches, weights))
            )

        clean, actual = observer(streamed.weight), observer(quantized_so_far) if feedback else None
        run = _Pass(streamed, writer, solver, shares, clean, actual)
        for stage in stages_of(streamed, parts, feedback):
            if writer.is_complete:
                break
            run.stage(stage)


class _Pass:
    def __init__(
        self,
        streamed: StreamedNetwork,
        writer: LayerWriter,
        solver: Solver,
        fitted_shares: list[float],  # of each batch; the rest of it is to validate on
        clean: Observer,
        actual: Observer | None,
    ) -> None:
        self._streamed, self._writer, self._solver = streamed, writer, solver
        self._shares, self._clean, self._actual = fitted_shares, clean, actual

    def stage(self, stage: Stage) -> None:
        due = [group for group in stage.groups if any(map(self._writer.is_due, group))]
        watched = [group[0] for group in due if not self._is_table(group[0])]
        found: dict[str, Statistics] = {}
        with Scratch() as scratch:
            for batch in range(len(self._shares)):
                if watched:
                    self._gather(batch, watched, found, scratch)
                elif stage.opens_block and not self._is_table(stage.groups[0][0]):
                    # Or one batch would pass many blocks, and leave each one's result on disk.
                    for observer in filter(None, (self._clean, self._actual)):
                        observer.advance(batch, stage.groups[0][0])
            for group in due:
                self._quantize(group, found.pop(group[0], None))

    def _is_table(self, name: str) -> bool:
        return self._streamed.layers[name].kind == "embedding" and name != self._streamed.head

    def _gather(
        self, batch: int, names: list[str], found: dict[str, Statistics], scratch: Scratch
    ) -> None:
        wiring, actual = self._streamed.wiring, dict[str, Activations]()

        def add(name: str, clean: Activations) -> None:
            if name not in found:
                shape = self._streamed.layers[name].shape
                matrices = 1 if clean.routes is None else shape[0]
                found[name] = Statistics(matrices, shape[-1], len(self._shares), scratch)
            found[name].add(clean, actual.pop(name, None), self._shares[batch])

        if self._actual is None or names[0] not in wiring.called_once:
            self._clean.observe(batch, names, add, runs_on=True)
            return
        self._actual.observe(batch, names, actual.__setitem__, runs_on=False)
        # A layer that feeds no other in its part of the block ends that part, which is then kept.
        after = wiring.order.index(names[0]) + 1
        is_alone = wiring.shares_inputs.isdisjoint(wiring.order[after : after + 1])
        self._clean.observe(batch, names, add, runs_on=is_alone or names[0] in wiring.streams)

    def _quantize(self, group: Group, statistics: Statistics | None) -> None:
        if statistics and not statistics.is_finite:
            raise DamagedModel(
                f"The model's values overflow at {group[0]}: its weights are damaged."
            )
        self._solver.solve([name for name in group if self._writer.is_due(name)], statistics)
