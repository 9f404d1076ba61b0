"""inspect, --dry-run and the check for room read a Hub source's headers, and not its weights."""

import json
import shutil
from pathlib import Path

import pytest
import tiny_checkpoints as tiny
import torch
from packed_layers import packed, save_with
from packed_settings import KEY, SETTINGS

import mlxq

REPO = "them/tiny"
GGUF = Path(__file__).parents[1] / "converters" / "gguf"
COMMANDS = [("inspect", "--json"), ("convert", "--dry-run", "--json", "--method", "rtn")]
OF_THIS_MACHINE = ("download_bytes", "disk_bytes", "disks", "seconds", "seconds_by_method")


def publish(hub, folder):
    files = {file.name: file.read_bytes() for file in folder.iterdir()}
    hub.put(REPO, files)
    return sum(map(len, files.values()))


@pytest.fixture
def wide(hub, tmp_path):
    """The bytes of a repo whose tied head is stored too, which a conversion reads to compare."""
    config, weights = tiny.llama(hidden=512, inner=1024, tied=True)
    weights[tiny.HEAD] = weights[tiny.EMBED]
    tiny.save(tmp_path / "tiny", (config, weights), shards=3)
    return publish(hub, tmp_path / "tiny")


def told(cli, command, source):
    result = cli(command[0], source, *command[1:])
    assert result.status == 0, result.err
    return json.loads(result.out)


def of_the_model(fields):
    return {key: value for key, value in fields.items() if key not in (*OF_THIS_MACHINE, "folders")}


def with_free_space(monkeypatch, free):
    usage = shutil.disk_usage(".")._replace(free=free)
    monkeypatch.setattr(shutil, "disk_usage", lambda path: usage)


@pytest.mark.parametrize("command", COMMANDS)
def test_headers_tell_what_the_files_would(cli, hub, wide, tmp_path, command):
    found = told(cli, command, REPO)
    assert hub.sent < 0.02 * wide
    assert hub.count("/resolve/") == hub.count(f"/resolve/{hub.repos[REPO].head}/")
    assert not [file for file in tmp_path.glob("cache/**/*") if file.is_file()]
    assert of_the_model(found) == of_the_model(told(cli, command, tmp_path / "tiny"))
    assert found.get("download_bytes", wide) == wide


@pytest.mark.parametrize("name", ["llama", "qwen3_5", "gpt_oss"])
def test_a_gguf_file_is_planned_from_its_header(cli, hub, tmp_path, name):
    hub.put(REPO, {"model.gguf": (file := GGUF / f"{name}.gguf").read_bytes()})
    for command in COMMANDS:
        assert of_the_model(told(cli, command, REPO)) == of_the_model(told(cli, command, file))
    assert not list(tmp_path.glob("cache/**/*.gguf"))


@pytest.mark.parametrize("name", ["gptq4", "gptq4_act_order", "nf4"])
def test_tensors_that_say_how_others_are_stored_are_fetched(cli, hub, tmp_path, name):
    folder = save_with(tmp_path / "tiny", KEY, packed(name)[0], SETTINGS[name], hidden=64)
    publish(hub, folder)
    remote, local = (told(cli, COMMANDS[1], source) for source in (REPO, folder))
    assert of_the_model(remote) == of_the_model(local)


def test_what_is_in_the_cache_is_not_counted(cli, hub, wide, tmp_path):
    assert cli("inspect", REPO, "--stats").status == 0
    assert told(cli, COMMANDS[1], REPO)["download_bytes"] == 0
    hub.put(REPO, {"README.md": b"A new commit."})
    assert told(cli, COMMANDS[1], REPO)["download_bytes"] == len(b"A new commit.")
    hub.go_offline()  # the downloaded commit is still the one that the branch names
    assert cli("inspect", REPO).status == 0


def test_a_range_that_is_cut_is_asked_for_again(cli, hub, wide):
    hub.fail("GET .*safetensors$", damage="cut")
    hub.fail("GET .*safetensors$", status=503)
    assert told(cli, COMMANDS[0], REPO)["problems"] == []


def test_ranges_follow_a_redirect(cli, hub, wide):
    hub.redirects = True
    assert told(cli, COMMANDS[0], REPO)["problems"] == []
    assert hub.count("GET /cdn/") and hub.sent < 0.02 * wide


def test_a_damaged_header_is_named_by_its_repo(cli, hub, tmp_path):
    tiny.save(folder := tmp_path / "tiny")
    tiny.cut(folder / "model.safetensors", 100_000)
    publish(hub, folder)
    said = cli("convert", REPO, "--dry-run").err
    assert f"error: {REPO}/{hub.repos[REPO].head}/model.safetensors is cut short" in said


def test_a_format_with_no_header_is_not_downloaded_to_plan(cli, hub, tmp_path, monkeypatch):
    tiny.save(folder := tmp_path / "tiny", shards=0)
    weights = {name: torch.tensor(weight) for name, weight in tiny.llama()[1].items()}
    torch.save(weights, folder / "pytorch_model.bin")
    size = publish(hub, folder)
    result = cli("inspect", REPO)
    assert result.status == 1 and f"would download {size / 1e6:.1f} MB" in result.err
    with monkeypatch.context() as patch:
        with_free_space(patch, size - 1)
        assert "no room" in cli("convert", REPO, "-o", tmp_path / "out").err
    assert hub.count("GET .*bin$") == 0
    assert cli("convert", REPO, "-o", tmp_path / "out", "--method", "rtn").status == 0


def test_a_server_without_ranges_still_converts(cli, hub, wide, tmp_path):
    hub.serves_ranges = False
    assert "does not send parts of files" in cli("inspect", REPO).err
    assert cli("convert", REPO, "-o", tmp_path / "out", "--method", "rtn").status == 0


def test_room_for_the_source_and_its_output_is_checked_first(hub, wide, tmp_path, monkeypatch):
    with_free_space(monkeypatch, wide + 100_000)
    with pytest.raises(mlxq.MlxqError, match=r"no room to convert .*MLXQ_SKIP_DISK_CHECK=1"):
        mlxq.convert(REPO, tmp_path / "out", method="rtn")
    assert hub.sent < 0.02 * wide
    with_free_space(monkeypatch, 0)
    monkeypatch.setenv("MLXQ_SKIP_DISK_CHECK", "1")
    assert mlxq.convert(REPO, tmp_path / "out", method="rtn").is_dir()


def test_what_the_headers_rule_out_is_refused_before_the_download(hub, wide, tmp_path):
    with pytest.raises(mlxq.MlxqError, match="does not fit 1MB"):
        mlxq.convert(REPO, tmp_path / "out", fit="1MB")
    with pytest.raises(mlxq.MlxqError, match="already holds a model"):
        mlxq.convert(REPO, tmp_path / "tiny")
    assert hub.sent < 0.04 * wide
