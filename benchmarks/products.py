"""A conversion's CPU time, beside that of its large products alone at this machine's BLAS rate.

    OMP_NUM_THREADS=1 python -m benchmarks.products SOURCE -o FOLDER [flags of mlxq convert]

The products are those that a GPU would take, less attention.
"""

import math
import sys
import time

import numpy as np

from mlxq import device
from mlxq.cli import app
from mlxq.cpu import matmul

operations = []


def count_products() -> None:
    """Call this before the modules that multiply are imported."""
    in_mlx, in_numpy = matmul.matmul, device.product

    def counted_in_mlx(a, b, **keywords):
        if (result := in_mlx(a, b, **keywords)) is not None:
            operations.append(2 * result.size * a.shape[-1])
        return result

    def counted_in_numpy(a, b):
        operations.append(2 * a.size * b.shape[1])
        return in_numpy(a, b)

    matmul.matmul, device.product = counted_in_mlx, counted_in_numpy


def blas_rate() -> float:
    """Return the most operations in a second of CPU time, over a few square products."""
    a, b, out = np.ones((3, 2048, 2048), np.float32)
    least = math.inf
    for _ in range(8):
        start = time.process_time()
        np.matmul(a, b.T, out=out)
        least = min(least, time.process_time() - start)
    return 2 * len(a) ** 3 / least


if __name__ == "__main__":
    count_products()
    sys.argv.insert(1, "convert")
    try:
        app.main()
    finally:
        seconds, total, rate = time.process_time(), sum(operations), blas_rate()
        print(
            f"{seconds:.0f} s of CPU; {total / 1e12:.2f} TFLOP of products, which take "
            f"{total / rate:.0f} s at {rate / 1e9:.0f} GFLOP/s; {seconds * rate / total:.2f} x"
        )
