"""A Hub repo's outline: its small files in a temporary folder, and a stand-in for each large one.

A stand-in is an empty file of the right size, whose reads become requests for byte ranges. So every
format's own reader can plan from headers, and nothing is added to the Hub's cache.
"""

import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING

from mlxq.errors import MlxqError
from mlxq.listener import Listener

if TYPE_CHECKING:  # a local model need not wait for the client
    from mlxq.hub.remote_file import RemoteFile

_current: ContextVar["Outline | None"] = ContextVar("outline", default=None)


@dataclass
class StandIn:
    remote: "RemoteFile"
    read: Callable[[int, int], bytes]  # from an offset, so many bytes
    has_values: bool  # or else, as for a plan, large tensors are read as zeros
    passed_over: dict[int, int] = field(default_factory=dict)  # the bytes of such reads, by offset


@dataclass
class Outline:
    root: Path
    is_weights: Callable[[str], bool]  # by a file's name
    listener: Listener
    has_values: bool
    stand_ins: dict[Path, StandIn] = field(default_factory=dict)
    checksums: dict[Path, str] = field(default_factory=dict)  # of every file, as the Hub lists them
    missing: dict[Path, int] = field(default_factory=dict)  # the sizes of what the cache lacks
    cache: Path | None = None  # where that would go

    @property
    def download_bytes(self) -> int:
        return sum(self.missing.values())

    def named(self, message: str) -> str:
        """Return `message` with each file as REPO/COMMIT/FILE, not as its temporary path."""
        return message.replace(f"{self.root}/", "")


@contextmanager
def outlining(
    is_weights: Callable[[str], bool], listener: Listener, has_values: bool = False
) -> Iterator[Outline]:
    """Inside, a Hub repo that is not yet downloaded is opened as an outline."""
    with tempfile.TemporaryDirectory(prefix="mlxq-") as root:
        outline = Outline(Path(root).resolve(), is_weights, listener, has_values)
        token = _current.set(outline)
        try:
            yield outline
        except MlxqError as error:
            error.args = (outline.named(str(error)),)
            raise
        finally:
            _current.reset(token)


def current_outline() -> Outline | None:
    return _current.get()


def stand_in_for(file: Path) -> StandIn | None:
    """Return what reads `file` from the Hub, if it is a stand-in."""
    if not ((outline := _current.get()) and outline.stand_ins):
        return None
    return outline.stand_ins.get(file) or outline.stand_ins.get(file.resolve())
