"""A source that is already on a grid keeps its codes, and stock mlx-lm loads them."""

import json
from pathlib import Path

import mlx.core as mx
import numpy as np
import pytest
import tiny_checkpoints as tiny
import torch
from converted import layers, tensors
from packed_layers import pack_experts, packed, save_with
from packed_settings import KEY, SETTINGS
from safetensors.torch import load_file, save_file
from stock_mlx_lm import distance, stock_logits
from tiny_transformers import TOKENS, save_model, tiny_model, torch_logits

import mlxq


def values(folder, layer):
    found, record = tensors(folder), layers(folder)[layer]
    grids = (found[f"{layer}.{part}"].astype(mx.float32) for part in ("scales", "biases"))
    return np.array(
        mx.dequantize(found[f"{layer}.weight"], *grids, record["group_size"], record["bits"])
    )


def source_with(name, folder):
    parts, expected = packed(name)
    return save_with(folder / "src", KEY, parts, SETTINGS[name], hidden=64), parts, expected


@pytest.mark.parametrize(
    "name", ["awq", "gptq2", "gptq3", "gptq4", "gptq8", "int4", "int4_zeros", "int8_rows"]
)
def test_packed_integers_keep_their_codes(name, tmp_path, listener, monkeypatch):
    monkeypatch.setattr("mlxq.tensors.chunks.CHUNK_WEIGHTS", 13 * 64)
    source, _, expected = source_with(name, tmp_path)
    out = mlxq.convert(source, tmp_path / "out", method="rtn", listener=listener)
    # float16 rounds the biases, by less than half a step even at 8 bits.
    assert np.abs(values(out, KEY) - expected).max() < np.abs(expected).max() / 1000
    assert layers(out)[KEY]["method"] == "carried"
    assert listener.warnings == []
    assert np.isfinite(stock_logits(out)).all()


@pytest.mark.parametrize(
    ("flags", "is_carried"),
    [
        ({"bits": 4, "group_size": 32}, True),
        ({"method": "gptq"}, True),
        ({"layers": {"k_proj": 4}}, True),
        ({"bits": 3}, False),
        ({"group_size": 64}, False),
        ({"mode": "mxfp4"}, False),
        ({"bpw": 5}, False),
        ({"layers": {"k_proj": 6}}, False),
    ],
)
def test_asking_for_another_format_rounds_again_with_a_warning(
    flags, is_carried, tmp_path, listener
):
    source = source_with("int4", tmp_path)[0]
    out = mlxq.convert(source, tmp_path / "out", calibration_tokens=256, listener=listener, **flags)
    assert (layers(out)[KEY]["method"] == "carried") == is_carried
    assert any("rounded again" in warning for warning in listener.warnings) != is_carried


def test_permuted_groups_fit_no_format(tmp_path, listener):
    source = source_with("gptq4_act_order", tmp_path)[0]
    out = mlxq.convert(source, tmp_path / "out", method="rtn", listener=listener)
    assert layers(out)[KEY]["method"] == "rtn"
    assert "two losses" in listener.warnings[0]


def test_an_adapter_takes_a_layer_off_its_grid(tmp_path):
    source, _, expected = source_with("int4", tmp_path)
    (adapter := tmp_path / "adapter").mkdir()
    update = {"A": torch.full((1, 64), 0.1), "B": torch.ones(32, 1)}
    save_file(
        {f"{KEY}.lora_{k}.weight": v for k, v in update.items()},
        adapter / "adapter_model.safetensors",
    )
    (adapter / "adapter_config.json").write_text('{"peft_type": "LORA", "r": 1, "lora_alpha": 1}')
    out = mlxq.convert(source, tmp_path / "out", method="rtn", adapter=adapter)
    assert (values(out, KEY) - expected).mean() == pytest.approx(0.1, abs=0.01)


def test_gpt_oss_keeps_its_mxfp4_experts(tmp_path):
    model = tiny_model("gpt_oss", sliding_window=8)
    source = save_model(model, tmp_path / "src")
    stored = pack_experts(model, source)
    finer = dict.fromkeys(("self_attn.*", "embed_tokens", "lm_head"), 8)
    out = mlxq.convert(source, tmp_path / "out", layers=finer, calibration_tokens=256)
    found, experts = tensors(out), "model.layers.1.mlp.experts"
    words = stored[f"{experts}.gate_up_proj_blocks"][:, 1::2].flatten(2).contiguous().numpy()
    np.testing.assert_array_equal(found[f"{experts}.up_proj.weight"], words.view(np.uint32))
    np.testing.assert_array_equal(
        found[f"{experts}.down_proj.scales"], stored[f"{experts}.down_proj_scales"]
    )
    assert distance(stock_logits(out, TOKENS, mx.float32), torch_logits(model)) < 0.1


def test_experts_stored_one_by_one_keep_their_codes(tmp_path):
    source = save_model(tiny_model("qwen3_moe", moe_intermediate_size=32), tmp_path / "src")
    stored, kinds = load_file(source / "model.safetensors"), ["int4", "int4_zeros"] * 2
    for expert, kind in enumerate(kinds):
        del stored[(layer := f"model.layers.0.mlp.experts.{expert}.up_proj") + ".weight"]
        stored |= {f"{layer}.{name}": part.clone() for name, part in packed(kind)[0].items()}
    save_file(stored, source / "model.safetensors")
    settings = {"quantization_config": SETTINGS["int4"]}
    out = mlxq.convert(source, tmp_path / "out", method="rtn", settings=settings)
    expected = np.stack([packed(kind)[1] for kind in kinds])
    np.testing.assert_allclose(
        values(out, "model.layers.0.mlp.switch_mlp.up_proj"), expected, atol=5e-4
    )


@pytest.mark.parametrize("lowest", [-8, -7])
def test_weights_trained_onto_a_grid_keep_it(lowest, tmp_path):
    (config, weights), rng = tiny.llama(), np.random.default_rng(0)
    for name in (name for name in weights if "proj" in name):
        codes = rng.integers(lowest, 8, (weights[name].size // 32, 32))
        steps = rng.uniform(0.005, 0.01, (len(codes), 1)) * rng.choice([-1, 1], (len(codes), 1))
        rounded = torch.tensor(codes * steps).bfloat16().float().numpy()
        weights[name] = rounded.reshape(weights[name].shape)
    tiny.save(tmp_path / "src", (config, weights))
    found = layers(mlxq.convert(tmp_path / "src", tmp_path / "out", method="rtn"))
    on_grid = {name for name, layer in found.items() if layer["method"] == "carried"}
    assert on_grid == {name for name in found if "proj" in name}
    assert max(found[name]["weight_error"] for name in on_grid) < 0.003


def test_an_mlx_folder_keeps_its_codes_only_at_the_bits_that_it_has(tmp_path):
    source = Path(__file__).parents[1] / "format_v1"
    stated = json.loads((source / "config.json").read_text())["quantization"]
    same = {"bits": stated["bits"], "group_size": stated["group_size"], "method": "rtn"}
    out = mlxq.convert(source, tmp_path / "same", **same)
    carried = [name for name, layer in layers(out).items() if layer["method"] == "carried"]
    assert carried
    for name in carried:
        np.testing.assert_array_equal(values(out, name), values(source, name))
    wide = mlxq.convert(source, tmp_path / "wide", bits=8, method="rtn")
    narrow = layers(mlxq.convert(wide, tmp_path / "narrow", method="rtn"))
    assert {layer["bits"] for layer in narrow.values()} == {4}


@pytest.mark.parametrize("method", ["rtn", "ldlq"])
def test_a_router_that_the_source_left_float_stays_float(method, tmp_path):
    source = Path(__file__).parents[1] / "converters" / "gguf" / "mixtral.gguf"
    found = tensors(mlxq.convert(source, tmp_path / "out", method=method))
    routers = [name for name in found if ".block_sparse_moe.gate." in name]
    assert routers and all(name.endswith(".weight") for name in routers)
