import os
from dataclasses import dataclass
from pathlib import Path

import pytest
from hypothesis import settings

from mlxq.cli.app import run
from mlxq.listener import Listener

os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
os.environ["MLX_ENABLE_TF32"] = "0"  # some GPUs would round float32 products to 10 bits
os.environ["HF_HUB_OFFLINE"] = "1"  # the Hub's own tests lift this, for a server on loopback
settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=40)
settings.load_profile("seeded")


@dataclass
class Result:
    status: int
    out: str
    err: str


class Recorder(Listener):
    def __init__(self):
        self.warnings, self.notes = [], []

    def warn(self, message):
        self.warnings.append(message)

    def note(self, message):
        self.notes.append(message)


@pytest.fixture
def cli(capfd):
    """Run a command line in this process. A traceback fails the test."""

    def call(*arguments):
        capfd.readouterr()
        status = run([str(argument) for argument in arguments])
        return Result(status, *capfd.readouterr())

    return call


@pytest.fixture
def listener():
    return Recorder()


@pytest.fixture(scope="session")
def outside_data():
    """Real models and text that the project may not ship. Their tests skip without them."""
    default = Path(__file__).resolve().parents[2] / "shared" / "data"
    folder = Path(os.environ.get("MLXQ_TEST_DATA", default))
    if not folder.is_dir():
        pytest.skip("MLXQ_TEST_DATA does not name a folder of sample models")
    return folder
