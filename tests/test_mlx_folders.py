"""Every command takes the same MLX folder for the same model."""

import json
import shutil

import mlx.core as mx
import mlx_lm
import numpy as np
import pytest
from mlx.utils import tree_flatten
from mlx_lm.utils import quantize_model
from tiny_checkpoints import INDEX, llama, quantized, save, update_json, write_json
from tiny_runners import random_folder

import mlxq
from mlxq.converters.source import open_checkpoint
from mlxq.tensors.checkpoint import SourceOptions


def kl_of(cli, model, source):
    result = cli("eval", model, "--source", source, "--windows", 1, "--length", 32, "--json")
    assert result.status == 0, result.err
    return json.loads(result.out)["results"][0]["kl"]


def test_nvfp4_experts_with_a_global_scale_are_read_as_mlx_reads_them(cli, tmp_path, listener):
    experts = {"num_local_experts": 4, "num_experts_per_tok": 2, "num_hidden_layers": 1}
    source = random_folder(tmp_path / "source", "mixtral", **experts)
    network, _, config = mlx_lm.load(str(source), return_config=True)
    network, config = quantize_model(network, config, 16, 4, "nvfp4", global_scale=True)
    model, stored = shutil.copytree(source, tmp_path / "model"), tree_flatten(network.parameters())
    mx.save_safetensors(str(model / "model.safetensors"), dict(stored))
    write_json(model / "config.json", config)

    name = "model.layers.0.block_sparse_moe.switch_mlp.up_proj"
    ours = open_checkpoint(str(model), SourceOptions(), listener).tensors[f"{name}.weight"]
    layer = dict(network.named_modules())[name]
    packed = layer.weight[2], layer.scales[2]
    theirs = mx.dequantize(
        *packed, mode="nvfp4", global_scale=layer.global_scale[2], dtype=mx.float32
    )
    np.testing.assert_allclose(ours.read(slice(2, 3))[0], theirs, rtol=1e-5)
    assert 0 < kl_of(cli, model, source) < 0.2
    mlxq.load(model)  # MLX runs these only on a GPU


def test_every_tokenizer_file_that_generate_reads_is_carried_over(tmp_path):
    source = random_folder(tmp_path / "source")
    for name in ("tokenizer.jsonl", "source.spm", "spm.model", "best.model"):
        (source / name).write_bytes(b"{}")
    model = mlxq.convert(source, tmp_path / "model", method="rtn")
    assert all((model / name).exists() for name in ("tokenizer.jsonl", "source.spm", "spm.model"))
    assert not (model / "best.model").exists()


@pytest.mark.parametrize("command", ["generate MODEL -p a -m 1", "eval MODEL --source MODEL"])
def test_an_index_that_was_copied_from_the_source_is_passed_over(cli, tmp_path, command):
    save(model := tmp_path / "model", llama(), shards=2)
    write_json(model / INDEX, {"weight_map": {"a": "model-00001-of-00007.safetensors"}})
    result = cli(*(model if word == "MODEL" else word for word in command.split()))
    assert result.status == 0, result.err


def test_a_folders_own_head_is_kept_though_its_config_says_tied(tmp_path, listener):
    save(source := tmp_path / "source", quantized())
    update_json(source / "config.json", tie_word_embeddings=True)
    out = mlxq.convert(source, tmp_path / "out", bits=8, method="rtn", listener=listener)
    assert "The stored head is used" in listener.warnings[0]
    assert mlxq.generate(mlxq.load(out), "a", max_tokens=3) == "bcd"
