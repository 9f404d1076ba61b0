"""The pass over the calibration text: a block at a time, each on one batch after another."""

from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from typing import Any

import mlx.core as mx
import numpy as np
from mlx.utils import tree_map

from mlxq.arrays import view
from mlxq.conversion.calibration.hooks import Observer
from mlxq.conversion.calibration.stages import Group, Stage, stages_of
from mlxq.conversion.calibration.statistics import Activations, Statistics
from mlxq.conversion.layer_quantizer import Solver
from mlxq.conversion.vision import VisionSetup
from mlxq.errors import DamagedModel
from mlxq.files.scratch import Scratch, Stored
from mlxq.listener import LOOKING, Listener
from mlxq.network.blocks import Parts, find_parts, with_arrays
from mlxq.network.replay import Replay
from mlxq.network.streaming import StreamedNetwork
from mlxq.network.vision import window_of
from mlxq.quantize.methods import Method
from mlxq.tensors.checkpoint import LazyTensor
from mlxq.text.validation import validation_windows
from mlxq.text.windows import Windows, joined

BatchInputs = Callable[[int], Mapping[str, Any]]  # what a batch has beside its tokens

_LONG_WINDOW, _LONG_EVERY = 2048, 3  # with feedback, one batch in three has such windows
_UNFUSED_WINDOW = 512  # where attention or a recurrence takes memory or time by the length


@dataclass(frozen=True)
class _Feed:
    """Batches on their way through one network."""

    method: Method
    streamed: StreamedNetwork
    parts: Parts
    shares: Sequence[float]  # of each batch that is fitted; the rest is to validate on
    clean: Observer  # through the original layers
    actual: Observer | None  # through those that are quantized so far

    @property
    def observers(self) -> list[Observer]:
        return [self.clean, self.actual] if self.actual else [self.clean]


def calibrate(
    streamed: StreamedNetwork,
    windows: Windows,
    opening: int,  # how many tokens, such as BOS, every window starts with
    vision: VisionSetup | None,
    solvers: Sequence[Solver],
    method: Method,
    listener: Listener,
) -> None:
    """Quantize every layer that the text or the pictures reach.

    With feedback, each batch runs through the original layers and through the quantized ones. A
    layer so sees both the inputs that it had and those that it will get. Without, one pass can
    serve several `solvers`.
    """
    feedback = method.feedback
    is_validation = validation_windows(len(windows))
    if feedback:
        windows = windows[np.argsort(is_validation, kind="stable")]
    batches = streamed.batches(windows)
    fitted = len(windows) - int(is_validation.sum()) if len(windows) > 1 else 7 / 8
    starts = np.cumsum([0, *map(len, batches)])[:-1]
    shares = np.clip((fitted - starts) / [*map(len, batches)], 0, 1).tolist()
    longest = streamed.network.window_length(
        _LONG_WINDOW if streamed.wiring.fuses_attention else _UNFUSED_WINDOW
    )
    for place in range(1, len(batches), _LONG_EVERY) if feedback else ():
        if shares[place] == 1:
            batches[place] = joined(batches[place], opening, longest)
    with ExitStack() as stack:
        feed = partial(_open_feed, stack, solvers[0], method)
        feeds = [feed(streamed, batches, shares, [lambda batch: {}] * 2)]
        if vision and vision.chats and not all(s.writer.is_complete for s in solvers):
            # The towers' own pass looks up the chats' text, so the tables must be final by then.
            tables = [name for name in streamed.wiring.order if _is_table(streamed, name)]
            for solver in solvers:
                solver.solve_unreached(tables, searches=True)
            feeds.append(
                _through_towers(vision, solvers, feed, stack.enter_context(Scratch()), listener)
            )
        _Pass(solvers, feeds, streamed.layers).run()


def _open_feed(
    stack: ExitStack,
    solver: Solver,
    method: Method,
    streamed: StreamedNetwork,
    batches: Sequence[Windows],
    shares: Sequence[float],
    inputs: Sequence[BatchInputs],  # for the original layers, and for the quantized ones
) -> _Feed:
    writer, parts = solver.writer, find_parts(streamed)

    def quantized_so_far(name: str) -> LazyTensor:
        return writer.stored(name) if name in writer.written else streamed.weight(name)

    def observer(weights: Callable[[str], LazyTensor], given: BatchInputs) -> Observer:
        replay = stack.enter_context(Replay(streamed, parts, batches, weights, given))
        return Observer(streamed, replay)

    actual = observer(quantized_so_far, inputs[-1]) if method.feedback else None
    return _Feed(method, streamed, parts, shares, observer(streamed.weight, inputs[0]), actual)


def _through_towers(
    vision: VisionSetup,
    solvers: Sequence[Solver],
    feed: Callable[..., _Feed],
    scratch: Scratch,
    listener: Listener,
) -> _Feed:
    """Quantize the towers' layers, and return the chats as the language model is given them."""
    assert vision.streamed is not None
    chats = vision.chats
    batches = [window_of(chat) for chat in chats]
    shares = (~validation_windows(len(chats))).astype(float).tolist() if chats[1:] else [7 / 8]
    towers = feed(vision.streamed.towers, batches, shares, [lambda n: chats[n].inputs] * 2)
    listener.progress(LOOKING, 0, len(chats))
    _Pass(solvers, [towers], vision.layers).run()

    def shelved(result: Any) -> Any:
        return with_arrays(result, lambda _, array: scratch.put(view(array)))

    seen = []  # for each chat, by each observer
    for batch in range(len(chats)):
        seen.append([shelved(observer.finish(batch)) for observer in towers.observers])
        listener.progress(LOOKING, len(seen), len(chats))

    def restored(observer: int, batch: int) -> Any:
        def read(leaf: Any) -> Any:
            return mx.array(scratch.get(leaf)) if isinstance(leaf, Stored) else leaf

        return tree_map(read, seen[batch][observer])

    return feed(vision.streamed.reader, batches, shares, [partial(restored, n) for n in (0, -1)])


def _is_table(streamed: StreamedNetwork, name: str) -> bool:
    return streamed.layers[name].kind == "embedding" and name != streamed.head


class _Pass:
    """Quantizes the layers `own`, in the order of the first feed's network."""

    def __init__(
        self, solvers: Sequence[Solver], feeds: Sequence[_Feed], own: Collection[str]
    ) -> None:
        self._solvers, self._feeds, self._own = solvers, feeds, own
        self._streamed = feeds[0].streamed

    def run(self) -> None:
        first = self._feeds[0]
        for stage in stages_of(self._streamed, first.parts, first.actual is not None):
            if not any(map(self._is_due, self._own)):
                break
            self._stage(stage)

    def _is_due(self, name: str) -> bool:
        return name in self._own and any(each.writer.is_due(name) for each in self._solvers)

    def _stage(self, stage: Stage) -> None:
        due = [group for group in stage.groups if any(map(self._is_due, group))]
        watched = [group for group in due if not _is_table(self._streamed, group[0])]
        opening = stage.groups[0][0]
        advances = stage.opens_block and not _is_table(self._streamed, opening)
        found: dict[str, Statistics] = {}
        with Scratch() as scratch:
            for feed in self._feeds:
                groups = {g[0]: g for g in watched if self._shows_alike(feed, g[0])}
                for batch in range(len(feed.shares)):
                    if groups:
                        self._gather(feed, batch, groups, found, scratch)
                    elif advances and opening in feed.streamed.wiring.order:
                        # Or one batch would pass many blocks, and leave each one's result on disk.
                        for observer in feed.observers:
                            observer.advance(batch, opening)
            for group in due:
                self._quantize(group, found.pop(group[0], None))

    def _shows_alike(self, feed: _Feed, name: str) -> bool:
        """Return whether a feed's network calls a layer as the first does. Else it adds nothing."""
        ours, theirs = (
            (name in wiring.order, name in wiring.called_once, name in wiring.streams)
            for wiring in (self._streamed.wiring, feed.streamed.wiring)
        )
        return ours == theirs

    def _gather(
        self,
        feed: _Feed,
        batch: int,
        groups: Mapping[str, Group],  # by the layer at which their inputs are taken
        found: dict[str, Statistics],
        scratch: Scratch,
    ) -> None:
        wiring, actual = feed.streamed.wiring, dict[str, Activations]()
        names, fisher = list(groups), self._solvers[0].fisher

        def add(name: str, clean: Activations) -> None:
            if name not in found:
                shape = self._streamed.layers[name].shape
                matrices = 1 if clean.routes is None else shape[0]
                batches = sum(len(each.shares) for each in self._feeds)
                found[name] = Statistics(
                    matrices, shape[-1], batches, scratch, feed.method.low_rank
                )
            opening = fisher.opening_weight(groups[name]) if fisher else 1
            found[name].add(clean, actual.pop(name, None), feed.shares[batch], opening)

        if feed.actual is None or names[0] not in wiring.called_once:
            feed.clean.observe(batch, names, add, runs_on=True)
            return
        feed.actual.observe(batch, names, actual.__setitem__, runs_on=False)
        # A layer that feeds no other in its part of the block ends that part, which is then kept.
        after = wiring.order.index(names[0]) + 1
        is_alone = wiring.shares_inputs.isdisjoint(wiring.order[after : after + 1])
        feed.clean.observe(batch, names, add, runs_on=is_alone or names[0] in wiring.streams)

    def _quantize(self, group: Group, statistics: Statistics | None) -> None:
        if statistics and not statistics.is_finite:
            raise DamagedModel(
                f"The model's values overflow at {group[0]}: its weights are damaged."
            )
        for solver in self._solvers:
            if due := [name for name in group if name in self._own and solver.writer.is_due(name)]:
                solver.solve(due, statistics)
