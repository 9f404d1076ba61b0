"""Every tiny checkpoint with a fault or an oddity gets a right model, a warning or a refusal."""

import json
import os
import re
import resource
import shutil
import subprocess
import sys
import time
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import pytest
from converted import snapshot, weight_bytes
from safetensors.numpy import load_file
from tiny_checkpoints import CASES

# The default text takes longer and meets the same faults.
QUICK = ("--calibration", Path(__file__).parents[1] / "LICENSE", "--calibration-tokens", 64)


def build(name, folder):
    """Write a case; its description, and the arguments that convert it."""
    CASES[name](folder)
    case = json.loads((folder / "case.json").read_text())
    arguments = ["convert", folder / case["source"], "-o", folder / case["output"], *QUICK]
    for key, value in ({"bits": 4} | case["options"]).items():
        arguments += ["--" + key.replace("_", "-"), folder / value if key == "adapter" else value]
    return case, arguments


@contextmanager
def files_capped(size):
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size or before[0], before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)


def assert_refused(result, folder, before):
    assert result.status != 0
    assert re.search("^error: ", result.err, re.MULTILINE)
    assert snapshot(folder) == before


@pytest.fixture(scope="module")
def twins():
    return {}


@pytest.mark.parametrize("name", [name for name in CASES if name != "kill_in_weights"])
def test_case(name, tmp_path, cli, twins):
    folder = tmp_path / name
    case, convert = build(name, folder)
    want, output, before = case["want"], folder / case["output"], snapshot(folder)
    with files_capped(100_000 if case["fault"] == "disk_full" else None):
        converted = cli(*convert)
    if (want, case["stage"]) == ("refuse", "convert") or (want == "either" and converted.status):
        return assert_refused(converted, folder, before)
    assert converted.status == 0, converted.err

    before = snapshot(folder)
    flags = ("--raw", "--temp", 0, "--prompt", case["prompt"], "--max-tokens", case["max_tokens"])
    generated = cli("generate", output, *flags)
    if want == "refuse" or (want == "either" and generated.status):
        return assert_refused(generated, folder, before)
    assert generated.status == 0, generated.err
    if want == "warn":
        told = converted if case["stage"] == "convert" else generated
        assert re.search("^warning: ", told.err, re.MULTILINE)
    if "text" in case:
        assert generated.out.rstrip("\n") == case["text"]
    config = json.loads((output / "config.json").read_text())
    assert config["quantization"]["bits"] == 4
    if name == "rope_parameters":
        assert config["rope_theta"] == 1e6
    if name == "side_files":
        assert (output / "LICENSE").exists()
        assert not (output / "train.py").exists()
    if twin := case.get("same_as"):
        if twin not in twins:
            assert cli(*build(twin, tmp_path / twin)[1]).status == 0
            twins[twin] = weight_bytes(tmp_path / twin / "out")
        assert weight_bytes(output) == twins[twin]
    return None


def test_the_adapter_case_merges_to_the_expected_weights(tmp_path, cli):
    CASES["peft_lora"](folder := tmp_path / "case")
    flags = ("--adapter", folder / "adapter", "--no-quantize", "--dtype", "float32")
    assert cli("convert", folder / "src", "-o", folder / "out", *flags).status == 0
    (file,) = (folder / "out").glob("model*.safetensors")
    found = load_file(file)
    for name, expected in load_file(folder / "merged/model.safetensors").items():
        np.testing.assert_allclose(found[name], expected, atol=1e-5)


def test_a_kill_while_writing_leaves_no_output_and_a_rerun_works(tmp_path, cli):
    folder = tmp_path / "case"
    _, convert = build("kill_in_weights", folder)

    def files():
        return {(place, name) for place, _, names in os.walk(folder) for name in names}

    before = files()
    process = subprocess.Popen([sys.executable, "-m", "mlxq", *map(str, convert)])
    while process.poll() is None and files() == before:
        time.sleep(0.001)
    process.kill()
    process.wait()
    if (folder / "out").exists():  # it finished first
        assert (folder / "out/mlxq-report.json").exists()
        shutil.rmtree(folder / "out")
    assert cli(*convert).status == 0
    assert {path.name for path in folder.iterdir()} == {"case.json", "src", "out"}
