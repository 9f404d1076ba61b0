"""Several --bits in one command."""

import json

import pytest
from converted import weight_bytes
from interrupting import Interrupter, interrupt
from loopback_ranks import run_ranks

import mlxq
from mlxq.conversion.calibration.forward import ForwardSweep
from mlxq.sensitivity.probe import Probe

TEXT = {"calibration_tokens": 512}


def report(folder):
    return json.loads((folder / "mlxq-report.json").read_text())


@pytest.mark.parametrize("method", [None, "gptq"])
def test_each_folder_is_what_its_own_conversion_writes(source, out, tmp_path, method):
    assert mlxq.convert(source, out, bits=[6, 3], method=method, **TEXT) == out
    assert sorted(path.name for path in out.iterdir()) == ["source-3bit", "source-6bit"]
    for bits in (3, 6):
        alone = mlxq.convert(source, tmp_path / str(bits), bits=bits, method=method, **TEXT)
        assert weight_bytes(out / f"source-{bits}bit") == weight_bytes(alone)
        assert report(out / f"source-{bits}bit") == report(alone)


def test_the_text_is_read_once_and_each_card_has_the_table(cli, source, out, monkeypatch):
    passes, run, backward = [], ForwardSweep.run, Probe.backward
    monkeypatch.setattr(ForwardSweep, "run", lambda self: passes.append("on") or run(self))
    monkeypatch.setattr(Probe, "backward", lambda *a: passes.append("back") or backward(*a))
    result = cli("convert", source, "-o", out, "--bits", "4, 8", "--calibration-tokens", 512)
    assert (result.status, passes) == (0, ["on", "back"])
    kls = [f"{report(out / f'source-{bits}bit')['quality']['kl']:.4f}" for bits in (4, 8)]
    for own, other in ((4, 8), (8, 4)):
        card = (out / f"source-{own}bit/README.md").read_text()
        rows = [line for line in card.splitlines() if line.startswith(("| [", f"| **{own}-bit"))]
        assert [row.split(" | ")[3] for row in rows] == kls
        assert f"[{other}-bit](../source-{other}bit)" in card
    assert "plain KL" in result.out


def test_a_stopped_family_resumes_on_two_ranks(source, out, tmp_path):
    interrupt(source, out, 7, bits=(3, 4), **TEXT)
    assert not list(out.glob("source*"))
    results = run_ranks(
        2, "convert", source, "-o", out, "--bits", "3,4", "--calibration-tokens", 512
    )
    assert [(r.returncode, "Resuming: 7 of 32" in r.stderr) for r in results] == [(0, True)] * 2
    whole = mlxq.convert(
        source, tmp_path / "whole", bits=(3, 4), listener=Interrupter(None), **TEXT
    )
    for name in ("source-3bit", "source-4bit"):
        assert weight_bytes(out / name) == weight_bytes(whole / name)


def test_no_member_is_written_if_one_is_in_the_way(cli, source, out):
    flags = ("--method", "rtn", "--bits")
    assert cli("convert", source, "-o", out / "source-8bit", *flags, 8).status == 0
    assert "--force" in cli("convert", source, "-o", out, *flags, "4,8").err
    assert [path.name for path in out.iterdir()] == ["source-8bit"]
    inside = cli("convert", source, "-o", out / "source-8bit", *flags, "4,8", "--force")
    assert (inside.status, "holds a model" in inside.err) == (1, True)
    assert cli("convert", source, "-o", out, *flags, "4,8", "--dry-run").out.count("Would") == 2


@pytest.mark.parametrize("bits", ["4,6", [], [4, 4], [4, 7]])
def test_python_refuses_widths_that_are_not(source, out, bits):
    with pytest.raises(mlxq.MlxqError, match="bits"):
        mlxq.convert(source, out, bits=bits)
