"""Files that llama.cpp's converter wrote, against the logits of the models that it was given."""

from pathlib import Path

import mlx.core as mx
import numpy as np
import pytest
from converted import layers
from stock_mlx_lm import distance, stock_logits

import mlxq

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
