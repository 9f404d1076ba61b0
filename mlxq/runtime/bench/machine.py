"""What a reader of someone's figures needs to know of their machine."""

import os
import platform
from dataclasses import dataclass
from importlib import metadata

import mlx.core as mx

from mlxq import device
from mlxq.cpu import backend
from mlxq.quantize import native
from mlxq.version import __version__


@dataclass(frozen=True)
class Machine:
    device: str
    cores: int
    memory_bytes: int
    working_set_bytes: int  # what the device may use of that
    system: str
    versions: dict[str, str]
    compiled: bool  # whether both C modules are there


def this_machine() -> Machine:
    return Machine(
        device=str(mx.device_info().get("device_name", platform.machine())),
        cores=os.cpu_count() or 1,
        memory_bytes=os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"),
        working_set_bytes=device.working_set(),
        system=platform.platform(),
        versions={"mlxq": __version__, "python": platform.python_version()}
        | {name: metadata.version(name) for name in ("mlx", "mlx-lm", "numpy")},
        compiled=backend.is_native() and native.IS_NATIVE,
    )
