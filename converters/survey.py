"""What a source holds and lacks, as far as can be told even when it cannot be converted."""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

from mlxq import limits
from mlxq.files.shards import dtype_name
from mlxq.models.layer_names import BLOCK_NUMBER, block_number
from mlxq.tensors.checkpoint import LazyTensor


@dataclass(frozen=True)
class Entry:
    """One tensor. An index tells only its name; a manifest also its shape and type."""

    shape: tuple[int, ...] | None = None
    stored_as: str | None = None
    tensor: LazyTensor | None = None  # where its values are at hand
    quantized: str | None = None  # how, in words


@dataclass(frozen=True)
class Survey:
    family: str
    entries: Mapping[str, Entry]  # under the source's own names
    config: Mapping[str, Any] = field(default_factory=dict)  # of the converted model, if known
    missing: tuple[str, ...] = ()
    stored_bytes: int | None = None
    problems: tuple[str, ...] = ()  # other things that would stop a conversion
    guessed: bool = False  # whether `config` is only what the tensors' names suggest


def entries_of(tensors: Mapping[str, LazyTensor], quantized: str | None = None) -> dict[str, Entry]:
    """`quantized` describes the tensors that are not stored as they load."""
    return {
        name: Entry(
            tensor.shape,
            tensor.stored_as or dtype_name(tensor.dtype),
            tensor,
            quantized if tensor.stored_as else None,
        )
        for name, tensor in tensors.items()
    }


def layer_count(names: Iterable[str]) -> int:
    layers = map(block_number, names)
    return 1 + max((layer for layer in layers if layer is not None), default=-1)


def missing_layers(names: Iterable[str]) -> tuple[str, ...]:
    """The layers that have no tensor at all, though a later one has."""
    stacks = defaultdict(set)
    for name in names:
        if match := BLOCK_NUMBER.search(name):
            stacks[name[: match.start()]].add(int(match[0]))
    stack, present = max(stacks.items(), key=lambda item: len(item[1]), default=("", {0}))
    last = min(max(present), limits.LAYER_COUNT)
    return tuple(f"{stack}{layer}.*" for layer in range(last) if layer not in present)


def folded(names: Iterable[str]) -> list[str]:
    """`names` with those that differ only in their layer as one, such as 'layers.{0-34}.wq'."""
    kinds: dict[tuple[str, str], list[int]] = defaultdict(list)
    alone = []
    for name in names:
        if match := BLOCK_NUMBER.search(name):
            kinds[name[: match.start()], name[match.end() :]].append(int(match[0]))
        else:
            alone.append(name)
    return alone + [start + _runs(layers) + end for (start, end), layers in kinds.items()]


def _runs(numbers: list[int]) -> str:
    if len(numbers) == 1:
        return str(numbers[0])
    present = set(numbers)
    firsts = sorted(n for n in present if n - 1 not in present)
    lasts = sorted(n for n in present if n + 1 not in present)
    runs = (f"{a}-{b}" if a < b else str(a) for a, b in zip(firsts, lasts, strict=True))
    return "{" + ",".join(runs) + "}"
