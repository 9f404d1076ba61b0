"""The instructions of a whole step, as a trace records them. `csrc/program.h` runs them."""

import enum
from dataclasses import dataclass, field
from typing import NamedTuple

from mlxq.cpu.tiles import Matrix


class Op(enum.IntEnum):
    """In the order of `enum op` in C. Each comment gives the inputs; then the sizes."""

    NORM = 0  # x, gain, bias; a row's width, whether to centre it. The number is epsilon.
    ACTIVATE = 1  # x; an Activation
    COMBINE = 2  # a, b; a Combination, the columns, and how a and b vary
    SUM = 3  # x as [rows, terms, columns]; the columns, the terms
    SOFTMAX = 4  # x; a row's width
    PARTITION = 5  # x; a row's width, kth
    TAKE = 6  # x, indices into it
    JOIN = 7  # a, b
    ROPE = 8  # x, turns; a head's width, whether its pairs are adjacent
    STORE = 9  # keys, values; the cache
    PRODUCT = 10  # x, experts
    ATTEND = 11  # queries, sinks; the cache. The number is the scale.
    CONVOLVE = 12  # x, taps as [taps, channels]; the start of its state
    DELTA_RULE = 13  # queries, keys, values, decays, betas; the start of its state, a key's width


STATEFUL = (Op.STORE, Op.CONVOLVE, Op.DELTA_RULE)

Activation = enum.IntEnum(
    "Activation", "SILU GELU GELU_TANH SIGMOID TANH EXP SOFTPLUS SQRT", start=0
)
Combination = enum.IntEnum("Combination", "ADD SUBTRACT MULTIPLY DIVIDE MINIMUM MAXIMUM", start=0)
BY_ROW, BY_COLUMN = 1, 2  # how an input of COMBINE varies


class Span(NamedTuple):
    """Floats that follow one another in a value, which is one token's input or result."""

    value: int
    start: int
    width: int


Operand = Span | bytes | None  # bytes are constant float32s


@dataclass(frozen=True)
class Weights:
    """A matrix that can be compared with another without reading either."""

    matrix: Matrix = field(compare=False)
    identity: int


@dataclass(frozen=True)
class Instruction:
    op: Op
    out: Span | None
    inputs: tuple[Operand, ...]
    sizes: tuple[int, ...] = ()
    number: float = 0.0
    weights: Weights | None = None
    # The positions that a query sees, or 0 for all. A trace near a text's start need not show it.
    window: int = field(default=0, compare=False)


@dataclass(frozen=True)
class Lookup:
    """An input: the row of an embedding for the token, or for its position plus `shift`."""

    weights: Weights
    shift: int | None


@dataclass(frozen=True)
class Turns:
    """An input: the cosines, then the sines, of a rope at the token's position."""

    speeds: bytes  # float32 radians per position, for each pair
    scale: float


class HeadShape(NamedTuple):
    heads: int
    key_width: int
    value_width: int


@dataclass
class Trace:
    """What a model does with one token at `position`."""

    position: int = field(compare=False)
    instructions: list[Instruction] = field(default_factory=list)
    widths: list[int] = field(default_factory=list)  # of each value
    inputs: dict[Lookup | Turns, Span] = field(default_factory=dict)
    head_shapes: list[HeadShape] = field(default_factory=list)  # of each attention cache
    state_width: int = 0  # the floats that convolutions and the delta rule keep
    logits: Span | None = None

    def new_value(self, width: int) -> Span:
        self.widths.append(width)
        return Span(len(self.widths) - 1, 0, width)

    def input(self, source: Lookup | Turns, width: int) -> Span:
        if source not in self.inputs:
            self.inputs[source] = self.new_value(width)
        return self.inputs[source]

    def new_state(self, width: int) -> int:
        """Return where `width` more floats of recurrent state start."""
        self.state_width += width
        return self.state_width - width

    def windows(self) -> list[int]:
        """Return the positions that each attention cache must keep, or 0 for all."""
        seen: list[list[int]] = [[] for _ in self.head_shapes]
        for each in self.instructions:
            if each.op is Op.ATTEND:
                seen[each.sizes[0]].append(each.window)
        return [max(windows, default=0) if all(windows) else 0 for windows in seen]
