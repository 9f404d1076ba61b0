"""A file that torch.save wrote, zip or legacy, read lazily and without PyTorch."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import mlx.core as mx

from mlxq import limits
from mlxq.converters.containers import byte_ranges, torch_layout
from mlxq.converters.containers.byte_ranges import FLOAT8, FLOAT64, ElementType
from mlxq.converters.containers.pickle_reader import Instance, Name, PickleError, read_pickle
from mlxq.converters.containers.torch_layout import is_torch
from mlxq.errors import MlxqError
from mlxq.formatting.lists import listed
from mlxq.tensors.checkpoint import LazyTensor

__all__ = ["is_torch", "read_torch", "state_dict_in"]

# The names of a type's storage class and of its dtype.
_TYPES: dict[str, ElementType] = {
    **dict.fromkeys(["DoubleStorage", "float64"], FLOAT64),
    **dict.fromkeys(["FloatStorage", "float32"], mx.float32),
    **dict.fromkeys(["HalfStorage", "float16"], mx.float16),
    **dict.fromkeys(["BFloat16Storage", "bfloat16"], mx.bfloat16),
    **dict.fromkeys(["ComplexFloatStorage", "complex64"], mx.complex64),
    **dict.fromkeys(["LongStorage", "int64"], mx.int64),
    **dict.fromkeys(["IntStorage", "int32"], mx.int32),
    **dict.fromkeys(["ShortStorage", "int16"], mx.int16),
    **dict.fromkeys(["CharStorage", "int8"], mx.int8),
    **dict.fromkeys(["ByteStorage", "UntypedStorage", "uint8"], mx.uint8),
    **dict.fromkeys(["BoolStorage", "bool"], mx.bool_),
    "uint16": mx.uint16,
    "uint32": mx.uint32,
    "uint64": mx.uint64,
    **FLOAT8,
}
_NESTED_UNDER = ("state_dict", "model", "model_state_dict", "module", "model_state", "net")
_MOST_REPEATED = 2**20  # elements of a tensor that is larger than its storage


@dataclass(frozen=True)
class _Storage:
    key: str
    dtype: ElementType
    nbytes: int


@dataclass(frozen=True, eq=False)
class _View:
    """A tensor as the pickle states it, not yet checked."""

    storage: Any
    first: Any
    shape: Any
    strides: Any
    dtype: ElementType | None = None
    flags: Any = None


def read_torch(path: Path) -> Any:
    """What was saved, with a LazyTensor for each tensor.

    An object of any other class is the dict of its attributes, or None if it has none.
    """
    byte_ranges.refuse_placeholder(path)
    storages: dict[str, _Storage] = {}

    def stored(identity: Any) -> _Storage:
        match identity:
            case ("storage", Name() as kind, str(key), _, int(count), *view) if not any(view):
                dtype = _element_type(kind)
                return storages.setdefault(key, _Storage(key, dtype, count * dtype.size))
        if isinstance(identity, tuple) and identity[:1] == ("module",):
            raise PickleError("holds a whole module and its code. Save its state_dict() instead")
        raise ValueError("not a storage")

    try:
        layout = torch_layout.open_layout(path)
        value, end = read_pickle(layout.pickle, layout.start, _MAKERS, stored)
        offsets = layout.locate(end, {k: (s.nbytes, s.dtype.size) for k, s in storages.items()})
        return _plain(value, lambda view, name: _tensor(view, name, path, offsets))
    except PickleError as error:
        raise MlxqError(f"{path} {error}.") from error


def state_dict_in(saved: Any, path: Path) -> dict[str, LazyTensor]:
    """The model's tensors among all that a training run saved."""
    if not isinstance(saved, dict):
        raise MlxqError(f"{path} holds no state dict: no dictionary of named tensors.")
    if "_modules" in saved and "_parameters" in saved:
        return _module_tensors(saved)
    own = {str(name): value for name, value in saved.items() if isinstance(value, LazyTensor)}
    if any(name.endswith(".weight") for name in own):
        return own
    nested = [key for key in _NESTED_UNDER if _holds_weights(saved.get(key))][:1]
    nested = nested or [key for key, value in saved.items() if _holds_weights(value)]
    if len(nested) > 1:
        raise MlxqError(
            f"{path} holds several models: {listed(map(str, nested))}. Save one of them alone."
        )
    if not nested and not own:
        raise MlxqError(f"{path} holds no tensors. Its keys: {listed(map(str, saved)) or 'none'}.")
    return state_dict_in(saved[nested[0]], path) if nested else own


def _holds_weights(value: Any) -> bool:
    return isinstance(value, dict) and any(
        (isinstance(item, LazyTensor) and str(key).endswith("weight")) or _holds_weights(item)
        for key, item in value.items()
    )


def _module_tensors(module: Any, prefix: str = "") -> dict[str, LazyTensor]:
    """The state dict of a pickled torch.nn.Module."""

    def part(key: str) -> dict[Any, Any]:
        found = module.get(key) if isinstance(module, dict) else None
        return found if isinstance(found, dict) else {}

    unsaved = module.get("_non_persistent_buffers_set") if isinstance(module, dict) else None
    tensors = {
        f"{prefix}{name}": value
        for name, value in (part("_parameters") | part("_buffers")).items()
        if isinstance(value, LazyTensor) and not (isinstance(unsaved, list) and name in unsaved)
    }
    for name, child in part("_modules").items():
        tensors |= _module_tensors(child, f"{prefix}{name}.")
    return tensors


def _element_type(name: Any) -> ElementType:
    if not isinstance(name, Name):
        raise TypeError(type(name))
    if (last := name.dotted.rpartition(".")[2]) not in _TYPES:
        raise PickleError(f"holds tensors of {name.dotted}, a type that mlxq does not read")
    return _TYPES[last]


def _view_v2(
    storage: Any, first: Any, shape: Any, strides: Any, _: Any = 0, __: Any = 0, flags: Any = None
) -> _View:
    return _View(storage, first, shape, strides, None, flags)


def _view_v3(
    storage: Any, first: Any, shape: Any, strides: Any, _: Any, __: Any, dtype: Any, flags: Any = 0
) -> _View:
    return _View(storage, first, shape, strides, _element_type(dtype), flags)


def _subclass(rebuild: Any, _: Any, arguments: Any, __: Any) -> Any:
    if rebuild not in (Name(f"torch._utils._rebuild_tensor_v{n}") for n in (2, 3)):
        return None
    return _MAKERS[rebuild.dotted](*arguments[:8])


def _ordered_dict(pairs: Any = ()) -> dict[str, Any]:
    """Return a dict for the items that follow. Only Python 2 put them in the call."""
    if pairs and len(pairs) > 0 and not isinstance(pairs, list):
        raise TypeError(type(pairs))
    made = {key: value for key, value in pairs if isinstance(key, str)}
    if pairs:
        pairs.clear()  # or one long list could be copied a million times
    return made


_MAKERS: dict[str, Callable[..., Any]] = {
    "collections.OrderedDict": _ordered_dict,
    "builtins.set": lambda items=None: items,
    "__builtin__.set": lambda items=None: items,
    "torch._utils._rebuild_tensor": _view_v2,
    "torch._utils._rebuild_tensor_v2": _view_v2,
    "torch._utils._rebuild_tensor_v3": _view_v3,
    "torch._utils._rebuild_parameter": lambda data, *_: data,
    "torch._utils._rebuild_parameter_with_state": lambda data, *_: data,
    "torch._tensor._rebuild_from_type_v2": _subclass,
}


def _plain(root: Any, tensor: Callable[[_View, str], LazyTensor]) -> Any:
    """A tree of plain values. A pickle is a graph, whose tree may be endless, so this counts."""
    left = limits.PICKLE_STEPS
    tensors: dict[_View, LazyTensor] = {}
    above: list[int] = []

    def convert(value: Any, name: str) -> Any:
        nonlocal left
        if (left := left - 1 - len(name) // 256) < 0:
            raise PickleError(f"unfolds to more than {limits.PICKLE_STEPS:,} values, the limit")
        if isinstance(value, _View):
            if value not in tensors:
                tensors[value] = tensor(value, name)
            return tensors[value]
        if isinstance(value, Instance):
            value = value.state if isinstance(value.state, dict) else None
        if not isinstance(value, dict | list | tuple):
            return None if isinstance(value, Name | _Storage) else value
        if id(value) in above:  # a reference back to its owner
            return None
        if len(above) >= limits.PICKLE_DEPTH:
            raise PickleError(f"is nested deeper than the limit of {limits.PICKLE_DEPTH} levels")
        above.append(id(value))
        made: Any
        if isinstance(value, dict):
            made = {key: convert(item, str(key)) for key, item in value.items()}
        else:
            made = type(value)(convert(item, name) for item in value)
        above.pop()
        return made

    return convert(root, "a tensor")


def _tensor(view: _View, name: str, path: Path, offsets: dict[str, int]) -> LazyTensor:
    shape = byte_ranges.checked_shape(view.shape, path, name)
    if not (
        isinstance(view.storage, _Storage)
        and isinstance(view.strides, tuple | list)
        and len(view.strides) == len(shape)
        and all(type(n) is int and 0 <= n < 2**56 for n in (view.first, *view.strides))
    ):
        raise PickleError(f"is damaged: {name} has no valid storage or strides")
    dtype = view.storage.dtype if view.dtype is None else view.dtype
    reach = byte_ranges.span(shape, view.strides)
    if reach and (view.first + reach) * dtype.size > view.storage.nbytes:
        raise PickleError(f"is damaged: {name} reaches past the end of its storage")
    if math.prod(shape) > max(reach, _MOST_REPEATED):
        raise PickleError(f"declares {name} larger than the bytes that it stores")
    storage = offsets[view.storage.key]
    start = storage + (view.first * dtype.size if reach else 0)
    tensor = byte_ranges.tensor_at(path, start, shape, dtype, name, view.strides, storage)
    negated = isinstance(view.flags, dict) and view.flags.get("neg") is True
    return tensor.rowwise(mx.negative) if negated else tensor
