"""Keeping a Mac from sleeping during a long run."""

import os
import platform
from collections.abc import Iterator
from contextlib import contextmanager
from subprocess import Popen

_CAFFEINATE = "/usr/bin/caffeinate"


@contextmanager
def kept_awake() -> Iterator[None]:
    """The display may still sleep, and so does a laptop whose lid is closed."""
    if platform.system() != "Darwin":
        yield
        return
    # With -w it ends by itself, should this process be killed.
    with Popen([_CAFFEINATE, "-i", "-w", str(os.getpid())]) as caffeinate:
        try:
            yield
        finally:
            caffeinate.terminate()
