import mlx.core as mx
import pytest

from mlxq.cpu import backend, twins


@pytest.fixture(autouse=True)
def on_the_cpu():
    device = mx.default_device()
    mx.set_default_device(mx.cpu)
    mx.disable_compile()
    yield
    mx.enable_compile()
    mx.set_default_device(device)


@pytest.fixture(params=["numpy"])
def kernels(request, monkeypatch):
    monkeypatch.setattr(backend, "kernels", twins)
