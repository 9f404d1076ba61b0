"""How long a method with feedback will take: its arithmetic, at this machine's measured speed."""

import math
import time
from collections import Counter
from collections.abc import Callable

import mlx.core as mx
import numpy as np

from mlxq.conversion.fisher import backward_batches
from mlxq.conversion.job import Job
from mlxq.conversion.recipe import DEFAULT
from mlxq.device import full_precision, product
from mlxq.network.layers import Call
from mlxq.quantize.search import search
from mlxq.quantize.yaqa import BAND

_PASSES = 2.7  # of the text: through the source, and through the quantized layers in stages
_OVERHEAD = 1.3  # for all that is no large product
_SEARCHES = 16  # the column loops take as long as this many searches


@full_precision()
def seconds_for(job: Job) -> float:
    """Return a rough time for the job's language model, fitted to runs on a CPU."""
    square = np.random.default_rng(0).standard_normal((1536, 1536), np.float32)
    per_operation = _timed(lambda: product(square, square.T.copy())) / (2 * len(square) ** 3)
    per_weight = _timed(lambda: search(square, None, DEFAULT, "float16")) / square.size
    loops = _SEARCHES * job.plan.parameters * per_weight
    return _OVERHEAD * _operations(job) * per_operation + loops


def _timed(work: Callable[[], object]) -> float:
    times = []
    for _ in range(2):  # the first wakes the device
        start = time.perf_counter()
        work()
        times.append(time.perf_counter() - start)
    return min(times)


def _operations(job: Job) -> float:
    assert job.windows is not None
    streamed, wiring, tokens = job.streamed, job.streamed.wiring, job.windows.size
    uses = Counter[str]()  # rows for each token, in all experts or heads

    def count(call: Call) -> mx.array:
        if call.role != "embedding":
            uses[call.layer.name] += math.prod(call.inputs.shape[:-1])
        return call.zeros()

    streamed.forward(np.zeros((1, 1), np.int32), count)
    backward = 0
    if job.request.recipe.method.gradients:
        backward = sum(batch.size for batch in backward_batches(streamed, job.windows))
    total = 0.0
    for name in [*uses, *filter(None, [streamed.head])]:
        *matrices, rows, columns = streamed.layers[name].shape
        used, stack = uses[name] or 1, math.prod(matrices)
        passes = 2 * backward if name == streamed.head else _PASSES * tokens + 3 * backward
        total += 2 * passes * used * rows * columns + 2 * backward * rows * min(rows, BAND)
        total += 8 * stack * rows * columns**2  # the refit, the feedback and the sweeps
        if name not in wiring.shares_inputs:  # the moments, and a factor for each damping
            target = rows if name in wiring.streams else columns
            total += tokens * used * columns * (columns + 2 * target) + 2 * stack * columns**3
    return total
