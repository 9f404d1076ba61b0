"""Where a tensor's bytes lie, and having the disk start on them."""

import contextlib
import os
import threading
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

from mlxq.hub.outline import stand_in_for

_ADVICE_BYTES = 2**17  # Linux may pass over the rest of a larger request
_DISCARDED_BYTES = 2**23


class Extent(NamedTuple):
    file: Path
    start: int
    stop: int


def read_ahead(extents: Iterable[Extent]) -> None:
    """Bring the bytes into the system's file cache, without waiting. A read reports any fault."""
    for file, start, stop in extents:
        if stand_in_for(file):
            continue
        if advise := getattr(os, "posix_fadvise", None):
            with contextlib.suppress(OSError), file.open("rb", buffering=0) as stream:
                for offset in range(start, stop, _ADVICE_BYTES):
                    advise(stream.fileno(), offset, _ADVICE_BYTES, vars(os)["POSIX_FADV_WILLNEED"])
        elif stop - start >= _DISCARDED_BYTES:  # macOS
            threading.Thread(target=_discard, args=[file, start, stop], daemon=True).start()


def _discard(file: Path, start: int, stop: int) -> None:
    with contextlib.suppress(OSError), file.open("rb", buffering=0) as stream:
        for offset in range(start, stop, _DISCARDED_BYTES):
            os.pread(stream.fileno(), min(_DISCARDED_BYTES, stop - offset), offset)
