import os
import subprocess
import sys

import pytest

import mlxq


class Follower(mlxq.Listener):
    def __init__(self):
        self.steps = []

    def overall(self, step, done):
        self.steps.append((step, done))


@pytest.mark.parametrize(
    ("options", "later"),
    [
        ({}, ["Calibrating", "Weighing each layer", "Quantizing", "Scoring"]),
        ({"method": "rtn"}, ["Quantizing"]),
    ],
)
def test_one_count_runs_through_the_numbered_steps(source, out, options, later):
    mlxq.convert(source, out, listener=(follower := Follower()), **options)
    titles, done = zip(*follower.steps, strict=True)
    names = ["Reading the source", *later]
    numbered = [f"Step {n} of {len(names)}: {name}" for n, name in enumerate(names, 1)]
    assert list(dict.fromkeys(titles)) == numbered
    assert list(done) == sorted(done)
    assert (done[0], done[-1]) == (0, pytest.approx(1))


def test_the_first_step_shows_before_the_slow_imports(source, out):
    script = """if True:
        import sys
        from mlxq.cli import app, console
        slow = {"mlx_lm", "transformers", "scipy"}
        console.ConsoleListener.overall = lambda *_: sys.exit(7 + len(slow & set(sys.modules)))
        app.main()"""
    assert subprocess.run([sys.executable, "-c", script, "convert", source]).returncode == 7


def test_a_mac_is_kept_awake_until_the_run_ends(source, out, tmp_path, monkeypatch):
    started, popen = [], subprocess.Popen

    def start(command):
        started.append((command, popen(["sleep", "600"])))
        return started[-1][1]

    class Watcher(mlxq.Listener):
        def progress(self, task, done, total):
            assert started[0][1].poll() is None

    monkeypatch.setattr("mlxq.conversion.awake.platform.system", lambda: "Darwin")
    monkeypatch.setattr("mlxq.conversion.awake.Popen", start)
    mlxq.convert(source, out, method="rtn", listener=Watcher())
    ((command, process),) = started
    assert command == ["/usr/bin/caffeinate", "-i", "-w", str(os.getpid())]
    assert process.poll() is not None
