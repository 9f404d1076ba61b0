"""Fuzz readers for longer than the tests do: python tests/fuzz/run.py TARGET... --minutes 10

Each *_targets.py here has a dict TARGETS. A name may be a glob; the time is shared among them.
"""

import argparse
import fnmatch
import resource
import runpy
import sys
import tempfile
import time
from pathlib import Path

HERE = Path(__file__).resolve().parent
MEMORY_CAP = 8 * 10**9


def main():
    sys.path.insert(0, str(HERE.parent / "support"))
    sys.modules.setdefault("torch", None)
    from fuzzing import fuzz

    targets = {}
    for file in sorted(HERE.glob("*_targets.py")):
        targets |= runpy.run_path(str(file))["TARGETS"]
    parser = argparse.ArgumentParser(description=__doc__, epilog=", ".join(targets))
    parser.add_argument("targets", nargs="+")
    parser.add_argument("--minutes", type=float, default=10)
    parser.add_argument("--seed", type=int, default=1)
    arguments = parser.parse_args()
    names = [name for glob in arguments.targets for name in fnmatch.filter(targets, glob)]
    if not names:
        parser.error(f"the targets are {', '.join(targets)}")
    if sys.platform == "linux":
        resource.setrlimit(resource.RLIMIT_AS, (MEMORY_CAP, MEMORY_CAP))
    found, seconds = 0, 60 * arguments.minutes / len(names)
    for name in names:
        start = time.process_time()
        with tempfile.TemporaryDirectory(prefix="mlxq-fuzz-") as folder:
            outcome = fuzz(targets[name], Path(folder), arguments.seed, seconds=seconds)
        print(
            f"{name}: {outcome.runs} runs, {outcome.refused} refused, {len(outcome.findings)} "
            f"findings; {seconds:.0f} s, {time.process_time() - start:.0f} s of CPU",
            flush=True,
        )
        for where, (path, data, trace) in outcome.findings.items():
            kept = Path(tempfile.mkdtemp(prefix="mlxq-finding-"), path.name)
            kept.write_bytes(data)
            print(f"--- {where}, with {kept}\n{trace}", flush=True)
        found += len(outcome.findings)
    return int(found > 0)


if __name__ == "__main__":
    sys.exit(main())
