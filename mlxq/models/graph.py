"""Which arrays a result is made from, read off MLX's graph before anything is computed."""

import io
import re
from collections import defaultdict
from collections.abc import Hashable, Mapping
from dataclasses import dataclass
from typing import Generic, TypeVar

import mlx.core as mx

In = TypeVar("In", bound=Hashable)
Out = TypeVar("Out", bound=Hashable)

_EDGE = re.compile(r'^"?(\w+)"? -> "?(\w+)"?$', re.MULTILINE)
_OPERATION = re.compile(r'^{ (\d+) \[label ="(\w+)', re.MULTILINE)
_SINK = re.compile(r'rank=sink; "(\w+)"')


@dataclass(frozen=True)
class Lineage(Generic[In]):
    inputs: tuple[In, ...]  # in the order in which the operations take them
    operations: frozenset[str]  # by MLX's names; none if the result is its one input


def lineage(
    inputs: Mapping[In, mx.array], outputs: Mapping[Out, mx.array]
) -> dict[Out, Lineage[In]]:
    """Return, for each of `outputs`, the `inputs` that it depends on."""
    # MLX takes at most 1,024 names for nodes, so each array gets a sink, and is known by its place.
    sinks = [mx.stop_gradient(array) for array in (*inputs.values(), *outputs.values())]
    dot = io.StringIO()
    mx.export_to_dot(dot, sinks)
    parents = defaultdict(list)
    for parent, child in _EDGE.findall(dot.getvalue()):
        parents[child].append(parent)
    nodes = [parents[parents[sink][0]][0] for sink in _SINK.findall(dot.getvalue())]
    key_of = dict(zip(nodes, inputs, strict=False))
    operation_of = dict(_OPERATION.findall(dot.getvalue()))
    traced = {}
    for key, start in zip(outputs, nodes[len(inputs) :], strict=True):
        found, seen, waiting = [], set(), [start]
        while waiting:
            if (node := waiting.pop()) in seen:
                continue
            seen.add(node)
            if node in key_of:
                found.append(key_of[node])
            else:
                waiting += reversed(parents[node])
        operations = frozenset(operation_of[node] for node in seen if node in operation_of)
        traced[key] = Lineage(tuple(found), operations)
    return traced
