import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from converted import snapshot, weight_bytes
from interrupting import Interrupter, interrupt
from loopback_ranks import finish, mlxq_command, run_commands, run_ranks, started_ranks
from tiny_checkpoints import gpt2, llama, save, update_json

import mlxq
from mlxq.files.staging import staged_folder


def test_force_keeps_the_old_model_until_the_new_is_whole(source, out):
    mlxq.convert(source, out, method="rtn")
    before = snapshot(out.parent)
    interrupt(source, out, 9, bits=8, force=True, method="rtn")
    assert snapshot(out.parent) == before


@pytest.mark.parametrize("stop_at", [1, 2])
def test_a_stop_between_the_renames_loses_no_model(source, out, stop_at, monkeypatch):
    mlxq.convert(source, out, method="rtn")
    before, rename, calls = snapshot(out.parent), Path.rename, []

    def failing(path, target):
        calls.append(path)
        if len(calls) == stop_at:
            raise KeyboardInterrupt
        return rename(path, target)

    monkeypatch.setattr(Path, "rename", failing)
    with pytest.raises(KeyboardInterrupt):
        mlxq.convert(source, out, method="rtn", bits=8, force=True)
    assert snapshot(out.parent) == before


@pytest.mark.parametrize("target", ["source", ".", "notes", "link", "notes/todo.txt"])
def test_force_never_replaces_the_source_or_other_files(cli, source, tmp_path, target):
    (tmp_path / "notes").mkdir()
    (tmp_path / "notes/todo.txt").write_text("keep")
    (tmp_path / "link").symlink_to(source)
    before = snapshot(tmp_path)
    assert cli("convert", source, "-o", tmp_path / target, "--force").status == 1
    assert snapshot(tmp_path) == before


def test_force_keeps_an_edited_card_and_renews_another(source, out, listener):
    card = mlxq.convert(source, out, method="rtn") / "README.md"
    mlxq.convert(source, out, method="rtn", bits=8, force=True)
    assert "8-bit" in card.read_text()
    assert str(source.parent) not in card.read_text()
    card.write_text(card.read_text() + "\nMy own notes.\n")
    mlxq.convert(source, out, method="rtn", force=True, listener=listener)
    assert "My own notes." in card.read_text()
    assert "8-bit" not in card.read_text()


def test_two_runs_to_one_output_do_not_mix(cli, source, out):
    with staged_folder(out, force=False, sources=[]) as folder:
        (folder / "mine").touch()
        assert "Another run is writing" in cli("convert", source, "-o", out).err
    assert [path.name for path in out.iterdir()] == ["mine"]


def test_a_disk_too_small_is_refused_before_any_work(source, out, monkeypatch):
    usage = shutil.disk_usage(source)._replace(free=100_000)
    monkeypatch.setattr(shutil, "disk_usage", lambda path: usage)
    with pytest.raises(mlxq.MlxqError, match=r"100\.0 kB free"):
        mlxq.convert(source, out, listener=Interrupter(1))
    assert list(out.parent.iterdir()) == [source]


@pytest.mark.parametrize("method", ["ldlq", "gptq"])
def test_two_ranks_write_the_same_weights_as_one(source, out, tmp_path, method):
    flags = ("--method", method, "--calibration-tokens", 1024)
    assert [r.returncode for r in run_ranks(2, "convert", source, "-o", out, *flags)] == [0, 0]
    alone = mlxq.convert(source, tmp_path / "alone", method=method, calibration_tokens=1024)
    assert weight_bytes(out) == weight_bytes(alone)


def test_ranks_that_disagree_write_nothing(source, out):
    commands = [mlxq_command("convert", source, "-o", out, "--bits", bits) for bits in (4, 8)]
    assert all("ranks differ" in result.stderr for result in run_commands(commands))
    assert list(out.parent.iterdir()) == [source]


def test_when_a_rank_dies_the_other_fails_and_publishes_nothing(source, out):
    command = mlxq_command("convert", source, "-o", out, "--method", "gptq")
    with started_ranks([command] * 2) as (first, second):
        while first.poll() is None and not any(out.parent.glob(".out.partial/*/new/*")):
            pass
        second.kill()
        result = finish(first)
    assert result.returncode == 1
    assert "another rank" in result.stderr
    assert "Traceback" not in result.stderr
    assert not out.exists()
    assert out.with_name(".out.partial").exists() == ("is kept" in result.stderr)


@pytest.mark.skipif(sys.platform != "linux", reason="Metal does not survive a fork")
def test_kills_at_random_moments_lose_nothing(source, tmp_path):
    script = Path(__file__).with_name("killer.py")
    result = finish(subprocess.Popen([sys.executable, script, source, tmp_path / "work", "4"]), 600)
    assert result.returncode == 0


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"chat_template": "{% for %}"}, "chat template"),
        ({"chat_template": "{% if add_generation_prompt %}{{ 1 + 'a' }}{% endif %}"}, "template"),
        ({"eos_token": "<|end|>"}, "'<|end|>'"),
    ],
)
@pytest.mark.parametrize("model", [llama, gpt2])
def test_a_fault_that_would_show_only_in_chat_is_warned_of(
    tmp_path, out, listener, model, settings, cause
):
    save(source := tmp_path / "source", model())
    update_json(source / "tokenizer_config.json", **settings)
    mlxq.convert(source, out, method="rtn", listener=listener)
    (warning,) = listener.warnings
    assert cause in warning
    assert str(source) in warning


def test_additional_chat_templates_come_along(source, out):
    (source / "additional_chat_templates").mkdir()
    (source / "additional_chat_templates/tool_use.jinja").write_text("{{ messages }}")
    (source / "chat_template.jinja").write_text("{{ messages[0].content }}")
    mlxq.convert(source, out, calibration_tokens=256)
    assert (out / "additional_chat_templates/tool_use.jinja").read_text() == "{{ messages }}"
