"""Runs a model class's `sanitize` on tensors that are still on disk.

`sanitize` renames, drops, stacks and transposes a dict of arrays. It runs once on stand-ins that
are never computed, and MLX's graph of that run tells which inputs each result needs. Loading a
computed result runs it again with only those inputs real.
"""

import copy
from collections.abc import Mapping
from functools import partial

import mlx.core as mx
import mlx.nn as nn

from mlxq.converters.checkpoint import LazyTensor
from mlxq.converters.lazy_ops import read_all_ahead
from mlxq.errors import MlxqError
from mlxq.graph import lineage


def sanitized(
    model: nn.Module, tensors: Mapping[str, LazyTensor]
) -> tuple[dict[str, LazyTensor], dict[str, list[str]]]:
    """The tensors as `model` takes them, and for each the names of those that it is made from."""
    if not hasattr(model, "sanitize"):
        return dict(tensors), {name: [name] for name in tensors}
    stand_ins = {name: _stand_in(tensor) for name, tensor in tensors.items()}

    def load(name: str, inputs: list[str]) -> mx.array:
        for module, key, child in dropped:  # it fails unless it can drop a tied head again
            module[key] = child
        real = {source: tensors[source].load() for source in inputs}
        return _run(model, stand_ins | real, tensors)[name]

    children = [(module, key, module[key]) for module in model.modules() for key in module]
    results = _run(model, stand_ins, tensors)
    dropped = [(module, key, child) for module, key, child in children if key not in module]
    weights, made_from = {}, {}
    for name, found in lineage(stand_ins, results).items():
        inputs, untouched = sorted(found.inputs), found.unchanged
        first = tensors[inputs[0]] if inputs else next(iter(tensors.values()))
        shape, dtype = tuple(results[name].shape), results[name].dtype
        ahead = partial(read_all_ahead, [tensors[source] for source in inputs])
        computed = LazyTensor(shape, dtype, partial(load, name, inputs), first.file, None, ahead)
        weights[name], made_from[name] = first if untouched else computed, inputs
    return weights, made_from


def sanitized_names(model: nn.Module, tensors: Mapping[str, LazyTensor]) -> set[str]:
    if not hasattr(model, "sanitize"):
        return set(tensors)
    return set(_run(model, {name: _stand_in(t) for name, t in tensors.items()}, tensors))


def _run(
    model: nn.Module, arrays: Mapping[str, mx.array], tensors: Mapping[str, LazyTensor]
) -> dict[str, mx.array]:
    try:
        # Copies, because some sanitizers add to an array in place.
        return dict(model.sanitize({name: copy.copy(array) for name, array in arrays.items()}))
    except Exception as error:
        file = next((tensor.file for tensor in tensors.values()), "The checkpoint")
        cause = f"it lacks {error}" if isinstance(error, KeyError) else str(error).rstrip(".")
        raise MlxqError(f"{file} does not fit the model of its config: {cause}.") from error


def _stand_in(tensor: LazyTensor) -> mx.array:
    """NaN where the type has it, so that a stand-in that reached a weight would be refused."""
    value = float("nan") if mx.issubdtype(tensor.dtype, mx.floating) else 0
    return mx.broadcast_to(mx.array(value, tensor.dtype), tensor.shape)
