"""Layers that ModelOpt 0.49, compressed-tensors 0.21 and AutoRound 0.16 packed and expanded."""

import json

import mlx.core as mx
import numpy as np
import pytest
import tiny_checkpoints as tiny
import torch
from converted import layers
from packed_layers import save_with
from packed_settings import FILE, KEY
from safetensors.torch import load_file, save_file

import mlxq
from mlxq.errors import MlxqError

PACKED = load_file(FILE.with_name("more_layers.safetensors"))
MODELOPT = {"quant_method": "modelopt", "quant_algo": "NVFP4"}
COMPRESSED = {"quant_method": "compressed-tensors", "format": "nvfp4-pack-quantized"}


def auto_round(packing=None, **more):
    return {"quant_method": "auto-round", "packing_format": packing, "data_type": "int", **more}


def mixed(*formats):
    groups = {kind: {"format": kind, "weights": {"type": "float"}} for kind in formats}
    return COMPRESSED | {"format": "mixed-precision", "config_groups": groups}


def modelopt_mixed(*kinds):
    named = {kind: {"quant_algo": kind} for kind in kinds}
    return MODELOPT | {"quant_algo": "MIXED_PRECISION", "quantized_layers": named}


def rotated(*locations):
    scheme = {"type": "hadamard", "apply": [{"location": place} for place in locations]}
    return COMPRESSED | {"transform_config": {"config_groups": {"R1": scheme}}}


def saved(folder, name, settings, **changes):
    """Write a Llama with one such layer, and return its folder and that layer's values."""
    parts = {k.partition(".")[2]: v for k, v in PACKED.items() if k.startswith(f"{name}.")}
    expected = parts.pop("expected").float().numpy()
    parts = {key: part for key, part in (parts | changes).items() if part is not None}
    return save_with(folder / "src", KEY, parts, settings, hidden=64), expected


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("modelopt", MODELOPT),
        ("modelopt", {"quant_algo": "W4A16_NVFP4"}),
        ("compressed", COMPRESSED),
        ("compressed", rotated("weight_input", "weight_output")),
        ("auto_gptq", auto_round("auto_round:auto_gptq")),
        ("auto_gptq", {"quant_method": "intel/auto-round", "backend": "auto_round:gptq:exllamav2"}),
        ("auto_gptq2", auto_round()),
        ("auto_round", auto_round("auto_round")),
        ("auto_awq", auto_round("auto_round:auto_awq")),
    ],
)
def test_a_layer_expands_as_its_own_tool_expands_it(name, settings, tmp_path, read, listener):
    source, expected = saved(tmp_path, name, settings)
    weight = read(source).weights[f"{KEY}.weight"]
    for rows in (slice(None), slice(3, 22)):
        np.testing.assert_array_equal(weight.read(rows).astype(mx.float32), expected[rows])
    is_carried = name.startswith("auto")
    assert bool(weight.packing.table) == is_carried
    assert ["(NVFP4)" in warning for warning in listener.warnings] == [True] * (not is_carried)


def test_an_older_nvidia_release_states_its_format_in_a_file_of_its_own(tmp_path, listener):
    source, _ = saved(tmp_path, "modelopt", None, k_bias=torch.ones(32), k_scale=torch.ones(()))
    stated = {"producer": {"name": "modelopt"}, "quantization": {"quant_algo": "NVFP4"}}
    (source / "hf_quant_config.json").write_text(json.dumps(stated))
    out = mlxq.convert(source, tmp_path / "out", method="rtn", listener=listener)
    assert layers(out)[KEY]["bits"] == 5


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("modelopt", modelopt_mixed("NVFP4", "FP8")),
        ("compressed", mixed("nvfp4-pack-quantized", "float-quantized")),
    ],
)
def test_nvfp4_beside_fp8(name, settings, tmp_path, weights, listener):
    source, expected = saved(tmp_path, name, settings)
    tensors = {k: v.clone() for k, v in load_file(source / "model.safetensors").items()}
    codes = (tensors[tiny.UP] * 512).to(torch.float8_e4m3fn)
    tensors |= {tiny.UP: codes, f"{tiny.UP}_scale": torch.tensor(1 / 512)}
    save_file(tensors, source / "model.safetensors")
    found = weights(source)
    np.testing.assert_array_equal(found[f"{KEY}.weight"], expected)
    np.testing.assert_array_equal(found[tiny.UP], codes.float() / 512)
    assert "(FP8 and NVFP4)" in listener.warnings[0]


@pytest.mark.parametrize(
    ("name", "settings", "changes", "message"),
    [
        ("modelopt", MODELOPT | {"quant_algo": "NVFP4_AWQ"}, {}, "ModelOpt's NVFP4_AWQ"),
        ("modelopt", modelopt_mixed("FP8", "W4A16_AWQ"), {}, "W4A16_AWQ"),
        ("modelopt", MODELOPT, {"weight_scale_2": None}, "lacks .*weight_scale_2"),
        ("modelopt", MODELOPT, {"weight_scale": torch.ones(32, 2)}, "do not fit"),
        ("modelopt", MODELOPT, {"pre_quant_scale": torch.ones(64)}, "pre_quant_scale"),
        ("compressed", mixed("mxfp4-pack-quantized"), {}, "mxfp4-pack-quantized"),
        ("compressed", rotated("weight_input", "input"), {}, "rotations of its activations"),
        ("compressed", rotated("k_cache"), {}, "rotations of its activations"),
        ("auto_gptq", auto_round(rotation_config={"type": "hadamard"}), {}, "rotations"),
        ("auto_gptq", auto_round(data_type="mx_fp"), {}, "mx_fp"),
        ("auto_gptq", auto_round("auto_round:marlin"), {}, "auto_round:marlin"),
    ],
)
def test_what_would_give_other_values_is_refused(name, settings, changes, message, tmp_path, read):
    with pytest.raises(MlxqError, match=message):
        read(saved(tmp_path, name, settings, **changes)[0])
