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
def multiply(matrix: Matrix, x: Floats, out: Floats, /) -> None: ...
def multiply_experts(
    matrix: Matrix, x: Floats, sources: NDArray[Any], experts: NDArray[Any], out: Floats, /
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
def block(
    matrices: tuple[Matrix, ...],  # query, key, value, output, gate, up, down
    norms: tuple[Floats | None, ...],  # attention, MLP, query, key
    head_width: int,
    window: int,
    eps: float,
    scale: float,
    traditional: bool,
    /,
) -> object: ...
def run_blocks(
    layers: tuple[tuple[object, NDArray[Any], NDArray[Any]], ...],  # block, keys, values
    x: Floats,
    turns: Floats,
    offset: int,
    cache_only: bool,
    /,
) -> None: ...
