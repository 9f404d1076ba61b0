"""What `mlxq inspect` tells of a source. The fields of `Inspection` are those of its JSON."""

import math
from collections import Counter, defaultdict
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import mlx.core as mx

from mlxq.converters.padding import UNPADDED_WIDTH
from mlxq.converters.source_files import Source
from mlxq.converters.survey import Entry, Survey, layer_count
from mlxq.errors import MODEL_FAULTS, MlxqError
from mlxq.inspection.examine import Findings, examine
from mlxq.listener import Listener
from mlxq.models.layer_names import block_number, in_any_block
from mlxq.network.build import Network
from mlxq.network.cache_size import cache_growth
from mlxq.network.run_memory import context_for, run_bytes, smallest_mac, warn_of_shorter_context
from mlxq.network.streaming import StreamedNetwork
from mlxq.network.unpadding import parameter_count
from mlxq.network.vision import towers_of
from mlxq.quantize.formats import WeightFormat
from mlxq.quantize.packing import BITS, group_size_for
from mlxq.tensors.chunks import value_range

GROUP_SIZE = 64  # of the sizes: convert's default
# Each size of a model, under the keys that configs give it.
_DIMENSIONS = {
    "width": ("hidden_size", "d_model", "n_embd"),
    "mlp_width": (UNPADDED_WIDTH, "intermediate_size", "n_inner"),
    "heads": ("num_attention_heads", "n_heads", "n_head"),
    "kv_heads": ("num_key_value_heads", "n_kv_heads"),
    "vocabulary": ("vocab_size",),
    "context": ("max_position_embeddings", "max_sequence_length", "n_positions"),
}
_GRID = (".scales", ".biases")

# The bytes of a network's tensors at a bit width, with or without its embedding left float.
Planner = Callable[[Network, int, bool], int]


@dataclass(frozen=True)
class Size:
    bits: int
    bytes: int
    bytes_with_float_embedding: int
    run_memory_bytes: int | None  # with any towers, and the KV cache
    smallest_mac_gb: int | None


@dataclass(frozen=True)
class TensorStats:
    name: str
    layer: int | None
    size: int
    min: float
    max: float
    scale: float  # the step of 8 bits from min to max


@dataclass(frozen=True)
class Inspection:
    """None stands for what the source does not tell."""

    family: str
    model_type: str | None
    layers: int
    dimensions: dict[str, int]
    tensors: int
    parameters: int | None
    stored_bytes: int | None
    types: dict[str, int]  # how many tensors are stored in each
    quantized: dict[str, str]  # how, by tensor
    missing: tuple[str, ...]
    problems: tuple[str, ...]  # why a conversion would stop
    sizes: tuple[Size, ...]
    partial: bool  # whether `parameters` and `sizes` leave out the missing tensors
    stats: tuple[TensorStats, ...] | None
    vision_parameters: int  # in the towers, which `sizes` leave out
    context: int | None  # the tokens that the memory to run is for
    cache_bytes: int | None  # of the KV cache at that length


def inspect_source(
    source: Source, planner: Planner, with_stats: bool = False, context: int | None = None
) -> Inspection:
    findings = examine(source)
    survey, entries = findings.survey, findings.survey.entries
    config = _text_config(survey.config)
    quantized = _quantized(entries)
    network = findings.network
    towers = sum(tensor.size for tensor in towers_of(network).values()) if network else 0
    cache = None
    if network and not survey.problems:
        warn_of_shorter_context(network, context, source.listener)
        cache = _cache_bytes(network, context := context_for(network, context))
    return Inspection(
        family=survey.family,
        model_type=kind if isinstance(kind := survey.config.get("model_type"), str) else None,
        layers=_layers(config, survey),
        dimensions=_dimensions(config),
        tensors=len(entries),
        parameters=_parameters(findings),
        stored_bytes=survey.stored_bytes or _stored_bytes(entries),
        types=dict(Counter(e.stored_as for e in entries.values() if e.stored_as).most_common()),
        quantized=quantized,
        missing=(*survey.missing, *_missing_grids(entries)),
        problems=survey.problems,
        sizes=_sizes(findings, planner, None if cache is None else cache + 2 * towers),
        partial=bool(survey.missing) and findings.network is None,
        stats=_stats(entries, source.listener) if with_stats else None,
        vision_parameters=towers,
        context=None if cache is None else context,
        cache_bytes=cache,
    )


def _cache_bytes(network: Network, tokens: int) -> int | None:
    with suppress(MlxqError, *MODEL_FAULTS):  # the rest is still worth telling
        growth = cache_growth(StreamedNetwork(network.without_values()), mx.float16)
        return growth(tokens) if growth else None
    return None


def _text_config(config: Mapping[str, Any]) -> Mapping[str, Any]:
    inner = config.get("text_config")
    return {**config, **inner} if isinstance(inner, dict) else config


def _layers(config: Mapping[str, Any], survey: Survey) -> int:
    stated = config.get("num_hidden_layers")
    return stated if type(stated) is int and stated > 0 else layer_count(survey.entries)


def _dimensions(config: Mapping[str, Any]) -> dict[str, int]:
    return {
        name: config[key]
        for name, keys in _DIMENSIONS.items()
        for key in reversed(keys)
        if type(config.get(key)) is int
    }


def _quantized(entries: Mapping[str, Entry]) -> dict[str, str]:
    """Return how each quantized tensor is stored. A weight with scales counts as one."""
    return {
        name: entry.quantized or "in MLX's format"
        for name, entry in entries.items()
        if entry.quantized or (name.endswith(".weight") and f"{name[:-7]}.scales" in entries)
    }


def _missing_grids(entries: Mapping[str, Entry]) -> list[str]:
    layers = (name.removesuffix(".biases") for name in entries if name.endswith(".biases"))
    return [f"{layer}.scales" for layer in layers if f"{layer}.scales" not in entries]


def _shapes(entries: Mapping[str, Entry]) -> dict[str, tuple[int, ...]] | None:
    """Return the tensors' shapes, if all are known and are those of the values."""
    shapes = {name: entry.shape for name, entry in entries.items() if entry.shape is not None}
    known = len(shapes) == len(entries) and not any(name.endswith(_GRID) for name in shapes)
    return shapes if known else None


def _parameters(findings: Findings) -> int | None:
    """The network's, as a file may also hold masks; the file's, where the network adds zeros."""
    counts = []
    if findings.network:
        counts.append(parameter_count(findings.network))
    if (shapes := _shapes(findings.survey.entries)) and not (counts and findings.survey.missing):
        counts.append(sum(map(math.prod, shapes.values())))
    return min(counts, default=None)


def _stored_bytes(entries: Mapping[str, Entry]) -> int | None:
    sizes = [entry.tensor.nbytes for entry in entries.values() if entry.tensor]
    return sum(sizes) if len(sizes) == len(entries) else None


def _sizes(findings: Findings, planner: Planner, beside: int | None) -> tuple[Size, ...]:
    """`beside` is what generation holds beside the language model, if that is known."""
    network, shapes = findings.network, _shapes(findings.survey.entries)

    def size(bits: int, float_embedding: bool) -> int:
        if network:
            return planner(network, bits, float_embedding)
        return sum(
            _tensor_bytes(shape, 16 if float_embedding and "embed" in name else bits)
            for name, shape in (shapes or {}).items()
        )

    def row(bits: int) -> Size:
        sizes = size(bits, False), size(bits, True)
        if beside is None:
            return Size(bits, *sizes, None, None)
        return Size(bits, *sizes, run_bytes(sizes[0] + beside), smallest_mac(sizes[0] + beside))

    return tuple(map(row, (*BITS, 16))) if network or shapes else ()


def _tensor_bytes(shape: tuple[int, ...], bits: int) -> int:
    group_size = group_size_for(shape[-1], GROUP_SIZE) if len(shape) > 1 and bits < 16 else None
    return (
        WeightFormat(bits, group_size).stored_bytes(shape) if group_size else 2 * math.prod(shape)
    )


def _stats(entries: Mapping[str, Entry], listener: Listener) -> tuple[TensorStats, ...]:
    """Return the tensors' statistics, sorted by kind and then by block."""
    packed = {name[:-7] for name in entries if name.endswith(".scales")}
    tensors = {
        name: entry.tensor
        for name, entry in entries.items()
        if entry.tensor and entry.tensor.size and name.rpartition(".")[0] not in packed
    }
    kinds = defaultdict(list)
    for done, (name, tensor) in enumerate(tensors.items()):
        listener.progress("Reading tensors", done, len(tensors))
        kind, layer = in_any_block(name), block_number(name)
        low, high = map(float, value_range(tensor))
        kinds[kind].append(TensorStats(name, layer, tensor.size, low, high, (high - low) / 255))
    listener.progress("Reading tensors", len(tensors), len(tensors))
    return tuple(row for rows in kinds.values() for row in sorted(rows, key=lambda r: r.layer or 0))
