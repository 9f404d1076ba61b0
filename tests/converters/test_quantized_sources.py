import json

import mlx.core as mx
import mlx.nn as nn
import numpy as np
import pytest
import tiny_checkpoints as tiny
import torch
from mlx.utils import tree_flatten
from mlx_lm.utils import load_model
from packed_layers import packed, save_with
from packed_settings import KEY, SETTINGS
from stock_mlx_lm import distance
from tiny_transformers import TOKENS, save_model, tiny_model

from mlxq.converters.source import open_checkpoint
from mlxq.errors import MlxqError
from mlxq.quantize.formats import WeightFormat
from mlxq.tensors.checkpoint import SourceOptions

UP = tiny.UP.removesuffix(".weight")


@pytest.mark.parametrize("name", SETTINGS)
def test_a_layer_expands_as_its_own_tool_expands_it(name, tmp_path, read, listener):
    parts, expected = packed(name)
    parts["bias"] = torch.zeros(32)  # as AutoGPTQ gave every layer
    source = save_with(tmp_path / "src", KEY, parts, SETTINGS[name], hidden=64)
    weight = read(source).weights[f"{KEY}.weight"]
    for rows in (slice(None), slice(3, 22)):
        np.testing.assert_allclose(weight.read(rows).astype(mx.float32), expected[rows], rtol=1e-6)
    assert len(listener.warnings) == (name in ("gptq4_act_order", "int8", "nf4", "fp4"))


def test_gptq_v2_stores_its_zeros_as_they_are(tmp_path, weights):
    parts, expected = packed("gptq4")
    parts["qzeros"] = parts["qzeros"] + 0x11111111
    settings = {"quant_method": "gptq", "checkpoint_format": "gptq_v2"}
    source = save_with(tmp_path / "src", KEY, parts, settings, hidden=64)
    np.testing.assert_array_equal(weights(source)[f"{KEY}.weight"], expected)


@pytest.mark.parametrize(
    ("name", "settings", "message"),
    [
        ("awq", {"quant_method": "awq", "version": "gemv"}, "AWQ in the gemv layout"),
        ("awq", {"quant_method": "gptq"}, "do not fit"),
        ("gptq4", {"quant_method": "awq"}, "do not fit"),
        ("gptq4", {"quant_method": "gptq", "checkpoint_format": "marlin"}, "marlin"),
        ("gptq4", None, "AWQ or GPTQ"),
        ("gptq4", {"quant_method": "hqq"}, "hqq"),
        ("int4", {"quant_method": "compressed-tensors", "format": "marlin-24"}, "marlin-24"),
        ("int4", SETTINGS["int4_zeros"], "lacks .*weight_zero_point"),
    ],
)
def test_other_layouts_are_refused_by_name(name, settings, message, tmp_path, read):
    with pytest.raises(MlxqError, match=message):
        read(save_with(tmp_path / "src", KEY, packed(name)[0], settings, hidden=64))


@pytest.mark.parametrize(
    ("scale_name", "block", "settings"),
    [
        ("weight_scale_inv", (96, 48), {"quant_method": "fp8", "weight_block_size": [96, 48]}),
        ("weight_scale", (256, 128), {"quant_method": "fp8"}),
        ("weight_scale", (1, 128),
         {"quant_method": "compressed-tensors", "format": "float-quantized"}),
    ],
)  # fmt: skip
def test_fp8_is_multiplied_by_its_scales(scale_name, block, settings, tmp_path, weights, listener):
    torch.manual_seed(0)
    codes = (torch.randn(256, 128) * 50).to(torch.float8_e4m3fn)
    scales = torch.rand(-(-256 // block[0]), -(-128 // block[1])) / 100
    parts = {"weight": codes, scale_name: scales, "input_scale": torch.ones(1)}
    found = weights(save_with(tmp_path / "src", UP, parts, settings))[tiny.UP]
    expected = codes.float() * torch.kron(scales, torch.ones(block))[:256, :128]
    np.testing.assert_array_equal(found, expected.bfloat16().float())
    assert ["FP8" in warning for warning in listener.warnings] == [True]


def test_fp8_without_the_scale_that_its_config_promises_is_refused(tmp_path, read):
    parts = {"weight": torch.ones(256, 128).to(torch.float8_e4m3fn)}
    with pytest.raises(MlxqError, match="lacks the scale"):
        read(save_with(tmp_path / "src", UP, parts, {"quant_method": "fp8"}))


@pytest.mark.parametrize(
    ("mode", "bits", "group"), [("affine", 3, 32), ("mxfp4", 4, 32), ("nvfp4", 4, 16)]
)
def test_an_mlx_folder_expands_to_what_mlx_computes(mode, bits, group, tmp_path, read, listener):
    source = save_model(tiny_model("mixtral"), tmp_path / "src")
    model, config = load_model(source)
    # The head's precision is in the config; the embedding's has to be told from its shape.
    others = {"lm_head": {"bits": 6, "group_size": 64, "mode": "affine"}}
    config["quantization"] = {"bits": bits, "group_size": group, "mode": mode} | others
    others["model.embed_tokens"] = {"bits": 8, "group_size": 32, "mode": "affine"}
    nn.quantize(
        model, group, bits, mode=mode,
        class_predicate=lambda name, layer: others.get(name, hasattr(layer, "to_quantized")),
    )  # fmt: skip
    mx.eval(model.parameters())
    mx.save_safetensors(str(source / "model.safetensors"), dict(tree_flatten(model.parameters())))
    (source / "config.json").write_text(json.dumps(config))
    found = np.asarray(read(source).model(mx.array(TOKENS)))
    assert distance(found, np.asarray(model(mx.array(TOKENS)))) < 1e-4
    quantized = open_checkpoint(str(source), SourceOptions(), listener).quantized
    assert (quantized["lm_head"], quantized["model.embed_tokens"]) == (
        WeightFormat(6, 64),
        WeightFormat(8, 32),
    )
    assert quantized["model.layers.1.block_sparse_moe.switch_mlp.up_proj"] == WeightFormat(
        bits, group, mode
    )


def test_an_mlx_folder_whose_config_lost_its_quantization_is_refused(tmp_path, read):
    tiny.save(tmp_path / "src", tiny.drop(tiny.quantized(), "quantization"))
    with pytest.raises(MlxqError, match="quantization"):
        read(tmp_path / "src")
