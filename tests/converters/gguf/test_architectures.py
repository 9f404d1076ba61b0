"""Files that llama.cpp's converter wrote, against the logits of the models that it was given."""

from pathlib import Path

import mlx.core as mx
import numpy as np
import pytest
from converted import layers
from stock_mlx_lm import distance, stock_logits
from transformers import GptOssConfig
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

import mlxq
from mlxq.models.corrections.ropes import yarn_modules
from mlxq.models.mlx_lm_bridge import build_model

HERE = Path(__file__).parent
LOGITS = np.load(HERE / "logits.npz")
TOKENS = np.random.RandomState(0).randint(0, 256, (1, 24))


@pytest.mark.parametrize("name", LOGITS.files)
def test_stock_mlx_lm_computes_what_the_original_did(name, tmp_path, listener):
    out = mlxq.convert(
        HERE / f"{name}.gguf", tmp_path / "out", method="rtn", dtype="float32", listener=listener
    )
    assert distance(stock_logits(out, TOKENS, mx.float32)[0, :, :32], LOGITS[name]) < 0.006
    rounded = {n.rpartition(".")[2] for n, layer in layers(out).items() if layer["method"] == "rtn"}
    assert rounded <= {"gate", "router", "proj", "shared_expert_gate", "per_layer_model_projection"}
    assert not [w for w in listener.warnings if "rounded again" in w]


def test_gpt_oss_has_the_originals_yarn_though_its_file_does_not_say(read):
    config = read(HERE / "gpt_oss.gguf").config
    sizes = {"rope_theta": 1e4, "factor": 16.0, "original_max_position_embeddings": 16}
    rope = GptOssConfig().rope_parameters | sizes
    original = GptOssConfig(head_dim=config["head_dim"], rope_parameters=rope)
    inv_freq, _ = ROPE_INIT_FUNCTIONS["yarn"](original)
    periods = yarn_modules(build_model(config))[0]._freqs
    np.testing.assert_allclose(1 / np.asarray(periods), inv_freq.numpy(), rtol=1e-5)
