import csv
import io
import json
import shutil
from dataclasses import replace
from pathlib import Path

import mlx.core as mx
import numpy as np
import pytest
from hybrid_folders import hybrid_folder
from mlx_lm.utils import load_model
from tiny_checkpoints import DOWN, EMBED, gpt2, llama, save

from mlxq.errors import MlxqError
from mlxq.files.mlx_folder import REPORT_FILE
from mlxq.network.layers import quantizable_layers
from mlxq.report.layer_stats import measure_layer
from mlxq.report.record import read_report
from mlxq.report.roles import roles_of
from mlxq.report.verdict import damage_warning
from mlxq.tensors.checkpoint import LazyTensor


def measured(weight, stored):
    def lazy(values):
        return LazyTensor(values.shape, mx.float32, mx.array(values).__getitem__, Path("file"))

    stored = None if stored is None else lazy(stored)
    return measure_layer("a", lazy(weight), stored, None, 1)


def as_json(cli, *arguments):
    result = cli("report", *arguments, "--json")
    assert result.status == 0, result.err
    return json.loads(result.out)


@pytest.mark.parametrize(("maker", "bits", "group"), [("ours", 4, 64), ("theirs", 3, 32)])
def test_each_layer_s_figures_are_those_of_its_files(cli, request, source, maker, bits, group):
    folder = request.getfixturevalue(maker)
    report = as_json(cli, folder, *(("--source", source) if maker == "theirs" else ()))
    weights, stored = llama(tied=True)[1], mx.load(str(folder / "model.safetensors"))
    assert (report["format_version"], report["bits"], report["group_size"]) == (1, bits, group)
    assert report["bytes_after"] == (folder / "model.safetensors").stat().st_size
    assert len(report["layers"]) == 15
    for layer in report["layers"]:
        weight = weights[f"{layer['name']}.weight"]
        parts = [stored[f"{layer['name']}.{part}"] for part in ("weight", "scales", "biases")]
        grid = (part.astype(mx.float32) for part in parts[1:])
        dense = np.asarray(mx.dequantize(parts[0], *grid, layer["group_size"], layer["bits"]))
        step = np.ptp(weight) / 255
        rounded = weight.min() + step * np.rint((weight - weight.min()) / step)
        errors = [np.linalg.norm(weight - w) / np.linalg.norm(weight) for w in (dense, rounded)]
        assert maker == "ours" or (layer["bits"], layer["group_size"]) == (bits, group)
        assert layer["bytes"] == sum(part.nbytes for part in parts)
        assert [layer[k] for k in ("min", "max", "scale", "weight_error", "one_scale_error")] == (
            pytest.approx([weight.min(), weight.max(), step, *errors], rel=1e-3)
        )


def test_a_conversion_stores_what_measuring_it_again_finds(cli, source, ours):
    stored, measured = as_json(cli, ours), as_json(cli, ours, "--source", source)
    own = {"advice": [], "layers": [], "quality": None}
    assert measured | own == stored | own
    for field in ("kl", "top1", "plain_kl", "plain_bytes"):
        assert measured["quality"][field] == pytest.approx(stored["quality"][field], rel=1e-3)
    # The conversion estimated the shares from sample rows, and this is from the real errors.
    pairs = list(zip(measured["layers"], stored["layers"], strict=True))
    assert all(ours | {"kl": 0} == theirs | {"kl": 0} for ours, theirs in pairs)
    assert sum(abs(a["kl"] - b["kl"]) for a, b in pairs) < 0.25 * stored["quality"]["kl"]
    assert sum(layer["kl"] for layer in stored["layers"]) == pytest.approx(stored["quality"]["kl"])


def test_the_layer_to_blame_is_found_where_weight_error_misses_it(cli, tmp_path):
    config, weights = llama()
    weights[DOWN] *= 30  # the same relative error, in a layer that now rules the output
    save(tmp_path / "source", (config, weights))
    cli("convert", tmp_path / "source", "-o", tmp_path / "out", "--method", "rtn")
    layers = as_json(cli, tmp_path / "out", "--source", tmp_path / "source")["layers"]
    kl = {f"{layer['name']}.weight": layer["kl"] for layer in layers}
    assert kl[DOWN] > 3 * np.median(list(kl.values()))
    assert np.ptp([layer["weight_error"] for layer in layers]) < 0.01


def test_a_stored_report_of_other_weights_is_left_out(cli, ours, tmp_path):
    save(tmp_path / "other", llama(tied=True, seed=1))
    result = cli("report", ours, "--source", tmp_path / "other", "--json")
    assert "--source is not what the model was made from" in result.err
    assert json.loads(result.out)["layers"][0]["weight_error"] > 1


def test_another_network_is_refused(cli, ours, tmp_path):
    save(tmp_path / "other", gpt2())
    result = cli("report", ours, "--source", tmp_path / "other")
    assert (result.status, result.out) == (1, "")
    assert "is not a conversion of" in result.err


def test_the_table_is_by_kind_and_worst_first_in_80_columns(cli, edited, monkeypatch):
    def widen(report):
        for place, layer in enumerate(report["layers"]):
            layer.update(kl=place + 10.0, min=-1.23e-4, max=1.23e-4, scale=1.2e-4)
        report["layers"][0].update(bits=None, group_size=None, weight_error=1.5, output_error=1.5)

    monkeypatch.chdir(edited(widen))
    text = cli("report", ".", "--layers").out
    assert max(map(len, text.splitlines())) <= 80
    tables = [table.splitlines() for table in text.split("\n\n")[1:-1]]
    assert tables[0][0] == "model.layers.*.mlp.down_proj  128x256"
    assert [row.split()[0] for row in tables[0][3:]] == ["1", "0"]
    assert tables[-1][0] == "model.embed_tokens  320x128"
    assert tables[-1][3].split()[:4] == ["-", "10", "float", "-"]
    assert sum(len(table) - 3 for table in tables) == 15


def test_a_mixture_s_report_fits_a_screen(cli, mixture, monkeypatch):
    monkeypatch.chdir(mixture.parent)
    lines = cli("report", "mixture").out.splitlines()
    assert len(lines) <= 24
    assert max(len(line) for line in lines if "mlxq convert" not in line) <= 100
    assert sum("mlxq convert" in line for line in lines) == 1
    experts = [layer for layer in read_report(mixture).layers if "switch_mlp" in layer.name]
    (row,) = (line.split() for line in lines if "Experts" in line)
    assert float(row[1]) == pytest.approx(sum(layer.bytes for layer in experts) / 1e6, abs=0.05)
    assert row[3:6] == ["3", "to", "5"]
    assert float(row[6]) == pytest.approx(sum(layer.kl for layer in experts), rel=0.05)


@pytest.mark.parametrize(
    ("kind", "roles"),
    [
        ("llama", "Head, Embedding, Attention, Feed-forward"),
        ("mamba", "Head, Embedding, State space"),
        ("deepseek_v3", "Head, Embedding, Attention, Feed-forward, Experts, Shared experts"),
        (
            "qwen3_5_moe",
            "Head, Embedding, Attention, Linear attention, Experts, Shared experts, Routers",
        ),
    ],
)
def test_every_layer_of_a_family_has_a_role(ours, tmp_path, kind, roles):
    model, _ = load_model(hybrid_folder(tmp_path / "model", kind))
    report = read_report(ours)
    layers = (replace(report.layers[0], name=name) for name in quantizable_layers(model))
    found = roles_of(replace(report, head=None, layers=tuple(layers)))
    assert {each.role.name for each in found} == set(roles.split(", "))


def test_csv_holds_the_json_s_figures(cli, ours):
    rows = list(csv.DictReader(io.StringIO(cli("report", ours, "--csv").out)))
    for row, layer in zip(rows, as_json(cli, ours)["layers"], strict=True):
        assert (row["name"], float(row["kl"])) == (layer["name"], layer["kl"])
        assert (float(row["min"]), int(row["bits"])) == (layer["min"], layer["bits"])


@pytest.mark.parametrize("name", ["=1+1", "+1", "-1", "@a", "\t=1", "\r=1", ' =1,"2"'])
def test_a_name_like_a_formula_stays_text_in_csv(cli, edited, name):
    folder = edited(lambda report: report["layers"][0].update(name=name, method=name))
    rows = list(csv.DictReader(io.StringIO(cli("report", folder, "--csv").out)))
    assert len(rows) == 15
    assert rows[0]["name"] == rows[0]["method"] == "'" + name.replace("\r", r"\r")


@pytest.mark.parametrize("flags", [("--layers",), ("--csv",), ("--json",)])
def test_a_name_cannot_drive_the_terminal(cli, edited, flags):
    folder = edited(lambda report: report["layers"][0].update(name="[red]\x1b[2J\x9b"))
    text = cli("report", folder, *flags).out
    assert "[red]" in text
    assert not {"\x1b", "\x9b"} & set(text)


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda report: report.update(format_version=2), "Upgrade mlxq"),
        (lambda report: report.pop("format_version"), "no valid format_version"),
        (lambda report: report.update(parameters=0), "parameters"),
        (lambda report: report["layers"][3].pop("min"), "layers[3]"),
        (lambda report: report["layers"][3].update(shape=[]), "layers[3].shape"),
        (lambda report: report.update(layers=[]), "layers"),
        (lambda report: report["layers"][3].update(weight_error=float("nan")), "weight_error"),
    ],
)
def test_a_damaged_report_is_named(cli, edited, change, cause):
    result = cli("report", edited(change))
    assert (result.status, result.out) == (1, "")
    assert REPORT_FILE in result.err
    assert cause in result.err


def test_a_report_with_new_fields_or_a_bom_opens(cli, ours, edited):
    file = edited(lambda report: report.update(added_later=1)) / REPORT_FILE
    file.write_text(file.read_text(), encoding="utf-8-sig", newline="\r\n")
    assert as_json(cli, file.parent) == as_json(cli, ours)


def test_a_folder_with_no_report_points_to_the_source_flag(cli, theirs):
    result = cli("report", theirs)
    assert result.status == 1
    assert "--source" in result.err


def test_the_page_does_not_replace_another_kind_of_file(cli, ours, tmp_path):
    config = shutil.copy(ours / "config.json", tmp_path)
    assert cli("report", ours, "--html", config).status == 1
    assert (tmp_path / "config.json").read_bytes() == (ours / "config.json").read_bytes()
    assert "no folder" in cli("report", ours, "--html", tmp_path / "a" / "b.html").err
    assert cli("report", ours, "--json", "--csv").status == 2


def test_only_a_damaged_model_is_warned_of_with_its_culprit(ours, edited):
    def damage(report):
        report["quality"]["kl"] = 2.5
        for layer in report["layers"]:
            layer["kl"] = 2.4 if f"{layer['name']}.weight" == EMBED else 0.01

    assert damage_warning(read_report(ours)) is None
    warning = damage_warning(read_report(edited(damage)))
    assert "model.embed_tokens (94.5% of the KL)" in warning


def test_outliers_are_counted_exactly_and_kept_out_of_the_bins():
    weight = np.random.default_rng(0).uniform(-1, 1, (600, 256)).astype(np.float32)
    weight[7, 9], weight[599, 1] = 40, -25
    histogram = measured(weight, None).histogram
    assert (histogram.outliers, histogram.extremes) == (2, (-25, 40))
    assert sum(histogram.counts) == pytest.approx(weight.size, abs=40)
    assert -5 < histogram.low < -1 < 1 < histogram.high < 5


@pytest.mark.parametrize("value", [0, 1, 1e-38, 1e37])
def test_a_constant_layer_of_any_size_has_finite_figures(value):
    weight = np.full((4, 32), value, np.float32)
    layer = measured(weight, weight / 2)
    assert (layer.weight_error, layer.one_scale_error) == pytest.approx((0.5 if value else 0, 0))
    with pytest.raises(MlxqError, match="NaN"):
        measured(weight, weight * np.nan)


def test_a_report_left_beside_other_weights_is_not_taken_for_theirs(cli, ours, theirs, tmp_path):
    folder = shutil.copytree(theirs, tmp_path / "again")
    shutil.copy(ours / REPORT_FILE, folder)
    for command, *rest in (["report"], ["upload", "me/model", "--dry-run"]):
        assert "figures are not this model's" in cli(command, folder, *rest).err
        assert "figures are not this model's" not in cli(command, ours, *rest).err
