"""Runs a model class's `sanitize` on tensors that are still on disk.

`sanitize` renames, drops, stacks and transposes a dict of arrays. It runs once on stand-ins that
are never computed, and MLX's graph of that run tells which inputs each result needs. Loading a
computed result runs it again with only those inputs real. Experts, whether they are stacked from
many tensors or cut from one, can be read a few at a time.
"""

import copy
from collections.abc import Mapping
from dataclasses import replace
from functools import partial

import mlx.core as mx
import mlx.nn as nn

from mlxq.errors import MlxqError
from mlxq.models.graph import Lineage, lineage
from mlxq.tensors.checkpoint import ALL, LazyTensor
from mlxq.tensors.ops import extents_of, moved, stacked

# Operations that keep the items of the first axis apart, if they keep that axis's length.
_ROWWISE = {"Slice", "Split", "Transpose", "Contiguous", "AsType", "View", "Flatten", "Squeeze"}
# Operations that keep each row whole, if they keep the last axis's length.
_MOVING_ROWS = {"Slice", "Split", "Contiguous", "Reshape", "Squeeze", "ExpandDims", "Concatenate"}
_STACKING = {"ExpandDims", "Concatenate"}
_TRIAL_LENGTHS = (3, 7)


def sanitized(
    model: nn.Module, tensors: Mapping[str, LazyTensor]
) -> tuple[dict[str, LazyTensor], dict[str, list[str]]]:
    """Return the tensors as `model` takes them, and the names that each is made from."""
    if not hasattr(model, "sanitize"):
        return dict(tensors), {name: [name] for name in tensors}
    sanitizer = _Sanitizer(model, tensors)
    traced = lineage(sanitizer.stand_ins, sanitizer.results)
    weights = {name: sanitizer.tensor(name, found) for name, found in traced.items()}
    return weights, {name: sorted(found.inputs) for name, found in traced.items()}


class _Sanitizer:
    def __init__(self, model: nn.Module, tensors: Mapping[str, LazyTensor]) -> None:
        self._model, self._tensors = model, tensors
        self.stand_ins = {name: _stand_in(t.shape, t.dtype) for name, t in tensors.items()}
        children = [(module, key, module[key]) for module in model.modules() for key in module]
        self.results = _run(model, self.stand_ins, tensors)
        self._dropped = [(owner, key, child) for owner, key, child in children if key not in owner]

    def tensor(self, name: str, found: Lineage[str]) -> LazyTensor:
        parts = {source: self._tensors[source] for source in found.inputs}
        if parts and not found.operations:
            return next(iter(parts.values()))
        if found.operations == _STACKING and self._is_stack(name, parts):
            return stacked(list(parts.values()))
        computed = self._computed(name, found, parts)
        if not (found.operations <= _MOVING_ROWS and self._takes_tables(name, parts)):
            return computed

        def move(*inputs: LazyTensor) -> LazyTensor:
            given = dict(zip(parts, inputs, strict=True))
            read = partial(self._read, name, given)
            shape, dtype = (*computed.shape[:-1], inputs[0].shape[-1]), inputs[0].dtype
            if computed.divisible:
                return replace(computed, shape=shape, dtype=dtype, read=read)
            return LazyTensor.whole(
                shape, dtype, partial(read, ALL), computed.file, None, computed.extents
            )

        return moved(move, *parts.values())

    def _takes_tables(self, name: str, parts: Mapping[str, LazyTensor]) -> bool:
        """Return whether `parts` are packed, and `sanitize` moves their rows at any length."""
        *rows, columns = self.results[name].shape or (0,)
        if not parts or any(not p.packing or p.shape[-1] != columns for p in parts.values()):
            return False
        tables = {key: p.packing.table for key, p in parts.items() if p.packing and p.packing.table}
        if not tables:
            return True
        try:
            result = self._rerun(name, {k: _stand_in(t.shape, t.dtype) for k, t in tables.items()})
        except (MlxqError, KeyError):
            return False
        return all(
            (result.shape, result.dtype) == ((*rows, t.shape[-1]), t.dtype) for t in tables.values()
        )

    def _read(self, name: str, parts: Mapping[str, LazyTensor], rows: slice) -> mx.array:
        return self._rerun(name, {source: part.read(rows) for source, part in parts.items()})

    def _computed(
        self, name: str, found: Lineage[str], parts: Mapping[str, LazyTensor]
    ) -> LazyTensor:
        first, read = (
            next(iter((parts or self._tensors).values())),
            partial(self._read, name, parts),
        )
        shape, dtype = self.results[name].shape, self.results[name].dtype
        extents = extents_of(parts.values())
        if found.operations <= _ROWWISE and self._keeps_first_axis(name, parts):
            return LazyTensor(shape, dtype, read, first.file, None, extents)
        return LazyTensor.whole(shape, dtype, partial(read, ALL), first.file, None, extents)

    def _is_stack(self, name: str, parts: Mapping[str, LazyTensor]) -> bool:
        count, *shape = self.results[name].shape
        if count != len(parts) or any(list(part.shape) != shape for part in parts.values()):
            return False
        # With as many rows as experts, the shape does not tell which axis is the new one.
        return shape[:1] != [count] or self._shape_with(name, parts, 1) == (count, 1, *shape[1:])

    def _keeps_first_axis(self, name: str, parts: Mapping[str, LazyTensor]) -> bool:
        shape = self.results[name].shape
        return (
            len(shape) > 2
            and len(parts) == 1
            and all(part.divisible and part.shape[:1] == shape[:1] for part in parts.values())
            and all(self._shape_with(name, parts, n) == (n, *shape[1:]) for n in _TRIAL_LENGTHS)
        )

    def _shape_with(
        self, name: str, parts: Mapping[str, LazyTensor], length: int
    ) -> tuple[int, ...] | None:
        """Return the result's shape, had the first axis of each of `parts` this length."""
        cut = {key: _stand_in((length, *part.shape[1:]), part.dtype) for key, part in parts.items()}
        try:
            return self._rerun(name, cut).shape
        except (MlxqError, KeyError):
            return None

    def _rerun(self, name: str, changed: Mapping[str, mx.array]) -> mx.array:
        for module, key, child in self._dropped:  # it fails unless it can drop a tied head again
            module[key] = child
        try:
            return _run(self._model, {**self.stand_ins, **changed}, self._tensors)[name]
        finally:
            for module, key, _ in self._dropped:
                module.pop(key, None)


def sanitized_shapes(
    model: nn.Module, tensors: Mapping[str, LazyTensor]
) -> dict[str, tuple[int, ...]]:
    if not hasattr(model, "sanitize"):
        return {name: tensor.shape for name, tensor in tensors.items()}
    stand_ins = {name: _stand_in(t.shape, t.dtype) for name, t in tensors.items()}
    return {name: array.shape for name, array in _run(model, stand_ins, tensors).items()}


def sanitized_names(model: nn.Module, tensors: Mapping[str, LazyTensor]) -> set[str]:
    return set(sanitized_shapes(model, tensors))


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


def _stand_in(shape: tuple[int, ...], dtype: mx.Dtype) -> mx.array:
    """Return an array that is never computed. It is NaN, so no weight could pass with it."""
    value = float("nan") if mx.issubdtype(dtype, mx.floating) else 0
    return mx.broadcast_to(mx.array(value, dtype), shape)
