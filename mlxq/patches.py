"""Changes to other libraries that last for a `with` block, and that threads can make at once."""

import atexit
import functools
import threading
import time
import warnings
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

# Called in a function's place. It returns None to leave the call to that function.
StandIn = Callable[..., Any]


class ProcessWide:
    """Decorates a generator that makes a change, yields, and undoes it.

    The first block to enter makes the change and the last to leave undoes it, in any threads.
    """

    def __init__(self, change: Callable[[], Iterator[None]]) -> None:
        self._change = contextmanager(change)
        self._lock, self._undo, self._blocks = threading.Lock(), ExitStack(), 0

    def __enter__(self) -> None:
        with self._lock:
            if self._blocks == 0:
                self._undo.enter_context(self._change())
            self._blocks += 1

    def __exit__(self, *_: object) -> None:
        with self._lock:
            self._blocks -= 1
            if self._blocks == 0:
                self._undo.close()


class _Hook(threading.local):
    """One attribute's stand-ins in the current thread, the newest first."""

    stand_ins: tuple[StandIn, ...] = ()


_hooks: dict[tuple[object, str], tuple[_Hook, ProcessWide]] = {}


@contextmanager
def patched(*places: tuple[object, str, StandIn]) -> Iterator[None]:
    """Put each stand-in before the function `name` of its owner, for this thread's calls only."""
    with ExitStack() as stack:
        for owner, name, stand_in in places:
            key = owner, name
            hook, installed = _hooks.get(key) or _hooks.setdefault(key, _new_hook(owner, name))
            stack.enter_context(installed)
            stack.callback(setattr, hook, "stand_ins", hook.stand_ins)
            hook.stand_ins = (stand_in, *hook.stand_ins)
        yield


def unpatched(function: object) -> object:
    """Return the function that a patch, made by any thread, has taken the place of."""
    return getattr(function, "original", function)


def _new_hook(owner: object, name: str) -> tuple[_Hook, ProcessWide]:
    hook = _Hook()

    @ProcessWide
    def installed() -> Iterator[None]:
        original = getattr(owner, name)

        def dispatch(*arguments: Any, **keywords: Any) -> Any:
            for stand_in in hook.stand_ins:
                if (result := stand_in(*arguments, **keywords)) is not None:
                    return result
            return original(*arguments, **keywords)

        vars(dispatch)["original"] = original
        setattr(owner, name, dispatch)
        yield
        setattr(owner, name, original)

    return hook, installed


@ProcessWide
def without_warnings() -> Iterator[None]:
    """Hide what Pillow and the processors say through Python's `warnings`."""
    with warnings.catch_warnings(action="ignore"):
        yield


@functools.cache
def wait_at_exit() -> None:
    """Delay Python's exit. Call this once MLX is used outside the main thread."""
    # After a thread is joined, MLX still frees its state, and aborts if Python has ended by then.
    atexit.register(time.sleep, 0.25)
