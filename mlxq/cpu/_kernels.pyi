from typing import Any

from numpy.typing import NDArray

from mlxq.arrays import Floats
from mlxq.cpu.fallback_kernels import activate as activate
from mlxq.cpu.fallback_kernels import attention as attention
from mlxq.cpu.fallback_kernels import dequantize as dequantize
from mlxq.cpu.fallback_kernels import norm as norm
from mlxq.cpu.fallback_kernels import rope as rope
from mlxq.cpu.fallback_kernels import weight_losses as weight_losses
from mlxq.cpu.tiles import Matrix

Stored = tuple[NDArray[Any], ...]  # weight, and for a packed matrix its scales and any biases

def instruction_sets() -> list[str]: ...
def configure(rank: int, threads: int, /) -> None: ...
def settings() -> tuple[str, int]: ...
def tile(matrix: Matrix, stored: Stored, /) -> None: ...
def untile(matrix: Matrix, rows: NDArray[Any], stored: Stored, /) -> None: ...
def multiply(
    matrix: Matrix,
    x: Floats,
    out: Floats,
    routes: tuple[NDArray[Any], NDArray[Any]] = ...,  # each result's row of x, and its expert
    /,
) -> None: ...
def round_plainly(
    weight: NDArray[Any],
    bits: int,
    group: int,
    words: NDArray[Any],
    scales: Floats,
    biases: Floats,
    /,
) -> None: ...
def delta_rule(
    queries: Floats,  # this and the next four are [batch, heads, tokens, width]
    keys: Floats,
    values: Floats,
    decays: Floats,
    betas: Floats,
    before: Floats,  # this and the next are [batch, heads, value width, key width]
    after: Floats,
    out: Floats,
    /,
) -> None: ...
def program(
    instructions: tuple[tuple[Any, ...], ...],  # op, out, 5 inputs, 4 sizes, number, matrix
    head_shapes: tuple[tuple[int, int, int], ...],
    frame_width: int,
    result_width: int,
    state_width: int,
    /,
) -> object: ...
def run_program(
    program: object,
    instructions: int,  # how many to run
    sequences: tuple[tuple[Any, ...], ...],  # tokens, offset, state, each (keys, values, start)
    frames: Floats,
    result: Floats | None,
    /,
) -> None: ...
