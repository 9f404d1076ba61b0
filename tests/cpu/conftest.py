import platform

import mlx.core as mx
import pytest

from mlxq.cpu import backend, fallback_kernels
from mlxq.cpu.threads import thread_count

_kernels = pytest.importorskip("mlxq.cpu._kernels", reason="the C kernels are not built")
# .ci/native runs NEON on x86 too, under emulation.
BUILT = [*(["AVX-512 VNNI", "AVX2"] if platform.machine() == "x86_64" else ["NEON"]), "portable C"]


@pytest.fixture(autouse=True)
def on_the_cpu():
    device = mx.default_device()
    mx.set_default_device(mx.cpu)
    mx.disable_compile()
    yield
    mx.enable_compile()
    mx.set_default_device(device)
    _kernels.configure(0, thread_count())


def use(name, monkeypatch):
    if name == "NumPy":
        monkeypatch.setattr(backend, "kernels", fallback_kernels)
    elif name not in _kernels.instruction_sets():
        pytest.skip(f"this processor lacks {name}")
    else:
        _kernels.configure(_kernels.instruction_sets().index(name), 3)


@pytest.fixture(params=BUILT)
def native(request, monkeypatch):
    """Each instruction set, on three threads."""
    use(request.param, monkeypatch)


@pytest.fixture(params=[*BUILT, "NumPy"])
def kernels(request, monkeypatch):
    use(request.param, monkeypatch)
