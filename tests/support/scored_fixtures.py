import json
import shutil

import pytest
from tiny_checkpoints import llama, save

from mlxq.cli.app import run
from mlxq.files.mlx_folder import REPORT_FILE


@pytest.fixture(scope="session")
def source(tmp_path_factory):
    folder = tmp_path_factory.mktemp("report") / "source"
    save(folder, llama(tied=True))
    return folder


@pytest.fixture(scope="session")
def ours(source):
    """The source as mlxq converts it. Copy it before changing it."""
    folder = source.with_name("ours")
    assert run(["convert", str(source), "-o", str(folder), "--calibration-tokens", "256"]) == 0
    return folder


@pytest.fixture(scope="session")
def theirs(source):
    """The source as stock mlx-lm converts it, at 3 bits."""
    from mlx_lm import convert

    folder = source.with_name("theirs")
    convert(str(source), str(folder), quantize=True, q_bits=3, q_group_size=32)
    return folder


@pytest.fixture
def edited(ours, tmp_path):
    """Makes a copy of `ours` whose stored report has been through `change`."""

    def copy(change):
        folder = shutil.copytree(ours, tmp_path / "edited")
        report = json.loads((folder / REPORT_FILE).read_text())
        change(report)
        (folder / REPORT_FILE).write_text(json.dumps(report))
        return folder

    return copy
