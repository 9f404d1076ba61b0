import runpy
from pathlib import Path

import pytest
from fuzzing import Target, fuzz

TARGETS = runpy.run_path(str(Path(__file__).parents[2] / "fuzz" / "family_targets.py"))["TARGETS"]


@pytest.mark.parametrize("target", TARGETS.values(), ids=TARGETS)
def test_a_damaged_file_gives_only_our_error(tmp_path, target):
    outcome = fuzz(target, tmp_path, runs=40)
    assert [trace for _, _, trace in outcome.findings.values()] == []
    assert outcome.refused > 0


def test_the_fuzzer_reports_any_other_error(tmp_path):
    careless = Target(lambda f: (f / "n").write_text("1234"), lambda path: int(path.read_bytes()))
    assert "ValueError" in next(iter(fuzz(careless, tmp_path, runs=40).findings))
