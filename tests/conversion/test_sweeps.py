"""Three sweeps: a block is read in its own turn, and each sweep resumes."""

from collections import Counter
from dataclasses import replace
from itertools import groupby

import pytest
from converted import layers, weight_bytes
from interrupting import Interrupter

import mlxq
from mlxq.conversion import job
from mlxq.conversion.calibration.saved import SavedStatistics
from mlxq.models.layer_names import block_number
from mlxq.network.gradients import BackwardPass

TEXT = {"calibration_tokens": 1024}


@pytest.mark.parametrize("options", [{}, {"bpw": 5}, {"bits": 3, "uniform": True}])
def test_a_block_is_read_in_three_turns(source, out, monkeypatch, options):
    reads, build = [], job.build_network

    def counted(name, tensor):
        def read(rows):
            reads.append((name, rows.indices(tensor.shape[0])))
            return tensor.read(rows)

        return replace(tensor, read=read) if "proj" in name else tensor

    def build_counted(*arguments):
        network = build(*arguments)
        return replace(network, weights={n: counted(n, t) for n, t in network.weights.items()})

    monkeypatch.setattr(job, "build_network", build_counted)
    # As at 8B: a matrix is several chunks, and the backward pass several batches.
    monkeypatch.setattr("mlxq.tensors.chunks.CHUNK_WEIGHTS", 2**13)
    monkeypatch.setattr("mlxq.sensitivity.probe._MOST_TOKENS", 256)
    mlxq.convert(source, out, **options, **TEXT)
    turns = [block for block, _ in groupby(block_number(name) for name, _ in reads)]
    assert turns == [0, 1, 0, 1]  # forward, back and forward; the ends' turns run together
    rows = Counter()
    for name, (start, stop, _) in reads:
        rows[name] += stop - start
    shapes = {f"{name}.weight": layer["shape"] for name, layer in layers(out).items()}
    assert len(rows) == 14
    assert max(count / shapes[name][0] for name, count in rows.items()) <= 5


class Stopper(Interrupter):
    def progress(self, task, done, total):
        if (task, done) == self.after:
            raise KeyboardInterrupt


def counting(monkeypatch, owner, name):
    calls, own = [], getattr(owner, name)
    monkeypatch.setattr(owner, name, lambda *a: calls.append(1) or own(*a))
    return calls


@pytest.mark.parametrize("method", ["ldlq", "best"])
def test_a_stop_in_each_sweep_resumes_to_the_same_files(source, out, tmp_path, monkeypatch, method):
    saves = counting(monkeypatch, SavedStatistics, "take")
    steps = counting(monkeypatch, BackwardPass, "carry")
    whole = mlxq.convert(source, tmp_path / "whole", method=method, **TEXT)
    once = len(saves), len(steps)
    for stop in [("Calibrating", 2), ("Weighing each layer", 2), ("Quantizing", 3)]:
        with pytest.raises(KeyboardInterrupt):
            mlxq.convert(source, out, listener=(stopped := Stopper(stop)), method=method, **TEXT)
        assert "Run the same command to resume" in stopped.warnings[0]
    mlxq.convert(source, out, method=method, **TEXT)
    assert (len(saves), len(steps)) == (2 * once[0], 2 * once[1])  # nothing was done twice
    assert weight_bytes(out) == weight_bytes(whole)
    assert layers(out) == layers(whole)


def test_measurements_that_a_power_cut_damaged_are_made_again(source, out, tmp_path):
    with pytest.raises(KeyboardInterrupt):
        mlxq.convert(source, out, listener=Stopper(("Quantizing", 3)), **TEXT)
    for file in sorted(tmp_path.glob(".out.partial/*/measured/*"))[1::2]:
        file.write_bytes(file.read_bytes()[:200].ljust(file.stat().st_size, b"\0"))
    whole = mlxq.convert(source, tmp_path / "whole", **TEXT)
    assert weight_bytes(mlxq.convert(source, out, **TEXT)) == weight_bytes(whole)


def test_one_member_does_not_take_up_its_family_s_measurements(source, out):
    options = {"uniform": True, **TEXT}
    with pytest.raises(KeyboardInterrupt):
        mlxq.convert(source, out, bits=(3, 4), listener=Stopper(("Quantizing", 1)), **options)
    alone = mlxq.convert(source, out / "source-3bit", bits=3, listener=Stopper(None), **options)
    assert all(layer["kl"] is not None for layer in layers(alone).values())


def test_a_fault_in_the_backward_sweep_leaves_a_uniform_model(source, out, listener, monkeypatch):
    monkeypatch.setattr(BackwardPass, "carry", None)
    mlxq.convert(source, out, listener=listener, **TEXT)
    assert {layer["bits"] for layer in layers(out).values()} == {4}
    assert "all layers get the same bits. mlxq failed with TypeError" in listener.warnings[0]
