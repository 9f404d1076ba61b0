"""The commands that a report offers, with paths that work when they are pasted."""

import os
import shlex
from dataclasses import dataclass, replace
from pathlib import Path

from mlxq.files.paths import user_path
from mlxq.formatting.lists import listed
from mlxq.report.advice import Advice, advice_for
from mlxq.report.command import FILE_FLAGS, Command
from mlxq.report.record import Report
from mlxq.report.stored import READING_FLAGS, command_of


@dataclass(frozen=True)
class NextSteps:
    advice: list[Advice]
    measure: str  # the command that measures the model afresh
    caveat: str | None  # names the files in those commands that were not found


def next_steps(model: str, report: Report, source: str | None, relative: bool = False) -> NextSteps:
    """`relative` starts each path from the working directory, for a page that may be passed on."""

    def shown(name: str) -> str:
        path = user_path(name)
        return os.path.relpath(path) if relative and os.path.exists(path) else name  # noqa: PTH110

    command = command_of(report, Path(model), source)
    if command:
        flags = ((f, shown(v) if v and f in FILE_FLAGS else v) for f, v in command.flags)
        command = replace(command, source=shown(command.source), flags=tuple(flags))
    made = command or Command("SOURCE")
    reading = [flag for flag in made.flags if flag[0] in (*READING_FLAGS, "--revision")]
    words = [shown(model), "--source", made.source, *(w for flag in reading for w in flag if w)]
    files = [] if made.source == report.source.hub_id else [made.source]
    files += [name for flag in FILE_FLAGS for name in made.values(flag)]
    # A name with a slash is a Hub id, or a path that was found.
    missing = [name for name in files if "/" not in name and not os.path.exists(name)]  # noqa: PTH110
    return NextSteps(
        advice_for(report, command),
        shlex.join(["mlxq", "report", *words]),
        f"Not found here: {listed(missing)}. Put in its path." if missing else None,
    )
