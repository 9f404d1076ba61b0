"""Warnings, notes and progress bars, on stderr."""

import math
import re
import sys
from typing import TYPE_CHECKING, Any

from mlxq.listener import Listener

if TYPE_CHECKING:
    from rich.progress import Progress, TaskID

_WHOLE_RUN = ""
_CONTROL_CHARACTERS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def printable(text: str) -> str:
    """`text` with control characters spelled out, so a checkpoint cannot drive the terminal."""
    return _CONTROL_CHARACTERS.sub(lambda match: repr(match[0])[1:-1], text)


def say(line: str) -> None:
    print(printable(line), file=sys.stderr, flush=True)


class ConsoleListener(Listener):
    """Use as a context manager, so that the bars are cleared however the work ends."""

    def __init__(self) -> None:
        self._bars: Progress | None = None
        self._tasks: dict[str, TaskID] = {}
        self._warned: set[str] = set()

    def __enter__(self) -> "ConsoleListener":
        return self

    def __exit__(self, *_: object) -> None:
        self.clear()

    def warn(self, message: str) -> None:
        if message not in self._warned:
            self._warned.add(message)
            say(f"warning: {message}")

    def note(self, message: str) -> None:
        say(message)

    def progress(self, task: str, done: int, total: int) -> None:
        if not sys.stderr.isatty():
            return
        # A conversion's one estimate is for the whole run, so its tasks only count.
        detail = f"{printable(task)}, {done:,} of {total:,}"
        if _WHOLE_RUN in self._tasks:
            self._update(_WHOLE_RUN, detail=detail if done < total else "")
            return
        self._update(task, description=printable(task), completed=done, total=total)
        if done >= total and self._bars:
            self._bars.remove_task(self._tasks.pop(task))
        if not self._tasks:
            self.clear()

    def overall(self, step: str, done: float) -> None:
        if sys.stderr.isatty():
            self._update(_WHOLE_RUN, description=step, completed=done, total=1)

    def clear(self) -> None:
        if self._bars is not None:
            self._bars.stop()
        self._bars = None
        self._tasks.clear()

    def _update(self, key: str, **fields: Any) -> None:
        if self._bars is None:
            from rich import progress
            from rich.console import Console

            self._bars = progress.Progress(
                progress.TextColumn("{task.description}", markup=False),
                progress.BarColumn(20),
                progress.TaskProgressColumn(),
                progress.TimeRemainingColumn(),
                progress.TextColumn("{task.fields[detail]}", style="dim", markup=False),
                console=Console(stderr=True),
                transient=True,
                speed_estimate_period=math.inf,
            )
            self._bars.start()
        if key not in self._tasks:
            self._tasks[key] = self._bars.add_task(fields["description"], detail="")
        self._bars.update(self._tasks[key], **fields)
