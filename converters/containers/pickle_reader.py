"""Reads a pickle as plain data. Nothing that the pickle names is imported or called.

Python's own unpickler can be told which names to allow, but not how much memory or stack to use:
ten bytes make it allocate gigabytes, and a nested tuple as a key crashes it.
"""

import struct
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from mlxq import limits
from mlxq.formatting.sizes import format_size


class PickleError(Exception):
    """Why a pickle cannot be read, as the end of a sentence that starts with its file."""


@dataclass(frozen=True)
class Name:
    """A class or function that the pickle refers to."""

    dotted: str


@dataclass(eq=False)
class Instance:
    """What a call of something unknown would have made. Only its data is kept."""

    maker: str
    arguments: tuple[Any, ...]
    state: Any = None


Makers = Mapping[str, Callable[..., Any]]

_CONSTANTS = {b"N": None, b"\x88": True, b"\x89": False, b")": ()}
_NUMBERS = {b"K": "<B", b"M": "<H", b"J": "<i", b"G": ">d"}
_TEXTS = {b"X": "<I", b"\x8c": "<B", b"\x8d": "<Q", b"U": "<B", b"T": "<I"}
_BYTES = {b"C": "<B", b"B": "<I", b"\x8e": "<Q", b"\x96": "<Q"}
_LONGS = {b"\x8a": "<B", b"\x8b": "<I"}
_PUTS = {b"q": "<B", b"r": "<I"}
_GETS = {b"h": "<B", b"j": "<I"}
_TUPLES = {b"\x85": 1, b"\x86": 2, b"\x87": 3}
_SKIPPED = {b"\x80": 1, b"\x95": 8}  # the protocol's number, and a frame's length
_LONG_BYTES = 64


def read_pickle(
    data: bytes, start: int, makers: Makers, stored: Callable[[Any], Any]
) -> tuple[Any, int]:
    """The value of the pickle at `data[start:]`, and where it ends.

    `makers` stand in for the functions of the same dotted names. `stored` gives the value of a
    persistent id. Sets become lists, and any other object an `Instance`.
    """
    reader = _Reader(data, start, makers, stored)
    try:
        for _ in range(limits.PICKLE_STEPS):
            if (opcode := reader.take(1)) == b".":
                return reader.stack.pop(), reader.at
            reader.run(opcode)
    except (IndexError, KeyError, TypeError, ValueError) as error:
        raise PickleError(f"is damaged at byte {reader.at:,} of its pickle") from error
    raise PickleError(f"is over the limit of {limits.PICKLE_STEPS:,} pickle operations")


class _Reader:
    def __init__(self, data: bytes, at: int, makers: Makers, stored: Callable[[Any], Any]) -> None:
        self.data, self.at, self.makers, self.stored = data, at, makers, stored
        self.stack: list[Any] = []
        self.marks: list[int] = []
        self.memo: dict[int, Any] = {}

    def take(self, count: int) -> bytes:
        if self.at + count > len(self.data):
            if len(self.data) >= limits.PICKLE_BYTES:
                raise PickleError(
                    f"has a pickle over {format_size(limits.PICKLE_BYTES)}, the limit"
                )
            raise PickleError("is cut short or damaged: its pickle ends early")
        self.at += count
        return self.data[self.at - count : self.at]

    def number(self, layout: str) -> Any:
        return struct.unpack(layout, self.take(struct.calcsize(layout)))[0]

    def line(self) -> str:
        return self.take(self.data.index(b"\n", self.at) + 1 - self.at)[:-1].decode()

    def since_mark(self) -> list[Any]:
        mark = self.marks.pop()
        items = self.stack[mark:]
        del self.stack[mark:]
        return items

    def last(self, count: int) -> list[Any]:
        return [self.stack.pop() for _ in range(count)][::-1]

    def run(self, opcode: bytes) -> None:
        if opcode in _PUTS:
            self.memo[self.number(_PUTS[opcode])] = self.stack[-1]
        elif opcode in _SKIPPED:
            self.take(_SKIPPED[opcode])
        elif not self.change(opcode):
            self.stack.append(self.value(opcode))

    def change(self, opcode: bytes) -> bool:
        """Run an opcode that makes no new value; False if this is not one."""
        match opcode:
            case b"(":
                self.marks.append(len(self.stack))
            case b"\x94":
                self.memo[len(self.memo)] = self.stack[-1]
            case b"0":
                self.stack.pop()
            case b"1":
                self.since_mark()
            case b"a" | b"e" | b"\x90":
                items = self.last(1) if opcode == b"a" else self.since_mark()
                if not isinstance(self.stack[-1], Instance):
                    list.extend(self.stack[-1], items)
            case b"s" | b"u":
                items = self.last(2) if opcode == b"s" else self.since_mark()
                _set_items(self.stack[-1], items)
            case b"b":
                state = self.stack.pop()
                if isinstance(self.stack[-1], Instance) and self.stack[-1].state is None:
                    self.stack[-1].state = state
            case _:
                return False
        return True

    def value(self, opcode: bytes) -> Any:
        if opcode in _GETS:
            return self.memo[self.number(_GETS[opcode])]
        if opcode in _NUMBERS:
            return self.number(_NUMBERS[opcode])
        if opcode in _TEXTS:
            return self.take(self.number(_TEXTS[opcode])).decode(errors="replace")
        if opcode in _CONSTANTS:
            return _CONSTANTS[opcode]
        if opcode in _TUPLES:
            return tuple(self.last(_TUPLES[opcode]))
        if opcode in _BYTES:
            return self.take(self.number(_BYTES[opcode]))
        if opcode in _LONGS:
            digits = self.take(self.number(_LONGS[opcode]))
            if len(digits) > _LONG_BYTES:
                return Instance("builtins.int", ())
            return int.from_bytes(digits, "little", signed=True)
        return self.compound(opcode)

    def compound(self, opcode: bytes) -> Any:
        match opcode:
            case b"t":
                return tuple(self.since_mark())
            case b"}":
                return {}
            case b"]" | b"\x8f":
                return []
            case b"l" | b"\x91":
                return self.since_mark()
            case b"2":
                return self.stack[-1]
            case b"c":
                return _name(self.line(), self.line())
            case b"\x93":
                return _name(*self.last(2))
            case b"Q":
                return self.stored(self.stack.pop())
            case b"R" | b"\x81":
                return self.call(*self.last(2))
            case b"\x92":
                return self.call(*self.last(3)[:2])
        raise ValueError(opcode)

    def call(self, maker: Any, arguments: Any) -> Any:
        if not isinstance(arguments, tuple):
            raise TypeError(type(arguments))
        name = maker.dotted if isinstance(maker, Name) else "an object"
        if name in self.makers and len(arguments) <= 16:
            return self.makers[name](*arguments)
        return Instance(name, arguments)


def _name(module: Any, name: Any) -> Name:
    if not (isinstance(module, str) and isinstance(name, str)):
        raise TypeError(type(module), type(name))
    return Name(f"{module[:200]}.{name[:200]}")


def _set_items(target: Any, items: list[Any]) -> None:
    if isinstance(target, Instance):  # a subclass of dict
        if not isinstance(target.state, dict):
            target.state = {}
        target = target.state
    if not isinstance(target, dict):
        raise TypeError(type(target))
    for key, value in zip(items[::2], items[1::2], strict=True):
        # Other keys name no weight, and hashing them can be made to take for ever.
        if isinstance(key, str) or (isinstance(key, int) and abs(key) < 2**32):
            target[key] = value
