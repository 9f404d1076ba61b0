"""What `mlxq convert --stream` fetches, and takes of disk and memory, from a Hub on loopback."""

import hashlib
import json
import mmap
import multiprocessing
import shutil
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

import mlx.core as mx

from benchmarks.work import Figures, Work, cost_of, source_folder
from tests.support.fake_hub import FakeHub, File

REPO = "them/model"
_SHARD_BYTES = 200 * 10**6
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


def publish(hub: FakeHub, folder: Path) -> None:
    """Serve the weights from the disk."""
    shards = sorted(folder.glob("*.safetensors"))
    repo = hub.put(REPO, {f.name: f.read_bytes() for f in folder.iterdir() if f not in shards})
    for shard in shards:
        with shard.open("rb") as file:
            data = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
            checksum = hashlib.file_digest(file, "sha256").hexdigest()
        hub.large[checksum] = data
        repo.files[shard.name] = File(checksum, len(data))


def bytes_in(folder: Path, pattern: str) -> int:
    total = 0
    with suppress(OSError):  # they come and go
        for file in folder.glob(pattern):
            with suppress(OSError):
                total += 512 * file.stat().st_blocks
    return total


def convert(work: Work, model: str) -> Figures:
    shutil.rmtree(out := work.path(model, "stream"), ignore_errors=True)
    shutil.rmtree(stage := out.with_name(f".{out.name}.partial"), ignore_errors=True)
    with FakeHub() as hub, tempfile.TemporaryDirectory(dir=work.root) as scratch:
        (served := Path(scratch, "served")).mkdir()
        # In a process of its own, as a child's peak memory starts from its parent's.
        with multiprocessing.get_context("spawn").Pool(1) as pool:
            pool.apply(reshard, (source_folder(model), served, _SHARD_BYTES))
        publish(hub, served)
        command = ("mlxq", "convert", REPO, "--stream", "-o", out)
        of_source = with_output = 0
        with ThreadPoolExecutor() as thread:
            run = thread.submit(cost_of, *command, HF_ENDPOINT=hub.url, HF_HOME=f"{scratch}/cache")
            while not run.done():
                of_source = max(of_source, bytes_in(stage, "*/shards/**/*-*"))
                with_output = max(with_output, bytes_in(stage, "**/*"))
                time.sleep(_POLL)
        sizes = {"source": bytes_in(served, "*.safetensors"), "fetched": hub.sent}
        return run.result() | sizes | {"source_on_disk": of_source, "on_disk": with_output}
