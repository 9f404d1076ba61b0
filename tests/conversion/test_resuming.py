"""Finished layers outlive every failure that a second try could get past."""

import errno
import os
import shutil

import numpy as np
import pytest
from converted import layers, weight_bytes
from interrupting import Interrupter, interrupt
from loopback_ranks import run_ranks
from tiny_checkpoints import DOWN, llama, poke, save, update_json

import mlxq
from mlxq.quantize import ldlq
from mlxq.report.record import read_report

TEXT = {"calibration_tokens": 1024}
GPTQ = {"method": "gptq", **TEXT}


@pytest.mark.parametrize("method", ["ldlq", "gptq", "best"])
@pytest.mark.parametrize("after", [3, 6, 12])
def test_a_stopped_run_resumes_to_the_same_files(source, out, tmp_path, method, after):
    interrupt(source, out, after, method=method, **TEXT)
    assert not out.exists()
    mlxq.convert(source, out, listener=(second := Interrupter(None)), method=method, **TEXT)
    assert second.notes == [f"Resuming: {after} of 16 layers are done."]
    assert second.quantized == 16 - after
    whole = mlxq.convert(source, tmp_path / "whole", method=method, **TEXT)
    assert weight_bytes(out) == weight_bytes(whole)
    assert layers(out) == layers(whole)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["out", "source", "whole"]


def test_two_ranks_resume_together(source, out, tmp_path):
    interrupt(source, out, 6, **GPTQ)
    flags = ("--method", "gptq", "--calibration-tokens", 1024)
    results = run_ranks(2, "convert", source, "-o", out, *flags)
    assert [(r.returncode, "Resuming: 6 of 16" in r.stderr) for r in results] == [(0, True)] * 2
    assert weight_bytes(out) == weight_bytes(mlxq.convert(source, tmp_path / "whole", **GPTQ))


@pytest.mark.parametrize("change", ["source", "same size and time", "config", "lost weights"])
def test_work_that_no_longer_holds_is_done_again(source, out, change):
    interrupt(source, out, 6, **GPTQ)
    if change == "source":
        (source / "model.safetensors").touch()
    elif change == "same size and time":
        before = (file := source / "model.safetensors").stat()
        file.write_bytes(file.read_bytes()[:-64] + bytes(64))
        os.utime(file, ns=(before.st_atime_ns, before.st_mtime_ns))
    elif change == "config":  # in a key that the output's config leaves out
        update_json(source / "config.json", _name_or_path="another")
    else:
        next(out.parent.glob(".out.partial/*/new/model.safetensors")).write_bytes(b"")
    mlxq.convert(source, out, listener=(second := Interrupter(None)), **GPTQ)
    assert second.quantized == 16


@pytest.mark.parametrize("other", [{"bits": 5, **GPTQ}, {"method": "rtn"}])
def test_a_run_with_other_flags_leaves_the_work_alone(source, out, other):
    interrupt(source, out, 6, **GPTQ)
    (work,) = out.with_name(".out.partial").glob("job-*")
    mlxq.convert(source, out, listener=(second := Interrupter(None)), **other)
    assert second.quantized == 16
    assert f"{work} keeps the work of a run with other flags" in second.warnings[0]
    mlxq.convert(source, out, listener=(third := Interrupter(None)), force=True, **GPTQ)
    assert third.quantized == 10
    assert sorted(path.name for path in out.parent.iterdir()) == ["out", "source"]


def test_a_source_that_goes_away_keeps_the_work(source, out, tmp_path):
    class Unplugger(Interrupter):
        def progress(self, task, done, total):
            if (task, done) == ("Quantizing", 5):
                source.rename(tmp_path / "away")

    with pytest.raises(mlxq.MlxqError, match="cannot be read"):
        mlxq.convert(source, out, listener=(first := Unplugger(None)), **TEXT)
    assert "(5 finished layers). Run the same command to resume, or delete" in first.warnings[0]
    shutil.move(tmp_path / "away", source)
    mlxq.convert(source, out, listener=(second := Interrupter(None)), **TEXT)
    assert second.quantized == 11


@pytest.mark.parametrize(
    ("error", "words"),
    [
        (OSError(errno.ENOSPC, "No space left on device"), "No space left"),
        (RuntimeError("[METAL] Command buffer execution failed"), "MLX failed"),
        (MemoryError(), "out of memory"),
    ],
)
def test_a_late_fault_keeps_the_work(source, out, monkeypatch, listener, error, words):
    def fail(*_):
        raise error

    with monkeypatch.context() as patch:
        patch.setattr("mlxq.conversion.convert.write_report", fail)
        with pytest.raises(mlxq.MlxqError, match=words):
            mlxq.convert(source, out, listener=listener, **TEXT)
    mlxq.convert(source, out, listener=(second := Interrupter(None)), **TEXT)
    assert second.quantized == 0


@pytest.mark.parametrize(
    ("error", "words"),
    [(RuntimeError("[metal::malloc] Over the limit"), "MLX failed"), (KeyError(), "mlxq failed")],
)
def test_a_failed_scoring_is_a_warning(cli, source, out, monkeypatch, error, words):
    def fail(*_):
        raise error

    monkeypatch.setattr("mlxq.evaluation.scoring.score_tokens", fail)
    result = cli("convert", source, "-o", out)
    assert result.status == 0
    assert result.err.startswith(f"warning: The model is written, but not scored. {words}")
    assert read_report(out).quality is None
    assert mlxq.generate(mlxq.load(out), "a", max_tokens=3, temp=0) == "bcd"


def test_a_source_that_is_refused_late_leaves_nothing(tmp_path, out):
    save(source := tmp_path / "source", poke(llama(), DOWN, (0, 0), np.nan), "BF16")
    with pytest.raises(mlxq.MlxqError, match="NaN"):
        mlxq.convert(source, out, **GPTQ)
    assert list(tmp_path.iterdir()) == [source]


def test_a_file_that_has_left_the_source_is_not_published(source, out):
    (source / "LICENSE").write_text("Withdrawn.")
    interrupt(source, out, 6, **TEXT)
    (source / "LICENSE").unlink()
    mlxq.convert(source, out, listener=(second := Interrupter(None)), **TEXT)
    assert (second.quantized, (out / "LICENSE").exists()) == (10, False)


def test_a_fault_of_the_solver_keeps_the_work(source, out, monkeypatch):
    def round_groups(*arguments, own=ldlq.round_groups):
        found = own(*arguments)
        found.scales[0] *= np.nan if first.quantized == 10 else 1
        return found

    monkeypatch.setattr(ldlq, "round_groups", round_groups)
    with pytest.raises(mlxq.MlxqError, match="NaN or infinite weights once quantized"):
        mlxq.convert(source, out, listener=(first := Interrupter(None)), **TEXT)
    assert "(10 finished layers)" in first.warnings[0]
