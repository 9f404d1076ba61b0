"""A conversion's steps, and how much of the whole run is done. It imports nothing slow."""

from collections.abc import Sequence
from itertools import accumulate

from mlxq.conversion.recipe import Recipe
from mlxq.listener import COMPARING, RUNNING_MODEL, WEIGHING, Listener
from mlxq.quantize.methods import IMATRIX

READING, CALIBRATING, QUANTIZING = "Reading the source", "Calibrating", "Quantizing"


def _steps(recipe: Recipe, writes: bool) -> dict[str, dict[str, float]]:
    """Return the tasks of each step, with their rough times beside a conversion by `imatrix`."""
    steps = {READING: {READING: 0.01}}
    if writes and recipe.stream:
        steps[QUANTIZING] = {QUANTIZING: 0.85}
        steps["Scoring"] = {RUNNING_MODEL: 0.08, COMPARING: 0.07}
    elif writes and recipe.calibrates:
        more = recipe.method.probed / IMATRIX.probed
        steps[CALIBRATING] = {CALIBRATING: 0.3 + 0.1 * more}
        steps[WEIGHING] = {WEIGHING: 0.2 * more}
        steps[QUANTIZING] = {QUANTIZING: recipe.method.time - 0.45 - 0.3 * more}
        steps["Scoring"] = {RUNNING_MODEL: 0.08, COMPARING: 0.07}
    elif writes:
        steps[QUANTIZING if recipe.quantize else "Writing"] = {QUANTIZING: 1}
    return steps


class RunProgress(Listener):
    """Passes everything on to `listener`, and with each task's progress the whole run's."""

    def __init__(self, listener: Listener, recipe: Recipe, writes: bool = True) -> None:
        self._listener = listener
        steps = _steps(recipe, writes)
        self._times = {task: time for tasks in steps.values() for task, time in tasks.items()}
        self._titles = {
            task: f"Step {number} of {len(steps)}: {name}"
            for number, (name, tasks) in enumerate(steps.items(), 1)
            for task in tasks
        }
        self._shares: dict[str, list[float]] = {}
        self._done = 0.0
        self._report(READING, 0)

    def begin(self, task: str, sizes: Sequence[int]) -> None:
        """Start a task whose units, of these sizes, do not take equally long."""
        self._shares[task] = [size / (sum(sizes) or 1) for size in accumulate(sizes, initial=0)]
        self._report(task, 0)

    def warn(self, message: str) -> None:
        self._listener.warn(message)

    def note(self, message: str) -> None:
        self._listener.note(message)

    def progress(self, task: str, done: int, total: int) -> None:
        if task in self._times:
            self._report(task, self._shares[task][done] if task in self._shares else done / total)
        self._listener.progress(task, done, total)

    def _report(self, task: str, share: float) -> None:
        times = list(self._times.values())
        before = sum(times[: list(self._times).index(task)])
        if (done := (before + share * self._times[task]) / sum(times)) >= self._done:
            self._done = done
            self._listener.overall(self._titles[task], done)
