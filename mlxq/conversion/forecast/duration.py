"""How long a conversion will take: its counted work, at rates that are measured on this machine."""

import math
import time
from collections.abc import Callable, Mapping
from functools import cache
from pathlib import Path

import mlx.core as mx
import numpy as np

from mlxq.conversion.calibration.splits import FIRST_TOKENS
from mlxq.conversion.recipe import DEFAULT
from mlxq.device import full_precision, product
from mlxq.evaluation.quality import SCORED_TOKENS
from mlxq.network.logits import log_probabilities
from mlxq.network.products import expert_products
from mlxq.network.streaming import StreamedNetwork
from mlxq.quantize.error_feedback import quantize_with_feedback
from mlxq.quantize.gptq import DAMPINGS, SWEEPS
from mlxq.quantize.hessian import Hessian
from mlxq.quantize.imatrix import search
from mlxq.quantize.ldlq import RANK, HessianInputs, LowRankHessian
from mlxq.quantize.methods import IMATRIX, Method
from mlxq.quantize.yaqa import band_for
from mlxq.report.layer_stats import LayerMeter
from mlxq.sensitivity.costs import SAMPLE_EXPERTS, SAMPLE_ROWS
from mlxq.tensors.checkpoint import LazyTensor

_SIDE = 1024  # of the matrix on which the rates are measured
_HANDLINGS = 8  # of a value between two products: gathered, joined, scaled, summed, saved
_EXPERTS = 4  # each gets few rows, and its product is the slower for it
_TRIED_FORMATS, _TRIED_GROUPS = 8, 3


@full_precision()
def seconds_for(
    streamed: StreamedNetwork, method: Method, tokens: int, probed: int, mixed: bool, folders: int
) -> float:
    """Return a rough time for a language model, less that of a download."""
    work = dict(_work(streamed, method, tokens, probed, mixed))
    # The folders of a family share their calibration, unless each follows its own layers.
    for kind in work if method.sequential else ("round", "search", "ldlq", "store"):
        work[kind] *= folders
    return sum(amount * _rates()[kind] for kind, amount in work.items())


def _work(
    streamed: StreamedNetwork, method: Method, tokens: int, probed: int, mixed: bool
) -> Mapping[str, float]:
    """Count the operations of products, and the weights that each other kind of work takes."""
    work, wiring = dict.fromkeys(_rates(), 0.0), streamed.wiring
    first = min(tokens, FIRST_TOKENS)
    low_rank = "search" if method is IMATRIX else "ldlq"
    for name, layer in streamed.layers.items():
        *matrices, rows, columns = layer.shape
        stack, used = math.prod(matrices), wiring.uses.get(name, 0)
        size = stack * rows * columns
        work["round"] += size
        if not (method.tokens and used):
            work["read"] += size
            work["search"] += size if method.tokens else 0
            continue
        work["round"] += 2 * size  # plain rounding, and the written model, are scored
        work["read"] += 8 * size
        work["store"] += size
        # The held-out text takes three passes. The backward sweep runs each block again.
        passes = 4 * SCORED_TOKENS + 2 * probed
        if name != streamed.head:
            passes = 3 * SCORED_TOKENS + 3 * probed + (tokens if not method.sequential else first)
        tried = bool(probed) * SAMPLE_ROWS * (SAMPLE_EXPERTS // 2 if matrices else 1)
        work[low_rank] += tried * (_TRIED_FORMATS if mixed else 1) * columns
        is_first = name not in wiring.shares_inputs
        if is_first and method is not IMATRIX:
            seen = (first if method.sequential else tokens) * used
            work["hessian"] += (seen + stack * _SIDE) * columns * min(1, seen / stack / 4 / RANK)
            work["factor"] += (stack + tried / SAMPLE_ROWS * _TRIED_GROUPS) * columns
        if method.sequential:
            passes += 0 if name == streamed.head else tokens * (2 if not is_first else 3)
            work["feedback"] += size + stack * len(DAMPINGS) * 64 * columns / 2
            work["product"] += 8 * size * columns  # the refit, the feedback and the sweeps
            if is_first:  # the moments, and a factor for each damping
                target = rows if name in wiring.streams else columns
                work["product"] += tokens * used * columns * (columns + 2 * target)
                work["product"] += stack * (len(DAMPINGS) + 1) * columns**3 / 3
        else:
            work[low_rank] += size
        if method.across_rows and name != streamed.head:
            work["product"] += 2 * probed * used * rows * min(rows, band_for(probed))
        work["routed" if matrices else "product"] += 2 * passes * used * rows * columns
        work["activation"] += _HANDLINGS * passes * used * (rows + columns)
        work["logit"] += passes * rows if name == streamed.head else 0
    return work


@cache
def _rates() -> dict[str, float]:
    """Return the seconds that a unit of each kind of work takes."""
    square = np.random.default_rng(0).standard_normal((_SIDE, _SIDE), np.float32)
    stored, ones = mx.array(square).astype(mx.bfloat16), np.ones(_SIDE, np.float32)
    inputs = HessianInputs(lambda: [square], _SIDE, ones, square[:1])
    low_rank, full = LowRankHessian.of(inputs), Hessian.of(square.T @ square, _SIDE * ones)
    assert low_rank and full
    other, values, routes = square.copy(), mx.array(square), mx.arange(_SIDE) % _EXPERTS
    found = search(square, ones, DEFAULT, "float16")
    source = LazyTensor(values.shape, values.dtype, values.__getitem__, Path())
    experts = source.holding(mx.stack([stored[: _SIDE // 2]] * _EXPERTS))

    def store() -> None:
        parts = DEFAULT.parts_of(DEFAULT.table(found), mx.float16)
        LayerMeter("", source).add(square, DEFAULT.dense(parts))

    def factor() -> None:
        LowRankHessian(*low_rank.arrays).quantize(square[:1], DEFAULT, "float16")

    kinds: dict[str, tuple[Callable[[], object], int]] = {
        "product": (lambda: product(square, other), 2 * _SIDE**3),
        "read": (lambda: mx.eval(stored.astype(mx.float32)), square.size),
        "round": (lambda: mx.eval(DEFAULT.decode(*DEFAULT.encode(stored))), square.size),
        "routed": (
            lambda: mx.eval(expert_products(values[:, None], experts, routes)),
            _SIDE**3,
        ),
        "activation": (lambda: mx.eval(values[routes] * values), square.size),
        "logit": (lambda: np.exp(log_probabilities(square)), square.size),
        "store": (store, square.size),
        "factor": (factor, _SIDE),
        "search": (lambda: search(square, ones, DEFAULT, "float16"), square.size),
        "hessian": (lambda: LowRankHessian.of(inputs), 2 * square.size),
        "ldlq": (lambda: low_rank.quantize(square, DEFAULT, "float16"), square.size),
        "feedback": (
            lambda: quantize_with_feedback(square, full, DEFAULT, "float16", SWEEPS),
            square.size,
        ),
    }
    return {kind: _timed(work) / amount for kind, (work, amount) in kinds.items()}


def _timed(work: Callable[[], object]) -> float:
    times = []
    for _ in range(3):  # the first wakes the device
        start = time.perf_counter()
        work()
        times.append(time.perf_counter() - start)
    return min(times)
