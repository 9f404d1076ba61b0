"""Every tiny checkpoint with a fault or an oddity gets a right model, a warning or a refusal."""

import json
import re
import resource
import signal
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import pytest
from converted import snapshot, weight_bytes
from safetensors.numpy import load_file
from tiny_checkpoints import CASES

# The default text takes longer and meets the same faults.
QUICK = ("--calibration", Path(__file__).parents[1] / "LICENSE", "--calibration-tokens", 64)
REFUSALS = {
    "truncated_shard": "model-00002-of-00002.safetensors is cut short",
    "empty_shard": "model-00002-of-00002.safetensors is empty",
    "lfs_pointer": "model.safetensors is a Git LFS pointer",
    "missing_shard": "missing: model-00002-of-00002.safetensors",
    "missing_tensor": "needs: model.layers.1.mlp.down_proj.weight",
    "wrong_shape": "has the shape [320, 128], but the config gives [300, 128]",
    "int8_weight": "up_proj.weight is int8, with no scales",
    "nan_weight": "up_proj.weight holds NaN or infinity",
    "inf_weight": "up_proj.weight holds NaN or infinity",
    "nan_norm": "model.norm.weight holds NaN or infinity",
    "fp16_overflow": "--dtype float16 would overflow",
    "width_72": "32 divides none of its widths (72, 200)",
    "config_missing": "config.json is missing",
    "config_broken": "config.json is not valid JSON",
    "unknown_model_type": "'frobnitz', which mlx-lm does not run",
    "hidden_act_relu": 'hidden_act = "relu"',
    "gpt2_layer_scaling": "scale_attn_by_inverse_layer_idx = true",
    "tokenizer_missing": "src has no tokenizer",
    "tokenizer_missing_gpt2": "src has no tokenizer",
    "output_exists": "out already holds a model",
    "output_is_source": "src holds the source",
    "output_under_file": "config.json is a file",
    "disk_full": "File too large",
    "bits_7": "--bits must be 2, 3, 4, 5, 6 or 8, not 7",
    "bits_0": "--bits must be 2, 3, 4, 5, 6 or 8, not 0",
    "group_48": "--group-size must be 32, 64 or 128, not 48",
    "group_48_divides": "--group-size must be 32, 64 or 128, not 48",
    "prompt_too_long_gpt2": "The prompt has 1100 tokens",
    "prompt_empty": "The prompt is empty",
    "generation_config_broken": "generation_config.json is not valid JSON",
}
# The command line, killed as soon as it has written a piece of its third tensor.
KILLED_WHILE_WRITING = """
import itertools, os, signal
from mlxq.cli.app import main
from mlxq.files.shards import ShardWriter
write, calls = ShardWriter.write, itertools.count(1)
def write_and_die(*arguments):
    write(*arguments)
    if next(calls) == 3:
        os.kill(os.getpid(), signal.SIGKILL)
ShardWriter.write = write_and_die
main()
"""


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


def assert_refused(name, result, folder, before):
    assert result.status == 1
    (error,) = re.findall("^error: .*", result.err, re.MULTILINE)
    assert REFUSALS[name] in error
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
        return assert_refused(name, converted, folder, before)
    assert converted.status == 0, converted.err

    before = snapshot(folder)
    flags = ("--raw", "--temp", 0, "--prompt", case["prompt"], "--max-tokens", case["max_tokens"])
    generated = cli("generate", output, *flags)
    if want == "refuse" or (want == "either" and generated.status):
        return assert_refused(name, generated, folder, before)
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

    killed = subprocess.run([sys.executable, "-c", KILLED_WHILE_WRITING, *map(str, convert)])
    assert killed.returncode == -signal.SIGKILL
    assert any(folder.glob(".out.partial/**/model.safetensors"))
    assert not (folder / "out").exists()
    assert cli(*convert).status == 0
    assert {path.name for path in folder.iterdir()} == {"case.json", "src", "out"}
