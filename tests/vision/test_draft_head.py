"""A multi-token prediction head goes to a folder of its own, as mlx-vlm's splitter writes it."""

import json

import mlx.core as mx
import pytest
from converted import tensors
from mlx.utils import tree_flatten
from stock_mlx_lm import distance
from tiny_multimodal import copy_of, with_prediction_head

from mlxq.models import mlx_vlm_bridge


def values(drafter):
    found = dict(tree_flatten(drafter.parameters()))
    for name, module in drafter.named_modules():
        if "scales" in module:
            parts = (found.pop(f"{name}.{part}") for part in ("weight", "scales", "biases"))
            found[f"{name}.weight"] = mx.dequantize(*parts, module.group_size, module.bits)
    return found


@pytest.mark.parametrize("family", ["qwen3_5", "qwen3_5_moe"])
def test_the_head_is_kept_beside_the_model(family, source_of, tmp_path, cli):
    from mlx_vlm.split_mtp import split_mtp
    from mlx_vlm.utils import load_model

    source, out = with_prediction_head(copy_of(source_of(family), tmp_path)), tmp_path / "out"
    command = ("convert", source, "-o", out, "--bits", 8, "--calibration-tokens", 256)
    assert "out-mtp" in cli(*command, "--dry-run").out
    result = cli(*command)
    assert result.status == 0 and "warning" not in result.err
    assert not [name for name in tensors(out) if "mtp" in name]
    ours, theirs = tmp_path / "out-mtp", split_mtp(str(source), str(tmp_path / "theirs"))
    assert "fc.scales" in tensors(ours)
    found, expected = (values(load_model(folder)) for folder in (ours, theirs))
    assert found.keys() == expected.keys()
    assert max(distance(found[name], expected[name]) for name in expected) < 0.01
    configs = [json.loads((folder / "config.json").read_text()) for folder in (ours, theirs)]
    for key in configs[1].keys() - {"text_config"}:
        assert configs[0][key] == configs[1][key]
    out.rename(tmp_path / "moved")
    refused = cli(*command)
    assert refused.status == 1 and "out-mtp already holds a model" in refused.err
    assert "--draft-model" in (ours / "README.md").read_text()
    headless = cli("convert", source_of(family), "-o", out, "--method", "rtn")
    assert headless.status == 0 and "out-mtp is an earlier model's" in headless.err


def test_force_spares_another_model_in_the_heads_place(source_of, folder_of, tmp_path, cli):
    source = with_prediction_head(copy_of(source_of("qwen3_5"), tmp_path))
    other = copy_of(folder_of("gemma3"), tmp_path).rename(tmp_path / "out-mtp")
    refused = cli("convert", source, "-o", tmp_path / "out", "--method", "rtn", "--force")
    assert refused.status == 1 and "holds another model" in refused.err
    assert tensors(other).keys() == tensors(folder_of("gemma3")).keys()


def test_without_mlx_vlm_the_loss_of_the_head_is_told(source_of, tmp_path, cli, monkeypatch):
    monkeypatch.setattr(mlx_vlm_bridge, "is_installed", lambda: False)
    source = with_prediction_head(copy_of(source_of("qwen3_5"), tmp_path))
    result = cli("convert", source, "-o", tmp_path / "out", "--method", "rtn", "--text-only")
    assert result.status == 0 and "multi-token prediction head is left out" in result.err
    assert not (tmp_path / "out-mtp").exists()
