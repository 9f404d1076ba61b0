"""A forward sweep of the calibration text: a block at a time, each on one batch after another."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Protocol

from mlxq.conversion.calibration.hooks import Observer
from mlxq.conversion.calibration.stages import Group, Stage, stages_of
from mlxq.conversion.calibration.statistics import Activations, Statistics
from mlxq.conversion.solvers import Solver
from mlxq.errors import DamagedModel
from mlxq.files.scratch import Scratch
from mlxq.network.replay import Replay
from mlxq.network.streaming import StreamedNetwork

# Is told of a block's first layer, and of all the text that is about to enter that block.
AtBlock = Callable[[str, Mapping[str, Replay]], None]


class Recipient(Protocol):
    """What the statistics are for: to be saved, or to quantize with at once."""

    def is_due(self, name: str) -> bool: ...

    def take(self, names: Sequence[str], statistics: Statistics | None) -> None: ...


@dataclass(frozen=True)
class Feed:
    """Batches on their way through one network: a language model, or its towers."""

    streamed: StreamedNetwork
    shares: Sequence[float]  # of each batch that is fitted; the rest is to validate on
    clean: Observer  # through the source's layers
    actual: Observer | None  # through those that are quantized so far

    @property
    def replays(self) -> list[Replay]:
        return [observer.replay for observer in (self.clean, self.actual) if observer]


@dataclass(frozen=True)
class ForwardSweep:
    """Gives `recipient` the statistics of the layers `own`, in the first feed's order."""

    feeds: Sequence[Feed]
    own: Collection[str]
    solver: Solver
    recipient: Recipient
    riders: Sequence[Replay] = ()  # other text, which passes each block in that block's turn
    at_block: AtBlock = lambda opening, replays: None
    progress: Callable[[int, int], None] = lambda done, total: None

    def run(self) -> None:
        first = self.feeds[0]
        stages = stages_of(first.streamed, first.actual is not None)
        for done, stage in enumerate(stages):
            self.progress(done, len(stages))
            self._stage(stage)
        self.progress(len(stages), len(stages))

    def _is_due(self, name: str) -> bool:
        return name in self.own and self.recipient.is_due(name)

    def _stage(self, stage: Stage) -> None:
        streamed, opening = self.feeds[0].streamed, stage.groups[0][0]
        due = [group for group in stage.groups if any(map(self._is_due, group))]
        watched = [group for group in due if not streamed.is_table(group[0])]
        advances = stage.opens_block and not streamed.is_table(opening)
        if advances:
            fed = {f"feed {n}": feed.clean.replay for n, feed in enumerate(self.feeds)}
            self.at_block(opening, fed | {f"rider {n}": r for n, r in enumerate(self.riders)})
            for rider in self.riders:
                rider.advance(opening)
        found: dict[str, Statistics] = {}
        with Scratch() as scratch:
            for feed in self.feeds if any(map(self._is_due, self.own)) else ():
                if groups := {g[0]: g for g in watched if self._shows_alike(feed, g[0])}:
                    for batch in range(len(feed.shares)):
                        self._gather(feed, batch, groups, found, scratch)
                elif advances:
                    # Or one batch would pass many blocks, and leave each one's result on disk.
                    for replay in feed.replays:
                        replay.advance(opening)
            for group in due:
                if (statistics := found.pop(group[0], None)) and not statistics.is_finite:
                    raise DamagedModel(
                        f"The model's values overflow at {group[0]}: its weights are damaged."
                    )
                self.recipient.take(list(filter(self._is_due, group)), statistics)

    def _shows_alike(self, feed: Feed, name: str) -> bool:
        """Return whether a feed's network calls a layer as the first does. Else it adds nothing."""
        ours, theirs = (
            (name in wiring.order, name in wiring.called_once, name in wiring.streams)
            for wiring in (self.feeds[0].streamed.wiring, feed.streamed.wiring)
        )
        return ours == theirs

    def _gather(
        self,
        feed: Feed,
        batch: int,
        groups: Mapping[str, Group],  # by the layer at which their inputs are taken
        found: dict[str, Statistics],
        scratch: Scratch,
    ) -> None:
        wiring, actual, names = feed.streamed.wiring, dict[str, Activations](), list(groups)

        def add(name: str, clean: Activations) -> None:
            if name not in found:
                layers = [self.feeds[0].streamed.layers[each] for each in groups[name]]
                matrices = 1 if clean.routes is None else layers[0].shape[0]
                batches = sum(len(each.shares) for each in self.feeds)
                found[name] = self.solver.observe(layers, matrices, batches, scratch)
            found[name].add(clean, actual.pop(name, None), feed.shares[batch])

        if feed.actual is None or names[0] not in wiring.called_once:
            feed.clean.observe(batch, names, add, runs_on=True)
            return
        feed.actual.observe(batch, names, actual.__setitem__, runs_on=False)
        # A layer that feeds no other in its part of the block ends that part, which is then kept.
        after = wiring.order.index(names[0]) + 1
        is_alone = wiring.shares_inputs.isdisjoint(wiring.order[after : after + 1])
        feed.clean.observe(batch, names, add, runs_on=is_alone or names[0] in wiring.streams)
