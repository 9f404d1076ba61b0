"""--fit, and what a dry run foresees of memory and disk."""

import json
import re

import mlx.core as mx
import pytest
from converted import weight_bytes
from mlx_lm.models.cache import make_prompt_cache
from mlx_lm.utils import load_model
from packed_layers import packed, save_with
from packed_settings import KEY, SETTINGS
from tiny_checkpoints import llama, save

import mlxq
from mlxq.conversion import convert
from mlxq.formatting.sizes import parse_memory, parse_tokens
from mlxq.network.run_memory import smallest_mac

TOKEN_BYTES = 2 * 2 * 64 * 2  # of the tiny model's cache: blocks, keys and values, width, bfloat16


@pytest.fixture
def plan(cli):
    def call(source, *flags):
        result = cli("convert", source, "--dry-run", "--json", *flags)
        assert result.status == 0, result.err
        return json.loads(result.out)

    return call


def test_weights_and_the_real_cache_fill_the_gpus_share(cli, source, out):
    mlxq.convert(source, out, fit="600kB", context=256, calibration_tokens=256)
    model, _ = load_model(out)
    model(mx.zeros((1, 256), mx.int32), cache=(cache := make_prompt_cache(model)))
    held = sum(map(len, weight_bytes(out))) + sum(layer.nbytes for layer in cache)
    assert 0.85 < held / (600 * 1024 * 2 / 3) <= 0.9
    card = (out / "README.md").read_text()
    assert "| 8 GB for up to 256 tokens |" in card and "--fit 600kB --context 256" in card
    assert "--bpw" not in cli("report", out).out


def test_a_longer_context_leaves_less_and_no_model_passes_8_bits(plan, source, monkeypatch):
    short, long = (plan(source, "--fit", "600kb", "--context", n) for n in (128, 256))
    assert short["bytes"] - long["bytes"] == 128 * TOKEN_BYTES == short["cache_bytes"]
    assert plan(source, "--fit", "16GB")["bytes"] == plan(source, "--bits", 8)["bytes"]
    monkeypatch.setattr(mx, "device_info", lambda: {"max_recommended_working_set_size": 400 * 1024})
    assert plan(source, "--fit", "auto")["bytes"] == long["bytes"]


def test_a_quantized_source_that_fits_keeps_its_codes(cli, tmp_path):
    source = save_with(tmp_path / "src", KEY, packed("gptq4")[0], SETTINGS["gptq4"], hidden=64)
    planned = cli("convert", source, "--fit", "16GB", "--dry-run").out
    assert "the source's codes in 1 layers" in planned and "at 8/64" in planned


def test_a_refusal_says_what_would_fit(cli, plan, tmp_path):
    save(source := tmp_path / "long", llama(max_position_embeddings=2**17), "BF16")
    said = cli("convert", source, "--fit", "4MB", "--context", "32k").err
    context = int(re.search(r"It fits with --context (\d+)k or --fit 8GB\.", said)[1])
    assert plan(source, "--fit", "4MB", "--context", f"{context}k")["context"] == context * 1024
    assert cli("convert", source, "--fit", "4MB", "--context", f"{context + 1}k").status == 1


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--fit 16", "like 16GB"),
        ("--fit 16GB --bpw 4", "cannot go with"),
        ("--fit 16GB --bits 4,8", "Several --bits"),
        ("--fit 16GB --method rtn", "needs calibration"),
        ("--context 0", "like 4096 or 32k"),
        ("--json", "needs --dry-run"),
    ],
)
def test_flags_that_make_no_sense(cli, source, flags, message):
    result = cli("convert", source, *flags.split())
    assert result.status == 1 and message in result.err


def test_memory_and_tokens_as_people_write_them():
    assert {parse_memory(text) for text in ("16GB", "16 gb", "16G", "16GiB")} == {2**34}
    assert {parse_tokens(text) for text in ("32k", "32K", "32768", "32,768")} == {2**15}
    assert [smallest_mac(int(gb * 1e9)) for gb in (5, 6, 10.4, 11, 400)] == [8, 16, 16, 18, None]


def test_inspect_gives_the_memory_that_a_dry_run_does(cli, plan, source):
    found = json.loads(cli("inspect", source, "--json", "--context", 100).out)
    (row,) = (row for row in found["sizes"] if row["bits"] == 4)
    planned = plan(source, "--context", 100)
    assert found["cache_bytes"] == 100 * TOKEN_BYTES
    assert row["run_memory_bytes"] == pytest.approx(planned["run_memory_bytes"], abs=10_000)
    assert "Smallest Mac" in cli("inspect", source).out
    times = planned["seconds_by_method"]
    assert times["rtn"] < times["ldlq"] == planned["seconds"] < times["gptq"] < times["best"]


@pytest.mark.parametrize("command", [("inspect",), ("convert", "--dry-run")])
def test_a_context_past_the_model_s_is_told(cli, source, command):
    said = "tokens, so that is planned for"
    assert said in cli(*command, source, "--context", "1024k").err
    assert said not in cli(*command, source, "--context", 100).err


def test_the_disk_foreseen_is_what_lies_beside_the_output(source, out, monkeypatch):
    sizes, reports_of = {}, convert.reports_of

    def measuring(jobs, *others):
        files = out.parent.glob(f".{out.name}.partial/**/*")
        sizes["real"] = sum(file.stat().st_size for file in files if file.is_file())
        sizes["foreseen"] = convert.staged_bytes(jobs)
        return reports_of(jobs, *others)

    monkeypatch.setattr(convert, "reports_of", measuring)
    monkeypatch.setattr("mlxq.conversion.forecast.disk._BANDED", 1)  # as in so narrow a model
    mlxq.convert(source, out)
    assert sizes["foreseen"] == pytest.approx(sizes["real"], rel=0.15)


def test_a_plan_that_fits_at_8_bits_offers_only_methods_that_fit_takes(plan, source):
    assert set(plan(source, "--fit", "16GB")["seconds_by_method"]) == {
        "imatrix",
        "ldlq",
        "gptq",
        "best",
    }
