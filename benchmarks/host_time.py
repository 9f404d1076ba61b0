"""What a conversion on a GPU leaves to the main thread, in nanoseconds for each weight.

    python -m benchmarks.host_time SOURCE OUT [FLAGS...]

It takes the GPU's branch on MLX's CPU device. The time of MLX's own threads and of the threaded C
is not counted. MLX's Linux wheel has no fast BLAS, so NumPy does its products, on another thread.
"""

import json
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import mlx.core as mx
import numpy as np

import mlxq.api
from mlxq.cli import app, console


def take_gpu_branch() -> None:
    for name, module in list(sys.modules.items()):
        if name.startswith("mlxq.") and "on_cpu" in vars(module):
            module.on_cpu = lambda: False
    device, own = ThreadPoolExecutor(1), mx.array.__matmul__

    def multiply(a: mx.array, b: mx.array) -> mx.array:
        if not a.ndim == b.ndim == 2:
            return own(a, b)
        mx.eval(a, b, result := mx.empty((len(a), b.shape[1])))
        device.submit(np.matmul, np.asarray(a), np.asarray(b), out=np.asarray(result)).result()
        return result

    mx.array.__matmul__ = multiply


def main() -> None:
    source, out, *flags = sys.argv[1:]
    started = []

    def progress(listener: object, task: str, done: int, total: int) -> None:
        started.append(time.thread_time())  # the first comes after the imports

    take_gpu_branch()
    console.ConsoleListener.progress = progress
    if status := app.run(["convert", source, "-o", out, *flags]):
        sys.exit(status)
    weights = json.loads(Path(out, "mlxq-report.json").read_text())["parameters"]
    seconds = time.thread_time() - started[0]
    print(f"mlxq {mlxq.__version__}: {1e9 * seconds / weights:.1f} ns a weight on the main thread")


if __name__ == "__main__":
    main()
