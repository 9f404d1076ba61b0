"""Whether the report's blame and advice come true.

    python -m benchmarks.quality.advice SOURCE WORK [FLAG...]

Converts SOURCE, then again with 8 bits for the layer blamed first, and again as the first advice
says. The flags go to the first conversion, and from its report to the others.
"""

import shlex
import sys
from pathlib import Path

from mlxq.cli.app import run
from mlxq.report.advice import advice_for
from mlxq.report.record import Report, read_report
from mlxq.report.stored import command_of
from mlxq.report.verdict import worst_first


def converted(words: list[str], folder: Path) -> tuple[Report, float]:
    if not folder.exists() and run([*words, "-o", str(folder)]):
        raise SystemExit(1)
    report = read_report(folder)
    assert report.quality is not None
    return report, report.quality.kl


def main(source: str, work: Path, flags: list[str]) -> None:
    words = ["convert", source, "--uniform", *flags]
    report, kl = converted(words, work / "first")
    blamed, advice = worst_first(report)[0], advice_for(report, command_of(report, None, source))[0]
    _, eased = converted([*words, "--layer", f"{blamed.name}=8"], work / "blamed")
    advised, found = converted(shlex.split(advice.command)[1:-2], work / "advised")
    print(f"\n{source} by {report.method}: KL {kl:.4f}")
    print(f"{blamed.name}: said {blamed.kl:.4f}, saved {kl - eased:.4f}")
    print(f"{advice.command}\n  said KL {advice.kl:.4f}, found {found:.4f}")
    print(f"  said {advice.bytes:,} bytes, found {advised.bytes_after:,}")


if __name__ == "__main__":
    main(sys.argv[1], Path(sys.argv[2]), sys.argv[3:])
