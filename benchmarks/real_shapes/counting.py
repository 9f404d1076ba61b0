"""Run `mlxq convert`, and count the operations that a GPU would take and those left to the CPU.

    python counting.py BLOCKS convert SOURCE ...

SOURCE has one block, whose count is taken BLOCKS times. The last line is the CPU's share.
Attention, which is the GPU's, is not counted.
"""

import sys
from collections import Counter
from collections.abc import Callable
from typing import Any

import scipy.linalg

from mlxq import device
from mlxq.cli import app, console
from mlxq.quantize import native

_SEARCH = 11  # operations for each weight and each grid that is tried
_BESIDE_A_LOOP = 40  # for each weight: the gathers, copies and sums around a column loop

operations: Counter[tuple[str, str]] = Counter()
phase = ["table"]


def count(owner: Any, name: str, cost: Callable[..., tuple[str, float]]) -> None:
    original = getattr(owner, name)

    def counted(*arguments: Any, **keywords: Any) -> Any:
        where, amount = cost(*arguments)
        operations[phase[0], where] += amount
        return original(*arguments, **keywords)

    setattr(owner, name, counted)


def product_cost(a: Any, b: Any) -> tuple[str, float]:
    amount = 2 * a.size * b.shape[1]
    return "gpu" if amount >= device.WORTH_A_GPU else "cpu", amount


def follow(listener: object, task: str, done: int, total: int) -> None:
    if task == "Quantizing":
        phase[0] = "scoring" if done == total else "head" if done == total - 1 else "block"


def print_share(blocks: int) -> None:
    times = {"table": 1, "block": blocks, "head": 1, "scoring": 0}
    cpu, gpu = (sum(operations[p, where] * n for p, n in times.items()) for where in ("cpu", "gpu"))
    print(cpu / (cpu + gpu))


if __name__ == "__main__":
    # Before the modules that use them are imported.
    count(device, "product", product_cost)
    count(device, "matmul", lambda a, b: ("gpu", 2 * a.size * b.shape[1]))
    count(scipy.linalg.lapack, "spotrf", lambda h: ("cpu", len(h) ** 3 / 3))
    count(scipy.linalg, "solve_triangular", lambda u, x: ("cpu", len(u) * x.size))
    loops = native.loops
    count(loops, "search_groups", lambda w, _, t, *__: ("cpu", w.size * (len(t) + 5) * _SEARCH))
    count(loops, "round_with_feedback", lambda w, *_: ("cpu", w.size * (len(w) + _BESIDE_A_LOOP)))
    # With the two products of each group's refit.
    count(loops, "descend_codes", lambda w, *_: ("cpu", w.size * (5 * len(w) + _BESIDE_A_LOOP)))
    console.ConsoleListener.progress = follow
    blocks = int(sys.argv.pop(1))
    try:
        app.main()
    finally:
        print_share(blocks)
