"""The time and memory of conversion, beside mlx-lm in the same run.

    python -m benchmarks.scale [--work DIR] [--parts time rtn gptq depth ranks]

Every figure is of a whole command in a new process: wall time, and peak resident memory.
"""

import argparse
import filecmp
import functools
import os
import shutil
import statistics
import subprocess
import sys
import time
from dataclasses import dataclass
from pathlib import Path

from huggingface_hub import snapshot_download

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
LARGER = "HuggingFaceTB/SmolLM2-1.7B-Instruct"
BIN = Path(sys.executable).parent
MLXQ = BIN / "mlxq"
ROUNDS = 3


@dataclass(frozen=True)
class Run:
    seconds: float
    cpu_seconds: float
    peak: int
    out: str

    def __str__(self) -> str:
        return f"{self.seconds:.1f} s ({self.cpu_seconds:.0f} s of CPU), {self.peak / 1e9:.2f} GB"


def run(*command: object) -> Run:
    start = time.perf_counter()
    process = subprocess.Popen(list(map(str, command)), stdout=subprocess.PIPE, text=True)
    out = process.stdout.read()
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        raise SystemExit(f"{command} failed.")
    peak = usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    return Run(time.perf_counter() - start, usage.ru_utime + usage.ru_stime, peak, out)


def convert(source: object, output: Path, *flags: object) -> Run:
    shutil.rmtree(output, ignore_errors=True)
    return run(MLXQ, "convert", source, "-o", output, *flags)


@functools.cache
def smol(hub_id: str = SMOL) -> str:
    return snapshot_download(hub_id, allow_patterns=["model.safetensors", "*.json", "*.txt"])


def stock_convert(output: Path, hub_id: str = SMOL) -> Run:
    shutil.rmtree(output, ignore_errors=True)
    return run(BIN / "mlx_lm.convert", "--hf-path", smol(hub_id), "--mlx-path", output, "-q")


def synthetic(folder: Path, width: int, depth: int) -> Path:
    # In its own process: a child's peak memory starts from its parent's.
    if not folder.exists():
        run(sys.executable, Path(__file__).with_name("synthetic_llama.py"), folder, width, depth)
    return folder


def beside_mlx_lm(work: Path) -> None:
    contenders = {
        "mlx_lm.convert --help": lambda: run(BIN / "mlx_lm.convert", "--help"),
        "mlxq --help": lambda: run(MLXQ, "--help"),
        "mlx_lm.convert -q": lambda: stock_convert(work / "out"),
        "mlxq convert --method rtn": lambda: convert(smol(), work / "out", "--method", "rtn"),
        "mlxq convert": lambda: convert(smol(), work / "out"),
    }
    rounds = [{name: start() for name, start in contenders.items()} for _ in range(ROUNDS)]
    for name in contenders:
        seconds = statistics.median(runs[name].seconds for runs in rounds)
        if name.startswith("mlx_lm"):
            peer = seconds
        peak = rounds[0][name].peak / 1e9
        print(f"{name:<28}{seconds:6.2f} s  {seconds / peer:5.2f} x  {peak:.2f} GB")


def rtn(work: Path) -> None:
    ours, theirs = work / "ours", work / "theirs"
    rounds = [
        (convert(smol(LARGER), ours, "--method", "rtn"), stock_convert(theirs, LARGER))
        for _ in range(ROUNDS)
    ]
    own, peer = (
        sorted(runs, key=lambda r: r.seconds)[ROUNDS // 2] for runs in zip(*rounds, strict=True)
    )
    print(f"{LARGER}, rtn: {own}; mlx-lm: {peer}; {own.seconds / peer.seconds:.2f} x the time")


def gptq(work: Path) -> None:
    peer = statistics.median(stock_convert(work / "out").seconds for _ in range(ROUNDS))
    ours = convert(smol(), work / "gptq", "--method", "gptq")
    print(f"mlxq convert --method gptq: {ours}; {ours.seconds / peer:.1f} x mlx-lm's {peer:.1f} s")


def depth(work: Path) -> None:
    pth = [synthetic(work / f"{layers}-layers", 768, layers) for layers in (3, 30)]
    safetensors = [folder.with_name(f"{folder.name}-safetensors") for folder in pth]
    for source, copy in zip(pth, safetensors, strict=True):
        convert(source, copy, "--no-quantize")
    cases = [
        (".pth", pth, "--method rtn"),
        (".pth", pth, "--method ldlq"),
        ("safetensors", safetensors, "--method ldlq"),
        (".pth", pth, "--method gptq --calibration-tokens 2048"),
    ]
    for kind, sources, flags in cases:
        few, many = (convert(source, work / "out", *flags.split()) for source in sources)
        ratios = (
            f"{many.seconds / few.seconds:.1f} x the time, {many.peak / few.peak:.2f} x the peak"
        )
        print(f"{kind}, {flags}: 3 layers {few}; 30 layers {many}; {ratios}")


def ranks(work: Path) -> None:
    launch = (BIN / "mlx.launch", "-n", 2, "--", sys.executable, "-m", "mlxq")
    one, two = work / "one-rank", work / "two-ranks"
    convert(smol(), one)
    shutil.rmtree(two, ignore_errors=True)
    run(*launch, "convert", smol(), "-o", two)
    same = filecmp.cmp(one / "model.safetensors", two / "model.safetensors", shallow=False)
    print(f"Two ranks on loopback: {'the same' if same else 'DIFFERENT'} weight files")
    generate = ("generate", one, "--prompt", "Describe a lighthouse.", "--temp", 0, "-m", 64)
    texts = {run(*start, *generate).out.strip() for start in ((MLXQ,), launch)}
    print(f"Two ranks on loopback: {'the same' if len(texts) == 1 else 'DIFFERENT'} greedy text")


PARTS = {"time": beside_mlx_lm, "rtn": rtn, "gptq": gptq, "depth": depth, "ranks": ranks}


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--work", type=Path, default=Path("build/scale"), help="keeps the models")
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=list(PARTS))
    args = parser.parse_args()
    args.work.mkdir(parents=True, exist_ok=True)
    sys.stdout.reconfigure(line_buffering=True)
    for part in args.parts:
        PARTS[part](args.work.resolve())


if __name__ == "__main__":
    main()
