import mlx.core as mx
import pytest

from mlxq.cpu import backend, fallback_kernels
from mlxq.cpu.threads import thread_count

_kernels = pytest.importorskip("mlxq.cpu._kernels", reason="the C kernels are not built")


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
    else:
        _kernels.configure(_kernels.instruction_sets().index(name), 3)


@pytest.fixture(params=_kernels.instruction_sets())
def native(request, monkeypatch):
    """Each instruction set that this machine runs, on three threads."""
    use(request.param, monkeypatch)


@pytest.fixture(params=[*_kernels.instruction_sets(), "NumPy"])
def kernels(request, monkeypatch):
    use(request.param, monkeypatch)
