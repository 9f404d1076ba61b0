"""The edge of the library: a caller's arguments are checked against their annotations."""

import functools
import inspect
import numbers
import os
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from types import NoneType, UnionType
from typing import Any, ParamSpec, SupportsInt, TypeVar, Union, get_args, get_origin, get_type_hints

from mlxq.errors import MlxqError, system_faults
from mlxq.listener import Listener

P = ParamSpec("P")
R = TypeVar("R")

# NumPy's numbers do as well as Python's, and None, 0 or 1 as a flag.
_ALIKE: dict[type, Any] = {
    int: numbers.Integral,
    float: numbers.Real,
    bool: (SupportsInt, NoneType),
}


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
            if int in (hints[name], *get_args(hints[name])) and _is_whole(value):
                given[name] = int(value)  # such as 4e9
            elif not _fits(value, hints[name]):
                kind = inspect.formatannotation(hints[name]).replace("collections.abc.", "")
                raise MlxqError(f"{where}: {name} must be {kind}, not {value!r:.60}.")
        with system_faults():
            return function(**given)  # type: ignore[call-arg]

    return checked


def user_path(name: str | os.PathLike[str]) -> Path:
    """Return the path with a leading ~ expanded."""
    try:
        return Path(name).expanduser()
    except RuntimeError:
        raise MlxqError(f"{name} starts with the name of no user's home.") from None


def _is_whole(value: object) -> bool:
    return isinstance(value, numbers.Real) and value % 1 == 0


def _fits(value: Any, hint: Any) -> bool:
    kind, inner = get_origin(hint) or hint, get_args(hint)
    if kind in (Union, UnionType):
        is_path = os.PathLike[str] in inner and isinstance(value, str | os.PathLike)
        return "\0" not in str(value) if is_path else any(_fits(value, one) for one in inner)
    if kind is Mapping and isinstance(value, Mapping):
        return all(_fits(key, inner[0]) and _fits(item, inner[1]) for key, item in value.items())
    if kind is Sequence and isinstance(value, Sequence | set | frozenset):
        return all(_fits(item, inner[0]) for item in value)
    if kind is Listener:
        return hasattr(value, "warn")
    return kind is Any or isinstance(value, _ALIKE.get(kind, kind))
