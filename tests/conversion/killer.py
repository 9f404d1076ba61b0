"""Stop conversions at random moments, and check that nothing is lost.

    python killer.py SOURCE WORK COUNT

Each run is forked from this process, so every stop falls in the work and none in the imports.
"""

import os
import random
import signal
import sys
import time
from pathlib import Path

sys.modules["torch"] = None

import mlx_lm.models.llama  # noqa: E402, F401

import mlxq.conversion.convert  # noqa: E402, F401
from mlxq.cli.app import run  # noqa: E402


def contents(folder):
    return {str(f.relative_to(folder)): f.read_bytes() for f in folder.rglob("*") if f.is_file()}


def start(arguments):
    if pid := os.fork():
        return pid
    os.dup2(os.open(os.devnull, os.O_WRONLY), 1)
    try:
        os._exit(run(arguments))
    finally:
        os._exit(130)


def wait_for_staging(pid, work):
    while not any(work.glob(".*")):
        if os.waitid(os.P_PID, pid, os.WEXITED | os.WNOHANG | os.WNOWAIT):
            raise SystemExit("The conversion ended before it wrote anything.")
        time.sleep(0.001)


def main(source, work, count):
    out, original, chance = work / "out", contents(source), random.Random(0)
    work.mkdir()
    command = ["convert", str(source), "-o", str(out), "--force", "--calibration-tokens", "512"]
    recipes = [command, [*command, "--method", "gptq", "--bits", "3"]]
    whole, seconds, stopped, turn = [], [], 0, 0
    for recipe in recipes:
        wait_for_staging(pid := start(recipe), work)
        began = time.monotonic()
        assert os.waitpid(pid, 0)[1] == 0
        seconds.append(time.monotonic() - began)
        whole.append(contents(out))
    while stopped < count:  # a run may end before its signal comes
        new = (turn := turn + 1) % 2
        wait_for_staging(pid := start(recipes[new]), work)
        time.sleep(chance.uniform(0, seconds[new]))
        os.kill(pid, chance.choice([signal.SIGKILL, signal.SIGKILL, signal.SIGTERM, signal.SIGINT]))
        stopped += os.waitpid(pid, 0)[1] != 0
        assert contents(source) == original
        # Between its two renames, the old model is aside, and the next run puts it back.
        assert contents(out if out.exists() else work / ".out.partial/old") in whole
        assert os.waitpid(start(recipes[new]), 0)[1] == 0
        assert contents(out) == whole[new]
        assert list(work.iterdir()) == [out]
    print(f"{stopped} of {turn} runs were stopped before their end; nothing was lost.")


if __name__ == "__main__":
    main(Path(sys.argv[1]), Path(sys.argv[2]), int(sys.argv[3]))
