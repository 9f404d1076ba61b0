"""Symbolic arrays: they hold no values, and record in a trace what a model does with them."""

import math
from collections.abc import Callable, Sequence
from functools import partialmethod
from typing import Any, NoReturn, Self

import mlx.core as mx
import numpy as np
from numpy.typing import NDArray

from mlxq.arrays import FLOAT_TYPES, floats
from mlxq.cpu.instructions import (
    BY_COLUMN,
    BY_ROW,
    Activation,
    Combination,
    Instruction,
    Op,
    Operand,
    Span,
    Trace,
)


class Untraceable(Exception):
    """A model does something for which the whole step has no instruction."""


def require(condition: object, otherwise: str) -> None:
    if not condition:
        raise Untraceable(otherwise)


class Traced(str):
    """Anything that a model is given in an array's place.

    It is a `str` because MLX's ops refuse one, while a function under `mx.compile` lets it through.
    """

    def __new__(cls, *arguments: Any) -> Self:
        return super().__new__(cls, cls.__name__)

    def _refuse(self, *arguments: Any) -> NoReturn:
        raise Untraceable("the model looks at an array's values")

    # A string would answer these, and the model would go on with the wrong answer.
    __bool__ = __len__ = __iter__ = __contains__ = __eq__ = __ne__ = _refuse
    __lt__ = __le__ = __gt__ = __ge__ = __mod__ = _refuse
    __hash__ = object.__hash__


class Symbol(Traced):
    """An array of one token of one text. `places` gives each element's place in a value.

    So NumPy does all the reshaping, transposing and slicing, and none of it is left to run.
    """

    def __init__(self, trace: Trace, value: int, places: NDArray[Any], dtype: mx.Dtype) -> None:
        self.trace, self.value, self.places, self.dtype = trace, value, places, dtype
        self.shape, self.ndim, self.size = places.shape, places.ndim, places.size

    @classmethod
    def of(cls, trace: Trace, span: Span, shape: Sequence[int], dtype: Any = mx.float32) -> Self:
        return cls(trace, span.value, np.arange(span.width).reshape(shape), dtype)

    def span(self) -> Span:
        """Return where the elements lie in order, gathering them first if they do not."""
        places = self.places.ravel()
        if (places[1:] - places[:-1] == 1).all():
            return Span(self.value, int(places[0]), self.size)
        return self.gathered().span()

    def gathered(self) -> "Symbol":
        whole = Span(self.value, 0, self.trace.widths[self.value])
        require(whole.width <= 2**24, "an array is too wide for indices in float32")
        return self.emit(Op.TAKE, [whole, operand(self.places)], dtype=self.dtype)

    def emit(
        self,
        op: Op,
        inputs: Sequence[Any],
        *sizes: int,
        shape: Sequence[int] | None = None,
        dtype: Any = mx.float32,
        **settings: Any,
    ) -> "Symbol":
        """Record an instruction, and return its result, which by default has this one's shape."""
        shape = self.shape if shape is None else shape
        operands = tuple(map(operand, inputs))
        out = self.trace.new_value(math.prod(shape))
        self.trace.instructions.append(Instruction(op, out, operands, sizes, **settings))
        return Symbol.of(self.trace, out, shape, dtype)

    def view(self, move: Callable[..., Any], *arguments: Any, **keywords: Any) -> "Symbol":
        places = np.asarray(move(self.places, *arguments, **keywords))
        return Symbol(self.trace, self.value, places, self.dtype)

    def __getitem__(self, index: Any) -> "Symbol":
        parts = index if isinstance(index, tuple) else (index,)
        is_plain = all(
            isinstance(part, int | slice) or part is None or part is ... for part in parts
        )
        require(is_plain, "an array is indexed by another")
        return self.view(np.ndarray.__getitem__, index)

    def reshape(self, *shape: Any) -> "Symbol":
        return self.view(np.ndarray.reshape, *shape)

    def transpose(self, *axes: Any) -> "Symbol":
        return self.view(np.ndarray.transpose, *axes)

    swapaxes = partialmethod(view, np.swapaxes)
    moveaxis = partialmethod(view, np.moveaxis)
    squeeze = partialmethod(view, np.squeeze)

    def flatten(self, start_axis: int = 0, end_axis: int = -1) -> "Symbol":
        return self.reshape(*self.shape[:start_axis], -1, *self.shape[end_axis:][1:])

    def split(self, indices_or_sections: Any, axis: int = 0) -> list["Symbol"]:  # type: ignore[override]
        parts = np.split(self.places, indices_or_sections, axis)
        return [Symbol(self.trace, self.value, part, self.dtype) for part in parts]

    def astype(self, dtype: mx.Dtype) -> "Symbol":
        """Return the array as it is: activations stay float32."""
        require((dtype in FLOAT_TYPES) == (self.dtype in FLOAT_TYPES), "floats become integers")
        return self

    @property
    def at(self) -> "_Part":
        return _Part(self, ...)

    def activate(self, kind: Activation) -> "Symbol":
        return self.emit(Op.ACTIVATE, [self], kind)

    def combine(self, kind: Combination, other: Any, is_second: bool = False) -> "Symbol":
        """Return `kind` of this array and a symbol or a constant, broadcast as MLX would."""
        require(self.dtype in FLOAT_TYPES, "the model computes with indices")
        other = other if isinstance(other, Symbol) else constant(other)
        pair = [other, self] if is_second else [self, other]
        shape = np.broadcast_shapes(self.shape, other.shape)
        for axis in range(len(shape) + 1):
            varies = [_variation(each.shape, shape, axis) for each in pair]
            if None not in varies:
                sizes: list[Any] = [kind, math.prod(shape[axis:]), *varies]
                return self.emit(Op.COMBINE, pair, *sizes, shape=shape)
        raise Untraceable(f"shapes {self.shape} and {other.shape} are combined")

    __add__ = __radd__ = partialmethod(combine, Combination.ADD)
    __mul__ = __rmul__ = partialmethod(combine, Combination.MULTIPLY)
    __sub__ = partialmethod(combine, Combination.SUBTRACT)
    __rsub__ = partialmethod(combine, Combination.SUBTRACT, is_second=True)
    __truediv__ = partialmethod(combine, Combination.DIVIDE)
    __rtruediv__ = partialmethod(combine, Combination.DIVIDE, is_second=True)
    __neg__ = partialmethod(combine, Combination.MULTIPLY, -1)

    def __pow__(self, power: int) -> "Symbol":
        require(power in (1, 2, 3), f"an array is raised to the power of {power}")
        return self if power == 1 else self.combine(Combination.MULTIPLY, self ** (power - 1))

    square = partialmethod(__pow__, 2)

    def __matmul__(self, weight: mx.array) -> mx.array:
        return mx.matmul(self, weight)  # type: ignore[arg-type]

    def sum(self, axis: int, keepdims: bool = False) -> "Symbol":
        axis %= self.ndim
        before, terms, after = self.shape[:axis], self.shape[axis], self.shape[axis + 1 :]
        shape = (*before, *[1] * keepdims, *after)
        return self.emit(Op.SUM, [self], math.prod(after), terms, shape=shape)

    def mean(self, axis: int, keepdims: bool = False) -> "Symbol":
        return self.sum(axis, keepdims).combine(Combination.DIVIDE, self.shape[axis])


class _Part:
    """`x.at[index]`, with which ropes scale the columns that they turn."""

    def __init__(self, x: Symbol, index: Any) -> None:
        self._x, self._index = x, index

    def __getitem__(self, index: Any) -> "_Part":
        return _Part(self._x, index)

    def multiply(self, factor: Any) -> Symbol:
        factors = np.ones(self._x.shape, np.float32)
        factors[self._index] = constant(factor)
        return self._x.combine(Combination.MULTIPLY, factors)


def constant(x: Any) -> NDArray[np.float32]:
    require(isinstance(x, mx.array | np.ndarray | int | float), f"a {type(x).__name__} is used")
    return floats(x) if isinstance(x, mx.array) else np.asarray(x, np.float32)


def operand(x: Any) -> Operand:
    if x is None or isinstance(x, Span | bytes):
        return x
    return x.span() if isinstance(x, Symbol) else constant(x).tobytes()


def _variation(shape: tuple[int, ...], whole: tuple[int, ...], axis: int) -> int | None:
    """Return how `shape` varies over `whole`, taken as rows of the axes from `axis` on.

    None if it varies over only some of the rows or columns.
    """
    shape, varies = (1,) * (len(whole) - len(shape)) + shape, 0
    for part, flag in ((slice(axis), BY_ROW), (slice(axis, None), BY_COLUMN)):
        if shape[part] == whole[part]:
            varies |= flag
        elif math.prod(shape[part]) > 1:
            return None
    return varies
