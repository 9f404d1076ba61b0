"""Sources that are damaged, or change while they are read. Their own libraries write the files."""

import json
import os
import shutil
import zipfile
from pathlib import Path

import numpy as np
import pytest
import tiny_checkpoints as tiny
import tiny_families
import torch
from safetensors.torch import save_file
from tiny_checkpoints import EMBED, HEAD, UP, gpt2, llama, poke

import mlxq
from mlxq.converters.source import open_checkpoint
from mlxq.errors import DamagedModel
from mlxq.files.shards import ShardWriter
from mlxq.tensors.checkpoint import SourceOptions

NORM = "model.norm.weight"
QUICK = {"calibration": Path(__file__).parents[2] / "LICENSE", "calibration_tokens": 64}
WAYS = {"calibrated": QUICK, "rtn": {"method": "rtn"}, "float": {"quantize": False}}


def save(folder, model=None, container="safetensors"):
    """Write a model, and return its weight file."""
    tiny.save(folder, model := model or llama(), shards=0)
    tensors = {name: torch.tensor(array) for name, array in model[1].items()}
    if container == "safetensors":
        save_file(tensors, file := folder / "model.safetensors")
    else:
        file = folder / "pytorch_model.bin"
        torch.save(tensors, file, _use_new_zipfile_serialization=container == "zip")
    return file


def write_any(folder, container):
    if container == "gguf":
        folder.mkdir()
        return Path(shutil.copy(Path(__file__).parent / "gguf/llama.gguf", folder))
    if container in ("v1", "v2"):
        folder.mkdir()
        tiny_families.write_llama2c(folder, container, tied=False)
        return max(folder.glob("*.bin"), key=lambda file: file.stat().st_size)
    return save(folder, container=container)


def zero_the_end(file, count):
    file.write_bytes(file.read_bytes()[:-count] + bytes(count))


def opened(source, listener, **options):
    return open_checkpoint(str(source), SourceOptions(**options), listener)


def read_all(checkpoint):
    for tensor in checkpoint.tensors.values():
        tensor.load()
    checkpoint.verify()


@pytest.mark.parametrize("container", ["safetensors", "gguf", "v1", "v2"])
def test_zeros_at_a_files_end_are_refused_until_allowed(container, tmp_path, listener):
    file = write_any(tmp_path / "src", container)
    read_all(opened(file, listener))
    zero_the_end(file, 4096)
    with pytest.raises(DamagedModel, match=f"{file.name} is damaged: it ends in zeros.*--allow-z"):
        opened(file, listener)
    read_all(opened(file, listener, allow_zeros=True))


def test_zeros_at_the_end_of_a_legacy_pytorch_file_or_a_first_shard(tmp_path, listener):
    tiny.save(tmp_path / "shards", shards=2)
    first = min((tmp_path / "shards").glob("*.safetensors"))
    for file in (first, save(tmp_path / "legacy", container="legacy")):
        zero_the_end(file, 400)
        with pytest.raises(DamagedModel, match=f"{file.name} is damaged: it ends in zeros"):
            opened(file.parent, listener)


def ending_with(name, model):
    config, weights = model
    return config, {key: array for key, array in weights.items() if key != name} | {
        name: weights[name]
    }


def test_a_zero_bias_and_padding_rows_are_no_damage(tmp_path, listener):
    bias = "h.1.mlp.c_fc.bias"
    model = tiny.add(gpt2(), {bias: np.zeros(2048, np.float32)})
    tiny.save(tmp_path / "bias", ending_with(bias, model))
    opened(tmp_path / "bias", listener)
    tiny.save(tmp_path / "padded", poke(llama(), HEAD, slice(288, None), 0))
    read_all(opened(tmp_path / "padded", listener))
    tiny.save(tmp_path / "cut", poke(llama(), HEAD, slice(240, None), 0))
    with pytest.raises(DamagedModel, match=f"reach into {HEAD}"):
        opened(tmp_path / "cut", listener)


@pytest.mark.parametrize("way", WAYS)
def test_a_matrix_of_zeros_is_refused_however_it_is_converted(way, tmp_path, listener):
    save(tmp_path / "src", poke(llama(), UP, slice(None), 0))
    with pytest.raises(DamagedModel, match=f"{UP} is all zeros"):
        mlxq.convert(tmp_path / "src", tmp_path / "out", listener=listener, **WAYS[way])
    assert [*tmp_path.iterdir()] == [tmp_path / "src"]


def test_allowed_zeros_are_remembered_for_scoring(tmp_path, cli):
    save(tmp_path / "src", poke(llama(), UP, slice(None), 0))
    out = tmp_path / "out"
    assert not cli(
        "convert", tmp_path / "src", "-o", out, "--method", "rtn", "--allow-zeros"
    ).status
    assert json.loads(cli("eval", out, "--windows", 1, "--json").out)["results"][0]["kl"] < 0.05


def test_one_expert_of_zeros_in_a_stack_is_refused(tmp_path, listener):
    stack = np.ones((3, 32, 64), np.float32) * np.array([1, 0, 1], np.float32)[:, None, None]
    save(tmp_path / "src", tiny.add(llama(), {"experts": stack}))
    with pytest.raises(DamagedModel, match="matrix 1 of experts is all zeros"):
        opened(tmp_path / "src", listener).tensors["experts"].read(slice(1, 3))


def test_a_checksum_vouches_for_zeros(tmp_path, listener):
    model = poke(llama(), UP, slice(None), 0)
    read_all(opened(save(tmp_path / "zip", model, "zip"), listener))
    with pytest.raises(DamagedModel, match=r"all zeros|ends in zeros"):
        read_all(opened(save(tmp_path / "legacy", model, "legacy"), listener))


@pytest.mark.parametrize("way", WAYS)
def test_one_wrong_bit_in_a_pytorch_archive_is_refused(way, tmp_path, listener):
    file = save(tmp_path / "src", container="zip")
    data = bytearray(file.read_bytes())
    data[data.index(llama()[1][UP].tobytes()) + 5000] ^= 1
    file.write_bytes(data)
    with zipfile.ZipFile(file) as archive:
        assert archive.testzip()
    with pytest.raises(DamagedModel, match=f"{UP} does not match its checksum"):
        mlxq.convert(file.parent, tmp_path / "out", listener=listener, **WAYS[way])
    assert [*tmp_path.iterdir()] == [tmp_path / "src"]


def test_a_checksum_holds_whatever_the_order_of_the_reads(tmp_path, listener):
    file = save(tmp_path / "src", container="zip")
    whole = opened(file, listener)
    for rows in (slice(200, 256), slice(0, 50), slice(20, 90), slice(0, 10)):
        whole.tensors[UP].read(rows)
    whole.verify()
    data = bytearray(file.read_bytes())
    data[data.index(llama()[1][UP][100].tobytes())] ^= 1
    file.write_bytes(data)
    damaged = opened(file, listener)
    damaged.tensors[UP].read(slice(100, 256))
    with pytest.raises(DamagedModel, match="checksum"):
        damaged.verify()


def test_an_archive_saved_without_checksums_is_read(tmp_path, listener):
    torch.serialization.set_crc32_options(False)
    try:
        file = save(tmp_path / "src", container="zip")
    finally:
        torch.serialization.set_crc32_options(True)
    read_all(opened(file, listener))


def replace_file(file):
    Path(shutil.copy2(file, file.with_name("next"))).replace(file)


def write_in_place(file):
    status = file.stat()
    file.write_bytes(file.read_bytes())
    os.utime(file, ns=(status.st_atime_ns, status.st_mtime_ns + 1000))  # a clock may be coarse


@pytest.mark.parametrize("change", [replace_file, write_in_place])
@pytest.mark.parametrize("container", ["safetensors", "zip", "legacy", "gguf", "v2"])
def test_a_file_that_changes_is_refused(container, change, tmp_path, listener):
    checkpoint = opened(file := write_any(tmp_path / "src", container), listener)
    file.chmod(0o600)
    checkpoint.tensors[UP].load()
    change(file)
    for use in (checkpoint.tensors[UP].load, checkpoint.verify):
        with pytest.raises(DamagedModel, match="changed while it was being read"):
            use()


@pytest.mark.parametrize("way", WAYS)
def test_a_change_after_the_last_weight_is_written_is_refused(way, tmp_path, monkeypatch, listener):
    file, finish = save(tmp_path / "src"), ShardWriter.finish
    monkeypatch.setattr(
        ShardWriter, "finish", lambda *given: (finish(*given), replace_file(file))[0]
    )
    with pytest.raises(DamagedModel, match="changed"):
        mlxq.convert(file.parent, tmp_path / "out", listener=listener, **WAYS[way])
    assert [*tmp_path.iterdir()] == [tmp_path / "src"] and not any(
        "scored" in w for w in listener.warnings
    )


@pytest.mark.parametrize(
    ("model", "part"),
    [
        (poke(llama(), NORM, slice(None), 0), "model.norm"),
        (poke(gpt2(), "ln_f.weight", slice(None), 0), "ln_f"),
        (poke(llama(), HEAD, slice(None), 0.5), "lm_head"),
        (poke(llama(), EMBED, slice(None), llama()[1][EMBED][0]), "embed_tokens"),
    ],
)
def test_constant_logits_are_refused_though_a_checksum_holds(model, part, tmp_path, listener):
    source, out = save(tmp_path / "src", model, "zip").parent, tmp_path / "out"
    with pytest.raises(DamagedModel, match=f"logits are constant.*{part}"):
        mlxq.convert(source, out, quantize=False, listener=listener)
    mlxq.convert(source, out, quantize=False, allow_zeros=True, listener=listener)
    assert "scores mean nothing" in listener.warnings[0]


@pytest.mark.parametrize("name", ["adapter_config.json", "Adapter_Model.safetensors"])
def test_an_adapter_beside_the_weights_needs_a_decision(name, tmp_path, cli):
    source = save(tmp_path / "src").parent
    (source / name).write_text("{}")
    for command in (("convert", "--no-quantize"), ("export",)):
        out = tmp_path / command[0]
        refused = cli(*command, source, "-o", out)
        assert refused.status == 1 and "--no-adapter" in refused.err and not out.exists()
        assert cli(*command, source, "-o", out, "--no-adapter").status == 0
    assert "cannot go" in cli("convert", source, "--adapter", source, "--no-adapter").err
