"""An inspection as lines for a terminal, and as the fields of its JSON."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from itertools import groupby
from typing import Any

import msgspec

from mlxq.converters.survey import folded
from mlxq.formatting.lists import listed
from mlxq.formatting.sizes import format_size
from mlxq.formatting.tables import aligned
from mlxq.inspection.facts import GROUP_SIZE, Inspection, TensorStats
from mlxq.models.layer_names import in_any_block
from mlxq.network.run_memory import mac_text

_MOST_NAMES = 30
_WORDS = {"mlp_width": "MLP width", "kv_heads": "KV heads"}


def as_fields(inspection: Inspection) -> dict[str, Any]:
    """Return the inspection for JSON, with null for a statistic that is NaN or infinite."""
    fields: dict[str, Any] = msgspec.to_builtins(inspection)
    for row in fields["stats"] or ():
        row |= {k: None for k in ("min", "max", "scale") if not abs(row[k]) < float("inf")}
    return fields


def as_lines(inspection: Inspection) -> Iterator[str]:
    for label, texts in _facts(inspection).items():
        for place, text in enumerate(texts):
            yield f"  {'' if place else label:<12}{' '.join(text.splitlines())}"
    yield from _size_table(inspection)
    yield from _stats(inspection.stats or ())


def _facts(found: Inspection) -> dict[str, list[str]]:
    part = ", without what is missing" if found.partial else ""
    sizes = (f"{_WORDS.get(name, name)} {size:,}" for name, size in found.dimensions.items())
    types = (f"{count:,} {name}" for name, count in found.types.items())
    size = found.stored_bytes
    return {
        "Family": [found.family],
        "Model type": [found.model_type] if found.model_type else [],
        "Layers": [str(found.layers)],
        "Sizes": [listed(sizes, 10)] if found.dimensions else [],
        "Tensors": [f"{found.tensors:,}"],
        "Types": [listed(types, 10)] if found.types else [],
        "Parameters": [f"{found.parameters:,}{part}" if found.parameters else "not stated"],
        "Stored": [f"{format_size(size)} ({size:,} bytes)"] if size else [],
        "Quantized": list(_quantized(found)) or ["nothing"],
        "Missing": _names(found.missing) or ["no tensor"],
        "To convert": list(found.problems) or ["ready"],
    }


def _quantized(found: Inspection) -> Iterator[str]:
    layers = defaultdict(list)
    for name, how in found.quantized.items():
        layers[how].append(name.removesuffix(".weight"))
    for how, names in layers.items():
        if len(names) == found.tensors:
            yield f"every tensor, {how}"
        else:
            yield f"{len(names):,} of its tensors, {how}:"
            yield from _names(names, "  ")


def _names(names: Iterable[str], indent: str = "") -> list[str]:
    every = folded(names)
    more = [f"and {len(every) - _MOST_NAMES:,} more"] if len(every) > _MOST_NAMES else []
    return [indent + listed([name]) for name in (*every[:_MOST_NAMES], *more)]


def _size_table(found: Inspection) -> Iterator[str]:
    yield ""
    if not found.sizes:
        yield "It gives no shapes, so its size at other bit widths is unknown."
        return
    part = ", without what is missing" if found.partial else ""
    yield f"Size once converted, in groups of {GROUP_SIZE}{part}:"
    rows = [
        [str(s.bits), format_size(s.bytes), f"{s.bytes:,}", f"{s.bytes_with_float_embedding:,}"]
        for s in found.sizes
    ]
    titles = ["Bits", "Size", "Bytes", "With a float embedding"]
    if found.context:
        titles += ["To run", "Smallest Mac"]
        for row, s in zip(rows, found.sizes, strict=True):
            row += [format_size(s.run_memory_bytes or 0), mac_text(s.smallest_mac_gb)]
    for line in aligned([titles, *rows]):
        yield f"  {line}"
    if found.vision_parameters:
        size = format_size(2 * found.vision_parameters)
        yield f"  The sizes are with --text-only. Its towers add about {size}."
    if found.context:
        towers = "the towers and " if found.vision_parameters else ""
        cache = f"a KV cache of {format_size(found.cache_bytes or 0)}"
        yield f"  To run counts {towers}{cache}, for {found.context:,} tokens."


def _stats(stats: Iterable[TensorStats]) -> Iterator[str]:
    for (kind, size), rows in groupby(stats, lambda row: (in_any_block(row.name, "N"), row.size)):
        yield "-" * 24
        yield f"{' '.join(kind.splitlines())} layer_size={size}"
        for row in rows:
            yield f"l={row.layer or 0} min={row.min:f} max={row.max:f} scale={row.scale:f}"
