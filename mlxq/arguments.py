"""The edge of the library: a caller's arguments are checked against their annotations."""

import functools
import inspect
import math
import os
import sys
import threading
from collections.abc import Callable, Sequence, Set
from dataclasses import is_dataclass
from typing import Any, ParamSpec, TypeVar, get_args, get_origin, get_type_hints

from mlxq.errors import MlxqError, system_faults
from mlxq.files.paths import user_path
from mlxq.patches import wait_at_exit

P = ParamSpec("P")
R = TypeVar("R")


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
                given[name] = _validated(value, hints[name])
            except (TypeError, ValueError):
                kind = inspect.formatannotation(hints[name]).replace("collections.abc.", "")
                raise MlxqError(f"{where}: {name} must be {kind}, not {value!r:.60}.") from None
        if threading.current_thread() is not threading.main_thread():
            wait_at_exit()
        with system_faults():
            return function(**given)  # type: ignore[call-arg]

    return checked


def _validated(value: Any, hint: Any) -> Any:
    """Return `value` in the type that `hint` names, or raise ValueError."""
    if os.PathLike[str] in get_args(hint) and isinstance(value, str | os.PathLike):
        if b"\0" in (name := os.fsencode(value)):
            raise ValueError
        user_path(os.fsdecode(name))  # which refuses the home of no user
        return os.fsdecode(name)
    if any(map(is_dataclass, (hint, *get_args(hint)))):  # pydantic would build one from a dict
        if not isinstance(value, hint):
            raise ValueError
        return value
    if hasattr(value, "tolist"):  # NumPy's and MLX's numbers and arrays
        value = value.tolist()
    if hint is int and value == math.inf:
        return sys.maxsize
    if hint is bool and value is None:
        return False
    if get_origin(hint) is Sequence and isinstance(value, str | os.PathLike | Set):
        value = [*value] if isinstance(value, Set) else [value]
    result = _adapter(hint).validate_python(value)
    if isinstance(value, str) and not isinstance(result, str):  # pydantic would read "4" as 4
        raise ValueError
    return result


@functools.cache
def _adapter(hint: Any) -> Any:
    from pydantic import ConfigDict, TypeAdapter  # slow to import, so only once it is needed

    return TypeAdapter(hint, config=ConfigDict(arbitrary_types_allowed=True))
