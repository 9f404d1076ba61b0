"""Files that the real torch.save wrote, read without it."""

import argparse
import pickle
import zipfile

import mlx.core as mx
import numpy as np
import pytest
import tiny_checkpoints as tiny
import torch

from mlxq.converters.containers.torch_file import read_torch, state_dict_in
from mlxq.errors import MlxqError

TYPES = ["float64", "float32", "float16", "bfloat16", "float8_e4m3fn", "float8_e5m2", "int64"]


def values(tensor):
    return np.asarray(tensor.load().astype(mx.float32))


@pytest.mark.parametrize("is_zip", [True, False])
@pytest.mark.parametrize("dtype", TYPES)
def test_views_of_one_storage_read_as_torch_has_them(dtype, is_zip, tmp_path):
    grid = (torch.arange(60.0).reshape(3, 4, 5) / 3 - 9).to(getattr(torch, dtype))
    saved = {
        "whole": grid,
        "turned": grid.permute(2, 0, 1),
        "stepped": grid[1:, ::2, 1:4],
        "repeated": grid[0, 0].expand(2, 5),
        "scalar": grid[2, 3, 4],
        "empty": grid[:0],
    }
    torch.save(saved, tmp_path / "m.pth", _use_new_zipfile_serialization=is_zip)
    for name, tensor in read_torch(tmp_path / "m.pth").items():
        np.testing.assert_array_equal(values(tensor), saved[name].float().numpy())


@pytest.mark.parametrize(
    "nest",
    [
        lambda tensors: tensors,
        lambda tensors: {"model": {f"_orig_mod.{k}": v for k, v in tensors.items()}, "step": 3},
        lambda tensors: {"state_dict": {f"model.{k}": v for k, v in tensors.items()}},
        lambda tensors: {
            "model_state_dict": {f"module.{k}": torch.nn.Parameter(v) for k, v in tensors.items()},
            "optimizer": {"state": {0: {"exp_avg": torch.ones(2)}}},
            "args": argparse.Namespace(rate=np.float64(0.1)),
        },
    ],
    ids=["plain", "compiled", "lightning", "trainer"],
)
def test_training_checkpoints_give_the_models_weights(nest, tmp_path, weights):
    tiny.save(tmp_path / "src", shards=0)
    expected = tiny.llama()[1]
    torch.save(nest({k: torch.tensor(v) for k, v in expected.items()}), tmp_path / "src/last.pt")
    np.testing.assert_equal(weights(tmp_path / "src/last.pt"), expected)


def test_a_lone_file_takes_its_config_and_tokenizer_from_flags(tmp_path, weights):
    tiny.save(other := tmp_path / "other", shards=0)
    tiny.write_torch(tmp_path / "m.pth", tiny.llama()[1])
    with pytest.raises(MlxqError, match="--config"):
        weights(tmp_path / "m.pth")
    with pytest.raises(MlxqError, match="--tokenizer"):
        weights(tmp_path / "m.pth", config=other / "config.json")
    found = weights(tmp_path / "m.pth", config=other / "config.json", tokenizer=str(other))
    np.testing.assert_equal(found, tiny.llama()[1])


def test_a_pickled_module_gives_its_state_dict(tmp_path):
    module = torch.nn.Sequential(torch.nn.Linear(3, 2), torch.nn.LayerNorm(2))
    torch.save(module, path := tmp_path / "m.pth")
    found = {name: values(t) for name, t in state_dict_in(read_torch(path), path).items()}
    np.testing.assert_equal(found, {k: v.numpy() for k, v in module.state_dict().items()})


class Touches:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return open, (str(self.path), "w")


def test_nothing_that_the_pickle_names_is_run(tmp_path):
    torch.save({"a.weight": torch.ones(2), "x": Touches(tmp_path / "ran")}, tmp_path / "m.pth")
    assert values(read_torch(tmp_path / "m.pth")["a.weight"]).tolist() == [1, 1]
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize("is_zip", [True, False])
def test_a_file_cut_anywhere_is_refused(is_zip, tmp_path):
    path = tmp_path / "m.pth"
    torch.save({"a.weight": torch.ones(40)}, path, _use_new_zipfile_serialization=is_zip)
    whole = path.read_bytes()
    for length in range(0, len(whole), 7):
        path.write_bytes(whole[:length])
        with pytest.raises(MlxqError, match=r"m\.pth"):
            read_torch(path)


def test_a_plain_pickle_or_another_zip_is_refused(tmp_path):
    (tmp_path / "plain.pth").write_bytes(pickle.dumps({"a": 1}))
    with zipfile.ZipFile(tmp_path / "other.pth", "w") as archive:
        archive.writestr("a.txt", "a")
    for name in ("plain.pth", "other.pth"):
        with pytest.raises(MlxqError, match=r"torch\.save"):
            read_torch(tmp_path / name)
