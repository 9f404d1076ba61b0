"""The one sweep: each block is calibrated, written and scored in its turn, and never read again."""

from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from mlxq.conversion.calibration.feeds import Feeds
from mlxq.conversion.folder_writers import FolderWriters
from mlxq.conversion.held_out import held_out_texts
from mlxq.conversion.job import Job
from mlxq.conversion.mixed_precision.by_role import planned_by_role
from mlxq.conversion.progress import RunProgress
from mlxq.conversion.solvers import SOLVERS
from mlxq.conversion.stream.turns import turns_of
from mlxq.conversion.sweeps import Swept, calibrate
from mlxq.files.array_journal import ArrayJournal, NamedArrays
from mlxq.files.staging import measurements_of
from mlxq.hub.shards import Shards
from mlxq.network.held_block import one_block_held
from mlxq.network.replay import Replay

_PLACE = "forward"  # the entry that has how far the sweep is, and the text's states there


def sweep_once(
    jobs: Sequence[Job], folders: Sequence[Path], shards: Shards, listener: RunProgress
) -> Swept:
    job, plans = jobs[0], list(map(planned_by_role, jobs))
    assert job.text is not None
    journal = ArrayJournal(measurements_of(folders[0]))
    solver = SOLVERS[job.request.recipe.method](job.plan.storage)
    held_out = held_out_texts(jobs, journal, listener)
    with ExitStack() as stack:
        writers = FolderWriters(stack, job, plans, folders, solver, None, listener)
        turns, source = _Turns(job, journal, writers, shards), one_block_held(job.streamed)
        with ExitStack() as running:
            riders = [rider for text in held_out for rider in text.open(running, source)]
            feeds = Feeds(running, source)
            calibrate(job, job.text.first, feeds, solver, writers, listener, riders, turns.begin)
            for text in reversed(held_out):  # so those that a stop leaves keep their places
                text.finish()
        return Swept(plans, writers.finish(), None, held_out)


class _Turns:
    """Saves the text's states before each block, so that the weights before it can go."""

    def __init__(
        self, job: Job, journal: ArrayJournal, writers: FolderWriters, shards: Shards
    ) -> None:
        self._journal, self._writers, self._shards = journal, writers, shards
        self._turns, self._saved, self._is_restored = turns_of(job), 0, False
        if _PLACE in journal:
            with journal.open(_PLACE) as arrays:
                saved = int(arrays["turn"])
            # A power cut can lose a layer that was finished, and then the sweep starts over.
            self._saved = saved if writers.has_written(self._before(saved)) else 0
        shards.begin(self._saved)

    def begin(self, opening: str, replays: Mapping[str, Replay]) -> None:
        """Take `replays` to the block that opens with this layer."""
        if self._saved and not self._is_restored:
            self._restore(replays)
        if (turn := self._turns[opening]) <= self._saved:
            return
        for replay in replays.values():
            replay.advance(opening)
        self._writers.carry(self._before(turn))
        states = (
            (f"{place} {key}", values)
            for place, replay in replays.items()
            for key, values in replay.states()
        )
        self._journal.save(_PLACE, [("turn", np.array(turn)), *states])
        self._shards.begin(turn)

    def _before(self, turn: int) -> list[str]:
        return [name for name, own in self._turns.items() if own < turn]

    def _restore(self, replays: Mapping[str, Replay]) -> None:
        opening = next(name for name, turn in self._turns.items() if turn == self._saved)

        def state(arrays: NamedArrays, place: str, key: str) -> NDArray[Any]:
            return arrays[f"{place} {key}"]

        with self._journal.open(_PLACE) as arrays:
            for place, replay in replays.items():
                replay.skip_to(opening, partial(state, arrays, place))
        self._is_restored = True
