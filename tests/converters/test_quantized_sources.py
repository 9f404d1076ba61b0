import json
from pathlib import Path

import mlx.core as mx
import mlx.nn as nn
import numpy as np
import pytest
import tiny_checkpoints as tiny
import torch
from mlx.utils import tree_flatten
from mlx_lm.utils import load_model
from safetensors.torch import load_file, save_file
from stock_mlx_lm import distance
from tiny_transformers import TOKENS, save_model, tiny_model, torch_logits

from mlxq.converters.checkpoint import SourceOptions
from mlxq.converters.source import open_checkpoint
from mlxq.errors import MlxqError

# Random 32 x 64 layers, with what AutoGPTQ 0.7.1 and AutoAWQ 0.2.9 themselves make of them.
PACKED = load_file(Path(__file__).with_name("packed") / "layers.safetensors")
KEY = "model.layers.0.self_attn.k_proj"
UP = tiny.UP.removesuffix(".weight")


def save_with(folder, layer, parts, quantization, hidden=128):
    config, arrays = tiny.llama(hidden, quantization_config=quantization)
    tiny.save(folder, (config, arrays), shards=0)
    tensors = {k: torch.tensor(v) for k, v in arrays.items() if k != f"{layer}.weight"}
    tensors |= {f"{layer}.{name}": part for name, part in parts.items()}
    save_file(tensors, folder / "model.safetensors")
    return folder


def packed(name):
    parts = {k.split(".")[1]: v for k, v in PACKED.items() if k.startswith(f"{name}.")}
    return parts, parts.pop("expected").float().numpy()


@pytest.mark.parametrize("name", ["awq", "gptq2", "gptq3", "gptq4", "gptq8", "gptq4_act_order"])
def test_awq_and_gptq_expand_as_their_own_code_does(name, tmp_path, weights, listener):
    parts, expected = packed(name)
    method = "awq" if name == "awq" else "gptq"
    parts["bias"] = torch.zeros(32)  # as AutoGPTQ gave every layer
    source = save_with(tmp_path / "src", KEY, parts, {"quant_method": method}, hidden=64)
    np.testing.assert_array_equal(weights(source)[f"{KEY}.weight"], expected)
    assert [method.upper() in warning for warning in listener.warnings] == [True]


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
        ("gptq4", {"quant_method": "bitsandbytes"}, "bitsandbytes"),
        ("gptq4", {"quant_method": "compressed-tensors", "format": "pack-quantized"}, "pack-q"),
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


def test_mxfp4_experts_expand_as_in_transformers(tmp_path, read):
    from transformers.integrations.mxfp4 import convert_moe_packed_tensors

    model = tiny_model("gpt_oss", sliding_window=8)
    source = save_model(model, tmp_path / "src")
    tensors = load_file(source / "model.safetensors")
    for name, parameter in model.named_parameters():
        if name.endswith(("gate_up_proj", "down_proj")):
            experts, inputs, outputs = tensors.pop(name).shape
            shape = (experts, outputs, inputs // 32)
            blocks = tensors[f"{name}_blocks"] = torch.randint(256, (*shape, 16), dtype=torch.uint8)
            scales = tensors[f"{name}_scales"] = torch.randint(120, 123, shape, dtype=torch.uint8)
            parameter.data = convert_moe_packed_tensors(blocks, scales).float()
    save_file(tensors, source / "model.safetensors")
    network = read(source, settings={"quantization_config": {"quant_method": "mxfp4"}})
    assert distance(np.asarray(network.model(mx.array(TOKENS))), torch_logits(model)) < 0.02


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
    assert (quantized["lm_head"], quantized["model.embed_tokens"]) == ((6, 64), (8, 32))
    assert quantized["model.layers.1.block_sparse_moe.switch_mlp.up_proj"] == (bits, group)


def test_an_mlx_folder_whose_config_lost_its_quantization_is_refused(tmp_path, read):
    tiny.save(tmp_path / "src", tiny.drop(tiny.quantized(), "quantization"))
    with pytest.raises(MlxqError, match="quantization"):
        read(tmp_path / "src")
