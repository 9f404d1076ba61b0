"""What the report blames and advises, against doing it."""

import json
import re
import shlex
from pathlib import Path

import mlx.core as mx
import mlx_lm
import pytest
from converted import layers
from tiny_checkpoints import HEAD, gpt2, llama, save
from tiny_runners import random_folder

from mlxq.report.record import Score
from mlxq.report.verdict import grade

TEXT = ("--calibration-tokens", 512)


def report(cli, folder):
    return json.loads(cli("report", folder, "--json").out)


@pytest.fixture
def sharp(tmp_path, monkeypatch):
    """A source that rounding costs something, and whose head costs most."""
    file = random_folder(tmp_path / "sharp", num_hidden_layers=2) / "model.safetensors"
    weights = mx.load(str(file))
    for name in weights:
        weights[name] *= (
            3 if name == HEAD else 0.4 if "proj" in name else 50 if "embed" in name else 1
        )
    mx.eval(weights)
    mx.save_safetensors(str(file), weights)
    monkeypatch.chdir(tmp_path)
    return "sharp"


@pytest.mark.parametrize(
    "flags", [("--bits", 3, "--uniform"), ("--bits", 3), ("--bpw", 4.6), ("--max-size", "112kB")]
)
def test_each_advice_gives_the_size_and_the_kl_that_it_states(cli, sharp, flags):
    assert cli("convert", sharp, "-o", "first", *flags, *TEXT).status == 0
    first = report(cli, "first")
    priced = [advice for advice in first["advice"] if advice["kl"]]
    assert len(priced) == 1 + ("--bits" in flags) + ("--uniform" in flags)
    gains = [
        (first["quality"]["kl"] - a["kl"]) / (a["bytes"] - first["bytes_after"]) for a in priced
    ]
    assert gains == sorted(gains, reverse=True)
    for advice in priced:
        words = shlex.split(advice["command"])
        assert cli(*words[1:]).status == 0
        found = report(cli, words[-1])
        assert found["bytes_after"] == pytest.approx(advice["bytes"], rel=0.01)
        # Among 16 layers, one that is chosen otherwise moves the KL far.
        slack = 0.3 if "--uniform" in flags else 0.45
        assert found["quality"]["kl"] == pytest.approx(advice["kl"], rel=slack)


def test_a_streamed_model_is_offered_the_next_bits_and_no_layer(cli, sharp):
    assert "Try " in cli("convert", sharp, "-o", "first", "--bits", 3, "--stream", *TEXT).out
    wider, best = report(cli, "first")["advice"]
    assert "--method best" in best["command"] and "--stream" not in best["command"]
    words = shlex.split(wider["command"])
    assert "--stream" in words and cli(*words[1:]).status == 0
    found = report(cli, words[-1])
    assert found["bits"] == 4
    assert found["bytes_after"] == pytest.approx(wider["bytes"], rel=0.01)
    assert found["quality"]["kl"] == pytest.approx(wider["kl"], rel=0.45)


@pytest.mark.parametrize("method", ["ldlq", "gptq"])
def test_more_bits_for_the_layer_blamed_first_save_its_share(cli, sharp, method):
    flags = ("--bits", 3, "--uniform", "--method", method, *TEXT)
    summary = cli("convert", sharp, "-o", "first", *flags).out
    blamed = max(layers_of := report(cli, "first")["layers"], key=lambda layer: layer["kl"])
    assert f"Worst    {blamed['name']}  (" in summary
    cli("convert", sharp, "-o", "eased", *flags, "--layer", f"{blamed['name']}=8")
    saved = sum(layer["kl"] for layer in layers_of) - report(cli, "eased")["quality"]["kl"]
    assert saved == pytest.approx(blamed["kl"], rel=0.3)


@pytest.mark.parametrize(("model", "name"), [(llama, "lm_head"), (gpt2, "model.wte")])
def test_head_names_any_model_s_head(cli, tmp_path, model, name):
    save(tmp_path / "source", model())
    cli("convert", tmp_path / "source", "-o", tmp_path / "out", "--method=rtn", "--layer=head=6")
    assert [n for n, layer in layers(tmp_path / "out").items() if layer["bits"] == 6] == [name]


@pytest.mark.parametrize("source", [".", "sharp.safetensors"])
def test_the_folder_to_try_is_named_as_a_default_one(cli, sharp, monkeypatch, source):
    monkeypatch.chdir(sharp)
    Path("model.safetensors").rename("sharp.safetensors")
    summary = cli("convert", source, "-o", "../first", "--bits", 3, *TEXT).out
    assert re.search(r" -o sharp-[\d.]+bpw\s", summary)


def test_with_no_kl_no_layer_is_blamed(cli, source, tmp_path):
    converted = cli("convert", source, "-o", tmp_path / "out", "--method", "rtn")
    assert "Worst" not in converted.out
    shown = cli("report", tmp_path / "out").out
    assert "Worst" not in shown
    assert f"Try      mlxq report {tmp_path / 'out'} --source source" in shown
    assert "Not found here: source" in shown


@pytest.mark.parametrize(
    "ending", ["; rm -r x", " --upload-repo them/x", " --force", " '", " --bits"]
)
def test_a_report_cannot_put_its_own_words_into_the_advice(cli, edited, ending):
    def change(report):
        report["quality"]["kl"] = 1
        report["command"] += ending

    assert report(cli, edited(change))["advice"] == []


def test_the_advice_finds_a_local_source_and_keeps_the_other_flags(
    cli, sharp, monkeypatch, tmp_path
):
    flags = ("--bits", "3", "--dtype", "bfloat16", "--set", "rope_theta=500", *TEXT)
    cli("convert", sharp, "-o", "out", *flags)
    monkeypatch.chdir(tmp_path.parent)
    for advice in report(cli, tmp_path / "out")["advice"]:
        assert advice["command"].startswith(f"mlxq convert {tmp_path / 'sharp'} ")
        assert "--dtype bfloat16 --calibration-tokens 512 --set rope_theta=500" in advice["command"]


@pytest.mark.parametrize(
    ("kl", "top1", "name"),
    [
        (0.01, 0.95, "nearly lossless"),
        (0.01, 0.85, "good"),
        (0.1, 0.7, "degraded"),
        (0.1, 0.5, "damaged"),
        (0.4, 0.99, "damaged"),
    ],
)
def test_a_grade_is_the_worse_of_the_kl_s_and_the_agreement_s(kl, top1, name):
    assert grade(Score(kl=kl, kl_standard_error=0, top1=top1, tokens=1)).name == name


def test_a_report_cannot_advise_another_source_or_to_run_its_code(cli, edited, tmp_path):
    def change(report):
        report["quality"]["kl"] = 1
        report["command"] += " --trust-remote-code"

    folder = edited(change)
    assert "mlxq convert" in (shown := cli("report", folder).out)
    assert "trust" not in shown
    file = folder / "mlxq-report.json"
    file.write_text(file.read_text().replace("convert source", "convert them/other"))
    assert report(cli, folder)["advice"] == []


@pytest.mark.parametrize(
    "made",
    [
        {"q_mode": "nvfp4"},
        {"q_bits": 3, "q_group_size": 32},
        {"q_group_size": 32, "quant_predicate": "mixed_2_6"},
    ],
)
def test_another_tool_s_folder_is_advised_the_same_size_and_gets_less_kl(cli, sharp, made):
    mlx_lm.convert(sharp, "theirs", quantize=True, **made)
    theirs = json.loads(cli("report", "theirs", "--source", sharp, "--json").out)
    words = shlex.split(theirs["advice"][0]["command"])
    assert cli(*words[1:], *TEXT).status == 0
    ours = report(cli, words[-1])
    assert ours["bytes_after"] == pytest.approx(theirs["bytes_after"], rel=0.02)
    assert ours["quality"]["kl"] < theirs["quality"]["kl"]


def test_report_measures_a_culprit_among_the_blocks(cli, sharp):
    flags = ("--bits", 3, "--uniform", "--layer", "head=8", "--layer", "embed_tokens=8", *TEXT)
    flags += ("--layer", "layers.0.mlp.up_proj=2")
    cli("convert", sharp, "-o", "first", *flags)
    first = json.loads(cli("report", "first", "--source", sharp, "--json").out)
    blamed = max(first["layers"], key=lambda layer: layer["kl"])
    cli("convert", sharp, "-o", "eased", *flags, "--layer", f"{blamed['name']}=float")
    saved = first["quality"]["kl"] - report(cli, "eased")["quality"]["kl"]
    assert "layers" in blamed["name"]
    assert blamed["kl"] == pytest.approx(saved, rel=0.02)
    assert sum(layer["kl"] for layer in first["layers"]) == pytest.approx(first["quality"]["kl"])
