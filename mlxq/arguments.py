"""The edge of the library: a caller's arguments are checked against their annotations."""

import atexit
import functools
import inspect
import math
import os
import sys
import threading
import time
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from types import UnionType
from typing import (
    Any,
    ParamSpec,
    SupportsFloat,
    TypeVar,
    Union,
    get_args,
    get_origin,
    get_type_hints,
)

from mlxq.errors import MlxqError, system_faults
from mlxq.listener import Listener

P = ParamSpec("P")
R = TypeVar("R")

# After a thread is joined, MLX still frees its state, and aborts if Python has ended by then.
_TEARDOWN_SECONDS = 0.25


def public(function: Callable[P, R]) -> Callable[P, R]:
    """Make `function` raise only MlxqError, for a wrong argument or a fault of the system too."""
    signature, hints = inspect.signature(function), get_type_hints(function)
    if "options" in hints:  # the keys of a TypedDict, as keywords
        hints |= get_type_hints(get_args(hints.pop("options"))[0])

    @functools.wraps(function)
    def checked(*arguments: P.args, **keywords: P.kwargs) -> R:
        where = f"mlxq.{function.__name__}"
        try:
            given = signature.bind(*arguments, **keywords).arguments
        except TypeError as error:
            raise MlxqError(f"{where}: {error}.") from None
        given |= given.pop("options", {})
        for name, value in given.items():
            if name not in hints:
                raise MlxqError(f"{where}: got an unexpected keyword argument {name!r}.")
            try:
                given[name] = _as_hinted(value, hints[name])
            except (TypeError, ValueError):
                kind = inspect.formatannotation(hints[name]).replace("collections.abc.", "")
                raise MlxqError(f"{where}: {name} must be {kind}, not {value!r:.60}.") from None
        if threading.current_thread() is not threading.main_thread():
            wait_at_exit()
        with system_faults():
            return function(**given)  # type: ignore[call-arg]

    return checked


def user_path(name: str | os.PathLike[str]) -> Path:
    """Return the path with a leading ~ expanded."""
    try:
        return Path(name).expanduser()
    except RuntimeError:
        raise MlxqError(f"{name} starts with the name of no user's home.") from None


@functools.cache
def wait_at_exit() -> None:
    """Call this once MLX is used outside the main thread."""
    atexit.register(time.sleep, _TEARDOWN_SECONDS)


def _as_hinted(value: Any, hint: Any) -> Any:
    """Return `value` in Python's own types: NumPy's numbers do too, and 4e9 for a whole number."""
    kind, inner = get_origin(hint) or hint, get_args(hint)
    is_number = isinstance(value, SupportsFloat)
    if kind in (Union, UnionType):
        if os.PathLike[str] in inner and isinstance(value, str | os.PathLike):
            if b"\0" not in (name := os.fsencode(value)):
                return os.fsdecode(name)
            inner = ()
        for one in inner:
            with suppress(TypeError, ValueError):
                return _as_hinted(value, one)
    elif kind is Mapping and (isinstance(value, Mapping) or value in ([], ())):
        return {_as_hinted(k, inner[0]): _as_hinted(v, inner[1]) for k, v in dict(value).items()}
    elif kind is Sequence and isinstance(value, Collection):
        return value if isinstance(value, str) else [_as_hinted(item, inner[0]) for item in value]
    elif kind is int and is_number and float(value) == math.inf:
        return sys.maxsize
    elif kind in (int, float) and is_number and (kind is float or float(value) % 1 == 0):
        return kind(value)
    elif kind is bool and (is_number or value is None):
        return bool(value)
    elif kind is Any or isinstance(value, kind) or (kind is Listener and _listens(value)):
        return value
    raise TypeError


def _listens(value: object) -> bool:
    methods = (getattr(value, name, None) for name in ("warn", "note", "progress"))
    return not isinstance(value, type) and all(map(callable, methods))
