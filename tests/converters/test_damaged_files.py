import runpy
from pathlib import Path

import pytest
from fuzzing import fuzz

TARGETS = runpy.run_path(str(Path(__file__).parents[1] / "fuzz/source_targets.py"))["TARGETS"]
RUNS = {"torch": 500, "safetensors": 500, "huggingface": 80}


@pytest.mark.parametrize("name", TARGETS)
def test_a_damaged_file_gives_only_our_error(name, tmp_path):
    outcome = fuzz(TARGETS[name], tmp_path, runs=RUNS[name])
    assert outcome.findings == {}
    assert 0 < outcome.refused < outcome.runs
