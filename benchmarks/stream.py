"""What `mlxq convert --stream` fetches, and takes of disk and memory, from a Hub on loopback.

    python -m benchmarks.stream SOURCE OUT [--shard-size 200MB] [--stops 10]

SOURCE is a folder of safetensors. All that the conversion writes goes on OUT's disk. With --stops,
OUT is then made again, through so many kills and cut connections, and must have the same bytes.
"""

import argparse
import filecmp
import hashlib
import json
import mmap
import multiprocessing
import os
import random
import signal
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import mlx.core as mx

from mlxq.formatting.sizes import format_size, parse_size
from tests.support.fake_hub import FakeHub, File

REPO = "them/model"
_POLL = 0.05  # seconds


def reshard(source: Path, folder: Path, size: int) -> None:
    """Write the weights in shards, with the blocks in order, as transformers does."""
    tensors = {k: v for file in source.glob("*.safetensors") for k, v in mx.load(str(file)).items()}
    shards: list[dict[str, mx.array]] = [{}]
    for name in sorted(tensors, key=lambda n: [part.zfill(9) for part in n.split(".")]):
        if sum(each.nbytes for each in shards[-1].values()) + tensors[name].nbytes > size:
            shards.append({})
        shards[-1][name] = tensors.pop(name)
    places = {}
    for number, shard in enumerate(shards := list(filter(None, shards)), 1):
        file = f"model-{number:05d}-of-{len(shards):05d}.safetensors"
        mx.save_safetensors(str(folder / file), shard)
        places |= dict.fromkeys(shard, file)
        shard.clear()
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": places}))
    for file in source.iterdir():
        if file.is_file() and ".safetensors" not in file.name:
            (folder / file.name).symlink_to(file.resolve())


def publish(hub: FakeHub, folder: Path) -> int:
    """Serve the weights from the disk, and return the bytes of the largest shard."""
    shards = sorted(folder.glob("*.safetensors"))
    repo = hub.put(REPO, {f.name: f.read_bytes() for f in folder.iterdir() if f not in shards})
    for shard in shards:
        with shard.open("rb") as file:
            data = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
            checksum = hashlib.file_digest(file, "sha256").hexdigest()
        hub.large[checksum] = data
        repo.files[shard.name] = File(checksum, len(data))
    return max(shard.stat().st_size for shard in shards)


def bytes_in(folder: Path, pattern: str) -> int:
    total = 0
    with suppress(OSError):  # they come and go
        for file in folder.glob(pattern):
            with suppress(OSError):
                total += 512 * file.stat().st_blocks
    return total


def start(hub: FakeHub, out: Path) -> subprocess.Popen[bytes]:
    disk = out.parent.absolute()
    settings = {"HF_ENDPOINT": hub.url, "HF_HOME": str(disk / "hub-cache"), "TMPDIR": str(disk)}
    command = [sys.executable, "-m", "mlxq", "convert", REPO, "--stream", "-o", str(out)]
    return subprocess.Popen(command, env=os.environ | settings)


def measure(hub: FakeHub, out: Path, shard: int) -> None:
    stage = out.with_name(f".{out.name}.partial")
    process, of_source, in_all = start(hub, out), 0, 0
    while not (ended := os.wait4(process.pid, os.WNOHANG))[0]:
        of_source = max(of_source, bytes_in(stage, "*/shards/**/*-*"))
        in_all = max(in_all, bytes_in(stage, "**/*"))
        time.sleep(_POLL)
    if ended[1]:
        raise SystemExit("The conversion failed.")
    fetched = [name for name in hub.repos[REPO].files if hub.count(f"GET .*/{name}$")]
    usage, size = ended[2], sum(hub.repos[REPO].files[name].size for name in fetched)
    print(f"Fetched {hub.sent:,} bytes, of files that have {size:,}.")
    print(
        f"On the disk: {format_size(of_source)} of the source, or {of_source / shard:.1f} shards;"
    )
    print(
        f"{format_size(in_all)} with the output. CPU time {usage.ru_utime + usage.ru_stime:.0f} s."
    )
    print(
        f"Peak memory {format_size(usage.ru_maxrss * (1 if sys.platform == 'darwin' else 1024))}."
    )


def stop_often(hub: FakeHub, out: Path, stops: int) -> None:
    """Kill a run at random layers, and each time cut the connections of the next."""
    again, chance = out.with_name(f"{out.name}-again"), random.Random(0)
    stage = again.with_name(f".{again.name}.partial")
    layers = len(json.loads((out / "mlxq-report.json").read_text())["layers"])
    for layer in sorted(chance.sample(range(1, layers * 9 // 10), stops)):
        process = start(hub, again)
        while sum(file.read_bytes().count(b"\n") for file in stage.glob("*/journal")) < layer:
            if process.poll() is not None:
                raise SystemExit("The conversion ended before it was stopped.")
            time.sleep(_POLL)
        hub.fail("GET .*safetensors$", damage="cut")
        time.sleep(chance.uniform(0, 0.5))
        process.send_signal(signal.SIGKILL)
        process.wait()
    if start(hub, again).wait():
        raise SystemExit("The conversion failed.")
    names = [file.name for file in out.iterdir() if file.suffix != ".md"]
    if different := [name for name in names if not filecmp.cmp(out / name, again / name, False)]:
        raise SystemExit(f"After {stops} stops these differ: {different}")
    print(f"After {stops} kills and {stops} cuts, the files are the same.")


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("source", type=Path)
    parser.add_argument("out", type=Path)
    parser.add_argument("--shard-size", type=parse_size, help="or else the source's own shards")
    parser.add_argument("--stops", type=int, default=0)
    args = parser.parse_args()
    with FakeHub() as hub, tempfile.TemporaryDirectory() as work:
        served = args.source
        if args.shard_size:
            (served := Path(work, "served")).mkdir()
            # In a process of its own, as a child's peak memory starts from its parent's.
            with multiprocessing.get_context("spawn").Pool(1) as pool:
                pool.apply(reshard, (args.source, served, args.shard_size))
        measure(hub, args.out, publish(hub, served))
        if args.stops:
            stop_often(hub, args.out, args.stops)


if __name__ == "__main__":
    main()
