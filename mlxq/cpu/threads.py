"""How many threads the kernels use."""

import math
import os
from pathlib import Path

_MOST_BY_DEFAULT = 32  # memory, not arithmetic, is the limit well before this


def thread_count() -> int:
    """Return OMP_NUM_THREADS, which NumPy's BLAS obeys too, or else the cores that we may use."""
    asked = os.environ.get("OMP_NUM_THREADS", "").partition(",")[0].strip()
    if asked.isdecimal() and 0 < int(asked) < 2**16:
        return int(asked)
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return min(cores or 1, container_quota() or _MOST_BY_DEFAULT, _MOST_BY_DEFAULT)


def container_quota(cgroup: Path = Path("/sys/fs/cgroup")) -> int | None:
    """The cores' worth of time that a container is given, which may be far fewer than it sees."""
    for names in (["cpu.max"], ["cpu/cpu.cfs_quota_us", "cpu/cpu.cfs_period_us"]):
        try:
            quota, period = map(int, " ".join((cgroup / n).read_text() for n in names).split())
        except (OSError, ValueError):  # no such file, or "max"
            continue
        if quota > 0 and period > 0:
            return math.ceil(quota / period)
    return None
