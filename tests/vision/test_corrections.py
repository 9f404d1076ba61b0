"""Where mlx-vlm's class differs from transformers, mlxq computes what transformers does."""

import copy

import mlx.core as mx
import numpy as np
import pytest
from stock_mlx_lm import distance
from tiny_multimodal import FAMILIES, save_seeing, stock_inputs, torch_logits_with

import mlxq
from mlxq.converters.source import open_checkpoint
from mlxq.cpu.fast_ops import fast_ops
from mlxq.errors import MlxqError
from mlxq.network.build import build_network
from mlxq.network.vision import build_vision_model
from mlxq.tensors.checkpoint import SourceOptions

# A full block must come first, or no later token could show what its picture's tokens saw.
FULL_FIRST = {
    "num_hidden_layers": 3,
    "layer_types": ["full_attention", "sliding_attention", "full_attention"],
}
# The family, and changes to its language model, its own settings and its tower.
CASES = {
    "gemma4_masks": ("gemma4_moe", FULL_FIRST | {"sliding_window": 16}, {}, {}),
    "pixtral_gelu": ("mistral3", {}, {}, {"hidden_act": "gelu"}),
    "projector_relu": ("mistral3", {}, {"projector_hidden_act": "relu"}, {}),
    "siglip_relu": ("idefics3", {}, {}, {"hidden_act": "relu"}),
    "mistral_window": ("mistral3", {"sliding_window": 8}, {}, {}),
}


@pytest.mark.parametrize("name", CASES)
def test_a_picture_is_read_as_in_transformers(name, circle, listener, monkeypatch, tmp_path):
    family, text, outer, tower = CASES[name]
    settings = copy.deepcopy(FAMILIES[family])
    for section, changes in ((settings[2], text), (settings[3], outer)):
        section.update(changes)
    settings[3]["vision_config"].update(tower)
    monkeypatch.setitem(FAMILIES, name, settings)
    source = save_seeing(name, tmp_path / "src")
    floats = {"quantize": False, "dtype": "float32"}
    folder = mlxq.convert(source, tmp_path / "out", **floats)
    inputs = stock_inputs(folder, circle)
    expected, ids = torch_logits_with(name, inputs), mx.array(inputs.pop("input_ids"))

    runtime = mlxq.load(folder).vision()
    checkpoint = open_checkpoint(str(source), SourceOptions(), listener)
    calibrated = build_vision_model(build_network(checkpoint, listener), listener)
    towers = calibrated.towers.model
    towers.load_weights([(key, each.load()) for key, each in calibrated.towers.weights.items()])
    for each, reader in (
        (runtime.towers, runtime.reader._model),
        (towers, calibrated.reader.model),
    ):
        with fast_ops():
            logits = np.asarray(reader(ids, cache=reader.make_cache(), **each(ids, **inputs)))
        assert distance(logits, expected) < 2e-3
    assert listener.warnings == []


def test_an_activation_that_cannot_be_given_is_refused(source_of, listener):
    options = SourceOptions(settings={"vision_config.hidden_act": "mish"})
    checkpoint = open_checkpoint(str(source_of("mistral3")), options, listener)
    with pytest.raises(MlxqError, match=r"--set vision_config\.hidden_act=silu"):
        build_vision_model(build_network(checkpoint, listener), listener)
