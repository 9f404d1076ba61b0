import functools
import importlib
import sys

import mlx.core as mx
import pytest
from tiny_runners import random_folder


@pytest.fixture(autouse=True)
def no_compiler(monkeypatch):
    """On a CPU, stock mlx-lm's mx.compile runs a C++ compiler for seconds."""
    if not mx.metal.is_available():
        monkeypatch.setenv("MLX_DISABLE_COMPILE", "1")
        mx.disable_compile()
    yield
    mx.enable_compile()


@pytest.fixture
def cpu():
    with mx.stream(mx.cpu):
        yield


@pytest.fixture
def gpu(monkeypatch):
    """The GPU's code path. Where there is no GPU, it runs on MLX's own CPU ops."""
    for name in (
        "distributed.leader",
        "answering",
    ):  # and so every module that asks which device it is on
        importlib.import_module(f"mlxq.runtime.{name}")
    for name, module in list(sys.modules.items()):
        if name.startswith("mlxq.") and "on_cpu" in vars(module):
            monkeypatch.setattr(module, "on_cpu", lambda: False)


@pytest.fixture(params=["cpu", "gpu"])
def device(request):
    request.getfixturevalue(request.param)
    return request.param


@pytest.fixture(scope="session")
def folders(tmp_path_factory):
    """folders(model_type, **config): a random model, made once. Do not change its files."""

    @functools.cache
    def make(model_type="llama", **config):
        return random_folder(tmp_path_factory.mktemp("model") / model_type, model_type, **config)

    return make
