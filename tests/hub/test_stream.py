"""--stream converts a Hub source in one sweep, with only a few of its shards on the disk."""

import json
import shlex
import shutil
import threading
from pathlib import Path

import pytest
import tiny_checkpoints as tiny
import torch
from converted import layers, weight_bytes
from interrupting import Interrupter, interrupt
from packed_layers import packed, save_with
from packed_settings import KEY, SETTINGS
from safetensors.torch import save_file
from tiny_multimodal import save_seeing, with_prediction_head
from tiny_transformers import save_model, tiny_model

import mlxq
from mlxq.conversion.stream import turns
from mlxq.hub import remote_file

REPO = "them/tiny"
BLOCKS = 8
STREAM = {"stream": True, "calibration_tokens": 256}
SHARD = "GET .*00004-of-0000.\\.safetensors$"


def deep(folder, tied=False, order=list):
    """A Llama with a shard for each block, whose tensors are in this `order`."""
    config, weights = tiny.llama(tied=tied, num_hidden_layers=BLOCKS)
    named = {tiny.EMBED: weights[tiny.EMBED]}
    for block in range(BLOCKS):
        own = tiny.llama(seed=block)[1].items()
        named |= {n.replace(".0.", f".{block}."): w for n, w in own if ".layers.0." in n}
    named |= {name: weight for name, weight in weights.items() if ".layers." not in name}
    tiny.save(folder, (config, named), shards=0)
    names, where = order(named), {}
    for place in range(BLOCKS):
        file = f"model-{place + 1:05d}-of-{BLOCKS:05d}.safetensors"
        some = names[len(names) * place // BLOCKS : len(names) * (place + 1) // BLOCKS]
        tiny.write_safetensors(folder / file, {name: named[name] for name in some}, "BF16")
        where |= dict.fromkeys(some, file)
    tiny.write_json(folder / tiny.INDEX, {"weight_map": where})
    return folder


def publish(hub, folder):
    files = {file.name: file.read_bytes() for file in folder.iterdir()}
    hub.put(REPO, files)
    return sum(map(len, files.values()))


class Watcher(Interrupter):
    """Notes the most bytes of the source that are on the disk."""

    def __init__(self, folder):
        super().__init__(None)
        self.folder, self.peak = folder, 0

    def progress(self, task, done, total):
        pieces = self.folder.glob(".out.partial/*/shards/*-*")
        self.peak = max(self.peak, sum(piece.stat().st_size for piece in pieces))


@pytest.fixture(autouse=True)
def small_blocks(monkeypatch):
    """So that, as in a real shard, a header and a norm bring next to nothing else with them."""
    monkeypatch.setattr(remote_file, "_BLOCK", 256)


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory):
    """A source, and the weights that one sweep makes of it on the disk."""
    source = deep(tmp_path_factory.mktemp("stream") / "tiny")
    return source, weight_bytes(mlxq.convert(source, source.with_name("out"), **STREAM))


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out"


def test_each_byte_is_fetched_once_and_few_are_kept(hub, unbroken, tmp_path, out):
    hub.redirects, size = True, publish(hub, unbroken[0])
    mlxq.convert(REPO, out, listener=(watcher := Watcher(tmp_path)), **STREAM)
    assert weight_bytes(out) == unbroken[1]
    assert hub.sent == size
    assert size / BLOCKS < watcher.peak < 3.2 * size / BLOCKS
    assert [path.name for path in tmp_path.iterdir() if any(path.rglob("*.*"))] == ["out"]


def test_it_is_calibrated_and_scored_and_blames_nothing(unbroken, tmp_path):
    source, out = unbroken[0], unbroken[0].with_name("out")
    report = json.loads((out / "mlxq-report.json").read_text())
    assert "--stream" in report["command"]
    assert not any(layer.get("kl") for layer in report["layers"])
    plain = mlxq.convert(source, tmp_path / "plain", method="rtn")
    assert report["bytes_after"] <= sum(map(len, weight_bytes(plain)))
    assert report["quality"]["kl"] < 0.8 * report["quality"]["plain_kl"]
    bits = {name: layer["bits"] for name, layer in layers(out).items()}
    assert bits["lm_head"] > 4 >= bits["model.layers.3.self_attn.q_proj"]


def test_layers_far_apart_and_a_tied_head_are_kept_and_planned(cli, hub, tmp_path, out):
    def order(names):
        return list(names)[::2] + list(names)[1::2]

    size = publish(hub, source := deep(tmp_path / "tiny", tied=True, order=order))
    flags = ("--stream", "--calibration-tokens", 256, "--dry-run", "--json")
    remote, local = (json.loads(cli("convert", s, *flags).out) for s in (REPO, source))
    assert "streamed and not kept" in cli("convert", REPO, *flags[:-1]).out
    hub.sent = 0
    mlxq.convert(REPO, out, listener=(watcher := Watcher(tmp_path)), **STREAM)
    assert hub.sent == remote["download_bytes"] == size
    assert watcher.peak <= remote["disk_bytes"] - local["disk_bytes"] <= min(size, 2 * watcher.peak)
    assert weight_bytes(out) == weight_bytes(mlxq.convert(source, tmp_path / "local", **STREAM))


def test_stops_and_cuts_resume_at_their_block(hub, unbroken, out):
    size = publish(hub, unbroken[0])
    hub.fail(SHARD, damage="cut", times=6)
    hub.fail("GET .*00006-of.*$", status=503)
    hub.fail("GET .*00007-of.*$", status=429, headers={"RateLimit": '"resolvers";r=0;t=1'})
    for after in (1, 3, 20, 29, 7 * BLOCKS + 1, 7 * BLOCKS + 2):
        interrupt(REPO, out, after, **STREAM)
    assert hub.sent < 1.7 * size  # a stop loses the shard that is arriving, and no more
    hub.sent = 0
    hub.put(REPO, {"README.md": b"A new commit, with the same weights."})
    mlxq.convert(REPO, out, listener=Interrupter(None), **STREAM)
    assert weight_bytes(out) == unbroken[1] and hub.sent < 0.1 * size


def test_a_layer_lost_to_a_power_cut_starts_the_sweep_over(hub, unbroken, tmp_path, out):
    publish(hub, unbroken[0])
    interrupt(REPO, out, 30, **STREAM)
    (journal,) = tmp_path.glob(".out.partial/*/journal")
    lines = journal.read_bytes().splitlines(keepends=True)
    journal.write_bytes(b"".join(lines[:9] + lines[10:]))
    assert (
        weight_bytes(mlxq.convert(REPO, out, listener=Interrupter(None), **STREAM)) == unbroken[1]
    )


class Damager(Interrupter):
    """Has the Hub flip bits once the sweep is under way."""

    def __init__(self, hub, times):
        super().__init__(None)
        self.hub, self.times = hub, times

    def progress(self, task, done, total):
        if (task, done) == ("Quantizing", 1):
            self.hub.fail(SHARD, damage="flip", times=self.times)


def test_a_damaged_shard_is_fetched_again_or_refused(hub, unbroken, out):
    publish(hub, unbroken[0])
    mlxq.convert(REPO, out, listener=(listener := Damager(hub, 1)), **STREAM)
    assert weight_bytes(out) == unbroken[1] and "is damaged" in listener.notes[0]
    with pytest.raises(mlxq.MlxqError, match=r"00004-of.* arrived damaged"):
        mlxq.convert(REPO, out, listener=Damager(hub, 1000), force=True, **STREAM)
    assert weight_bytes(out) == unbroken[1]


def test_a_norm_that_arrived_damaged_is_found_out(hub, unbroken, out, monkeypatch):
    publish(hub, unbroken[0])
    hold, done = remote_file.RemoteFile._hold, []

    def flipping(self, start, stop):
        if start > 10_000 and "00004" in self.name and not done:
            done.append(hub.fail(SHARD, damage="flip"))
        hold(self, start, stop)

    monkeypatch.setattr(remote_file.RemoteFile, "_hold", flipping)
    with pytest.raises(mlxq.MlxqError, match=r"A part of .*00004-of.* arrived damaged"):
        mlxq.convert(REPO, out, listener=(listener := Interrupter(None)), **STREAM)
    assert "The work so far is kept" in listener.warnings[-1]
    assert weight_bytes(mlxq.convert(REPO, out, **STREAM)) == unbroken[1]


def test_a_damaged_small_file_is_fetched_again_or_refused(cli, hub, unbroken):
    publish(hub, unbroken[0])
    hub.fail("GET .*tokenizer.json$", damage="flip", times=3)
    flags = ("convert", REPO, "--stream", "--dry-run")
    assert "tokenizer.json of them/tiny arrived damaged twice" in cli(*flags).err
    assert cli(*flags).status == 0


def test_a_fetch_ahead_that_failed_is_tried_again(hub, unbroken, out, monkeypatch):
    publish(hub, unbroken[0])
    download, failed = remote_file.RemoteFile.download, threading.Event()

    def failing_once(self, take):
        if "00004" in self.name and not failed.is_set():
            failed.set()
            raise mlxq.MlxqError("The Hub cannot be reached.")
        download(self, take)

    monkeypatch.setattr(remote_file.RemoteFile, "download", failing_once)
    assert weight_bytes(mlxq.convert(REPO, out, **STREAM)) == unbroken[1] and failed.is_set()


def test_a_stop_does_not_wait_for_a_fetch_that_hangs(hub, unbroken, out, monkeypatch):
    publish(hub, unbroken[0])
    download, woken, waited = remote_file.RemoteFile.download, threading.Event(), []

    def hanging(self, take):
        if "00004" in self.name:
            waited.append(woken.wait(30))
        download(self, take)

    monkeypatch.setattr(remote_file.RemoteFile, "download", hanging)
    interrupt(REPO, out, 17, **STREAM)
    assert not waited
    woken.set()


def test_a_read_that_no_turn_foresaw_is_fetched_again(hub, unbroken, out, monkeypatch):
    size, shards = publish(hub, unbroken[0]), turns.Shards
    monkeypatch.setattr(turns, "Shards", lambda files, used: shards(files, list(used)[:-3]))
    assert weight_bytes(mlxq.convert(REPO, out, **STREAM)) == unbroken[1]
    assert hub.sent > size


def test_the_cache_is_used_and_left_as_it_was(hub, unbroken, tmp_path, out):
    from huggingface_hub import hf_hub_download

    size = publish(hub, unbroken[0])
    cached = Path(hf_hub_download(REPO, f"model-00002-of-{BLOCKS:05d}.safetensors"))
    before, data = sorted(tmp_path.glob("cache/**/*")), cached.read_bytes()
    assert weight_bytes(mlxq.convert(REPO, out, **STREAM)) == unbroken[1]
    assert hub.sent == size
    assert sorted(tmp_path.glob("cache/**/*")) == before and cached.read_bytes() == data


def fp8(folder):
    """With a scale for each block of each matrix, as DeepSeek-V3 has."""
    method = {"quant_method": "fp8", "weight_block_size": [64, 64]}
    config, weights = tiny.llama(quantization_config=method)
    tiny.save(folder, (config, weights), shards=0)
    stored = {name: torch.tensor(weight) for name, weight in weights.items()}
    for name in [name for name in stored if "proj" in name]:
        stored[f"{name}_scale_inv"] = torch.full([n // 64 for n in stored[name].shape], 0.01)
        stored[name] = (stored[name] * 100).to(torch.float8_e4m3fn)
    save_file(stored, folder / "model.safetensors")


SOURCES = {
    "mixture": lambda folder: save_model(tiny_model("qwen3_moe", num_hidden_layers=3), folder),
    "latent": lambda folder: save_model(tiny_model("deepseek_v3"), folder),
    "positions": lambda folder: tiny.save(folder, tiny.gpt2()),
    "shared keys": lambda folder: save_seeing("gemma4", folder),
    "fp8": fp8,
    "gptq": lambda folder: save_with(folder, KEY, packed("gptq4")[0], SETTINGS["gptq4"], hidden=64),
    "nf4": lambda folder: save_with(folder, KEY, packed("nf4")[0], SETTINGS["nf4"], hidden=64),
    "gguf": lambda folder: (
        folder.mkdir(),
        shutil.copy(Path(__file__).parents[1] / "converters/gguf/llama.gguf", folder),
    ),
}


@pytest.mark.parametrize("kind", SOURCES)
def test_each_kind_of_source_resumes_to_the_same_bytes(hub, tmp_path, out, kind):
    SOURCES[kind](source := tmp_path / "tiny")
    size, options = publish(hub, source), STREAM | {"listener": Interrupter(None)}
    mlxq.convert(REPO, whole := tmp_path / "whole", **options)
    assert hub.sent <= size
    interrupt(
        REPO, out, len([each for each in layers(whole).values() if each["bits"]]) - 3, **STREAM
    )
    hub.sent = 0
    assert weight_bytes(mlxq.convert(REPO, out, **options)) == weight_bytes(whole)
    assert hub.sent < 0.6 * size or kind == "gguf"  # whose header is read with all that follows


def test_a_vision_model_that_stops_after_its_last_layer_is_still_scored(hub, tmp_path, out):
    save_seeing("qwen3_5", source := tmp_path / "tiny")
    publish(hub, source)
    mlxq.convert(source, whole := tmp_path / "whole", **STREAM)
    interrupt(REPO, out, sum(bool(each["bits"]) for each in layers(whole).values()), **STREAM)
    mlxq.convert(REPO, out, **STREAM)
    reports = [json.loads((each / "mlxq-report.json").read_text()) for each in (out, whole)]
    assert reports[0]["quality"] == reports[1]["quality"] is not None


def test_a_prediction_head_is_streamed_too(hub, tmp_path, out):
    save_seeing("qwen3_5", source := tmp_path / "tiny")
    size = publish(hub, with_prediction_head(source))
    mlxq.convert(source, tmp_path / "local", **STREAM)
    mlxq.convert(REPO, out, **STREAM)
    assert hub.sent == size
    assert weight_bytes(tmp_path / "out-mtp") == weight_bytes(tmp_path / "local-mtp") != []


def test_other_weights_in_the_repo_are_not_resumed(hub, unbroken, tmp_path, out):
    publish(hub, unbroken[0])
    interrupt(REPO, out, 20, **STREAM)
    shard = next(unbroken[0].glob("model-00002-*"))
    hub.put(REPO, {shard.name: shard.read_bytes()[:-2] + b"\x80\x3f"})
    interrupt(REPO, out, 1, **STREAM)
    assert len(list(tmp_path.glob(".out.partial/job-*"))) == 2


def test_a_family_shares_the_one_sweep(hub, unbroken, out):
    size = publish(hub, unbroken[0])
    mlxq.convert(REPO, out, bits=[4, 6], **STREAM)
    assert weight_bytes(out / "tiny-4bit") == unbroken[1] and hub.sent == size


def test_a_source_with_no_room_is_refused_with_the_command(cli, hub, unbroken, out, monkeypatch):
    size, flags = publish(hub, unbroken[0]), ("--calibration-tokens", 256, "-o", out)
    plan = json.loads(cli("convert", REPO, *flags, "--stream", "--dry-run", "--json").out)
    free = shutil.disk_usage(".")._replace(free=plan["disk_bytes"] - 1)
    monkeypatch.setattr(shutil, "disk_usage", lambda path: free)
    assert "--stream" not in cli("convert", REPO, *flags).err
    assert "its disk has" in cli("convert", REPO, *flags, "--stream").err
    free = free._replace(free=plan["disk_bytes"])
    refused = cli("convert", REPO, *flags)
    assert refused.status == 1 and hub.sent < 0.5 * size
    assert cli(*shlex.split(refused.err.split("`")[1])[1:]).status == 0
    assert weight_bytes(out) == unbroken[1]


@pytest.mark.parametrize(
    ("options", "said"),
    [
        ({"method": "best"}, "--stream cannot go with --method best"),
        ({"method": "rtn"}, "--stream cannot go with --method rtn"),
        ({"dtype": "float16"}, "cannot check that float16 holds"),
    ],
)
def test_what_needs_another_sweep_is_refused(unbroken, out, options, said):
    with pytest.raises(mlxq.MlxqError, match=said):
        mlxq.convert(unbroken[0], out, stream=True, **options)
