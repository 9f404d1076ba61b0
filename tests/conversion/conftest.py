import pytest
from tiny_checkpoints import llama, save


@pytest.fixture
def source(tmp_path):
    save(tmp_path / "source", llama(), "BF16")
    return tmp_path / "source"


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out"
