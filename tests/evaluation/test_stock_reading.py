"""A folder is scored as stock mlx-lm runs it, and the key that would mend it is named."""

import json
import shutil
from pathlib import Path

import mlx.core as mx
import numpy as np
import pytest
from stock_mlx_lm import distance, stock_logits
from tiny_transformers import TOKENS, save_model, tiny_config, tiny_model, torch_logits

import mlxq
from mlxq.converters.architectures.config_translation import translated
from mlxq.converters.architectures.stock_reading import as_stock_reads
from mlxq.evaluation.folders import open_with_source
from mlxq.tensors.checkpoint import SourceOptions

LONG_ROPE = {"rope_type": "longrope", "original_max_position_embeddings": 32}
LONG_ROPE |= {"rope_theta": 1e4, "short_factor": [1.0] * 8, "long_factor": [9.0] * 8}


def rope(kind="default", theta=1e4, **settings):
    return {"rope_parameters": {"rope_type": kind, "rope_theta": theta, **settings}}


def opened(folder, source, listener):
    network = open_with_source([str(folder)], str(source), SourceOptions(), listener)[1][0].network
    network.model.load_weights([(name, each.load()) for name, each in network.weights.items()])
    return np.asarray(network.model(mx.array(TOKENS)))


@pytest.fixture(autouse=True)
def without_compiling():
    mx.disable_compile()
    yield
    mx.enable_compile()


@pytest.mark.parametrize(
    ("model_type", "settings", "key"),
    [
        ("llama", rope(theta=50.0), '"rope_theta": 50.0'),
        ("qwen2", rope("linear", 1e6, factor=4.0), '"rope_scaling": {'),
        ("gemma2", {"query_pre_attn_scalar": 256}, '"query_pre_attn_scalar": 256'),
    ],
)
def test_a_key_that_stock_mlx_lm_misses_is_missed_and_named(
    model_type, settings, key, listener, tmp_path
):
    source = save_model(model := tiny_model(model_type, **settings), tmp_path / "src")
    file = shutil.copytree(source, tmp_path / "theirs") / "config.json"
    config = json.loads(file.read_text())
    config.pop("query_pre_attn_scalar", None)  # the two libraries' defaults differ
    file.write_text(json.dumps(config))
    stock = stock_logits(file.parent, TOKENS)
    assert distance(opened(file.parent, source, listener), stock) < 1e-3
    assert distance(stock, torch_logits(model)) > 0.01
    assert [key in warning for warning in listener.warnings] == [True]


def test_longrope_is_scored_with_the_factors_that_stock_mlx_lm_gets(listener, tmp_path):
    model = tiny_model("phi3", rope_parameters=LONG_ROPE, original_max_position_embeddings=32)
    source = save_model(model, tmp_path / "src")
    folder = mlxq.convert(source, tmp_path / "out", quantize=False, dtype="float32")
    assert distance(opened(folder, source, listener), torch_logits(model)) < 1e-3
    assert listener.warnings == []
    config = json.loads((folder / "config.json").read_text())
    config["rope_scaling"] |= config.pop("mlxq_long_rope")  # as another converter leaves it
    config["rope_parameters"]["long_factor"] = LONG_ROPE["long_factor"]
    (folder / "config.json").write_text(json.dumps(config))
    assert distance(opened(folder, source, listener), stock_logits(folder, TOKENS)) < 1e-3
    assert ["long_factor" in warning for warning in listener.warnings] == [True]


def test_a_config_that_stock_mlx_lm_cannot_load_is_scored_as_if_mended(listener, tmp_path):
    source = save_model(model := tiny_model("granite"), tmp_path / "src")
    assert distance(opened(source, source, listener), torch_logits(model)) < 1e-3
    assert "cannot load" in listener.warnings[0] and '"rope_theta"' in listener.warnings[0]


@pytest.mark.parametrize(
    ("model_type", "kinds", "is_missed"),
    [("gemma4_text", 6, False), ("gemma3_text", 6, False), ("gemma3_text", 3, True)],
)
def test_an_order_of_layers_is_missed_only_if_the_blocks_differ(
    model_type, kinds, is_missed, listener
):
    layer_types = (["sliding_attention"] * (kinds - 1) + ["full_attention"]) * (6 // kinds)
    config = tiny_config(model_type, num_hidden_layers=6, layer_types=layer_types)
    right = translated(json.loads(config.to_json_string()), "config.json", listener)
    stored = {key: value for key, value in right.items() if key != "sliding_window_pattern"}
    read = as_stock_reads(right, stored, Path("config.json"), listener)
    assert read == (stored if is_missed else right)
    assert len(listener.warnings) == is_missed
