"""What a repo's listing and checksums settle about a source."""

import json
from pathlib import Path

import numpy as np
import pytest
import tiny_checkpoints as tiny
from tiny_checkpoints import UP

from mlxq.converters.source import open_checkpoint
from mlxq.errors import DamagedModel, MlxqError
from mlxq.tensors.checkpoint import SourceOptions


def published(hub, folder):
    hub.put("them/tiny", {file.name: file.read_bytes() for file in folder.iterdir()})


def up_of(listener, **options):
    checkpoint = open_checkpoint("them/tiny", SourceOptions(**options), listener)
    return np.asarray(checkpoint.tensors[UP].load())


def test_a_repos_adapter_is_refused_before_any_weights_are_fetched(hub, tmp_path, listener):
    tiny.save(folder := tmp_path / "src")
    a, b = tiny.normal(1)(0.1, 2, 128), tiny.normal(2)(0.1, 256, 2)
    layer = "base_model.model." + UP.removesuffix(".weight")
    pair = {f"{layer}.lora_A.weight": a, f"{layer}.lora_B.weight": b}
    tiny.write_safetensors(folder / "adapter_model.safetensors", pair)
    settings = {"peft_type": "LORA", "r": 2, "lora_alpha": 2, "target_modules": ["up_proj"]}
    (folder / "adapter_config.json").write_text(json.dumps(settings))
    published(hub, folder)
    with pytest.raises(MlxqError, match="--adapter them/tiny to merge it, or --no-adapter"):
        up_of(listener)
    assert hub.count("GET .*safetensors") == 0
    base = tiny.llama()[1][UP]
    np.testing.assert_array_equal(up_of(listener, no_adapter=True), base)
    merged = up_of(listener, adapter=Path("them/tiny"))
    np.testing.assert_allclose(merged, base + b @ a, atol=1e-6)


def test_the_hubs_checksum_vouches_for_zeros_only_while_it_holds(hub, tmp_path, listener):
    tiny.save(tmp_path / "src", tiny.poke(tiny.llama(), UP, slice(None), 0))
    published(hub, tmp_path / "src")
    assert not up_of(listener).any()
    file = next((tmp_path / "cache").glob("*/snapshots/*/model.safetensors")).resolve()
    file.chmod(0o600)
    file.write_bytes(file.read_bytes()[:-50_000] + bytes(50_000))
    with pytest.raises(DamagedModel, match="ends in zeros"):
        up_of(listener)
