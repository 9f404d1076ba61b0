"""A pass that is paused at every layer, against the model's own pass in stock mlx-lm."""

from contextlib import ExitStack

import mlx.core as mx
import numpy as np
import pytest
from hybrid_folders import HYBRIDS, hybrid_folder
from stock_mlx_lm import distance, stock_logits
from tiny_checkpoints import gpt2, save, write_json

from mlxq.errors import MlxqError
from mlxq.evaluation.folders import open_model
from mlxq.files.scratch import Scratch
from mlxq.listener import Quiet
from mlxq.network.layers import Call
from mlxq.network.replay import Pause, Replay
from mlxq.network.streaming import StreamedNetwork
from mlxq.tensors.checkpoint import SourceOptions

BATCHES = list(np.random.default_rng(0).integers(0, 256, (2, 2, 12)).astype(np.int32))


def streamed_from(folder):
    return StreamedNetwork(open_model(str(folder), SourceOptions(), Quiet()).network)


def replayed(streamed, on_call=lambda name: None):
    """Return each batch's logits, after a pause before every layer."""

    def until(name):
        def tap(call):
            if call.layer.name == name:
                raise Pause
            on_call(call.layer.name)
            return call.apply()

        return tap

    with Replay(streamed, BATCHES, streamed.weight) as replay:
        for name in streamed.wiring.order:
            for batch in range(len(BATCHES)):
                replay.run(batch, until(name), ExitStack())
        states = [replay.run(batch, Call.apply, ExitStack()) for batch in range(len(BATCHES))]
    return [np.array(streamed.logits(x.flatten(0, 1))).reshape(2, 12, -1) for x in states]


@pytest.mark.parametrize("kind", [*HYBRIDS, "gpt2"])
def test_pauses_do_not_change_the_logits(kind, tmp_path):
    folder = tmp_path / "model"
    save(folder, gpt2()) if kind == "gpt2" else hybrid_folder(folder, kind)
    found = replayed(streamed := streamed_from(folder))
    write_json(folder / "config.json", streamed.network.config)  # with transformers' defaults
    mx.disable_compile()  # on a CPU it would run a C++ compiler
    for ours, batch in zip(found, BATCHES, strict=True):
        assert distance(ours, stock_logits(folder, batch)) < 2e-3
    mx.enable_compile()


def test_neither_the_work_on_a_block_nor_the_disk_follows_depth(tmp_path, monkeypatch):
    files, counts, calls = set(), [], []
    put, close = Scratch.put, Scratch.close
    monkeypatch.setattr(Scratch, "put", lambda self, values: files.add(self) or put(self, values))
    monkeypatch.setattr(Scratch, "close", lambda self: files.discard(self) or close(self))
    streamed = streamed_from(hybrid_folder(tmp_path / "model", "llama", num_hidden_layers=8))
    replayed(streamed, lambda name: (calls.append(name), counts.append(len(files))))
    assert 0 < max(counts) <= 3
    first, middle = (calls.count(f"model.layers.{n}.self_attn.q_proj") for n in (0, 5))
    assert first == middle


def test_a_fault_of_mlxq_is_not_blamed_on_the_model(tmp_path, monkeypatch):
    streamed = streamed_from(hybrid_folder(tmp_path / "model", "llama"))
    with monkeypatch.context() as patch, pytest.raises(TypeError):
        patch.setattr("mlxq.network.products.matmul", None)
        streamed.forward(BATCHES[0])
    streamed.network.model.layers[0].self_attn.n_heads = 5
    with pytest.raises(MlxqError, match="cannot be run"):
        streamed.forward(BATCHES[0])
