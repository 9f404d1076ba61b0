"""Turns a trace into a program for the kernels: what to leave out, its order, and its memory."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from mlxq.arrays import Floats
from mlxq.cpu import backend
from mlxq.cpu.instructions import STATEFUL, Instruction, Lookup, Op, Operand, Span, Trace
from mlxq.cpu.ops import rope_turns
from mlxq.cpu.tiles import look_up

_INPUTS, _SIZES = 5, 4  # of an instruction in C
_IN_RESULT = -1  # the offset of the logits, which are kept out of the frames
_LINE = 16  # floats in a cache line
_IN_PLACE = (Op.NORM, Op.ACTIVATE, Op.COMBINE, Op.SOFTMAX, Op.ROPE)


class Program:
    """Runs a trace on any tokens. Each has a frame of floats, in which every value has a place."""

    def __init__(self, trace: Trace) -> None:
        assert trace.logits
        instructions = _products_together(_needed(trace.instructions, trace.logits))
        self._offsets, width = _place_values(trace, instructions, trace.logits)
        # An odd number of lines keeps the tokens' frames from competing for the same cache sets.
        self._frame_width = (width // _LINE | 1) * _LINE
        self._inputs, self.vocabulary = trace.inputs, trace.logits.width
        self._length = len(instructions)
        stateful = [index for index, each in enumerate(instructions) if each.op in STATEFUL]
        self._length_without_logits = stateful[-1] + 1
        self._bound = backend.kernels.program(
            tuple(map(self._encoded, instructions)),
            tuple(trace.head_shapes),
            self._frame_width,
            self.vocabulary,
            trace.state_width,
        )

    def frames(self, tokens: NDArray[Any], positions: NDArray[Any]) -> Floats:
        """Return [tokens, a frame's width], with each token's embeddings and ropes in place."""
        frames = np.empty((len(tokens), self._frame_width), np.float32)
        for source, span in self._inputs.items():
            if isinstance(source, Lookup):
                values = np.empty((len(tokens), span.width), np.float32)
                rows = tokens if source.shift is None else positions + source.shift
                look_up(source.weights.matrix, rows, values)
            else:
                values = rope_turns(positions, np.frombuffer(source.speeds, "f"), source.scale)
            offset = self._offsets[span.value]
            frames[:, offset : offset + span.width] = values
        return frames

    def run(self, sequences: tuple[Any, ...], frames: Floats, logits: Floats | None) -> None:
        """Without `logits` to write, stop once the caches are written."""
        length = self._length_without_logits if logits is None else self._length
        backend.kernels.run_program(self._bound, length, sequences, frames, logits)

    def _encoded(self, each: Instruction) -> tuple[Any, ...]:
        inputs = [*each.inputs, *[None] * _INPUTS][:_INPUTS]
        sizes = [*each.sizes, each.window, *[0] * _SIZES][:_SIZES]
        operands = self._located(each.out), tuple(map(self._located, inputs))
        return each.op, *operands, tuple(sizes), each.number, each.weights and each.weights.matrix

    def _located(self, operand: Operand) -> Any:
        if isinstance(operand, Span):
            return self._offsets[operand.value] + operand.start, operand.width
        return operand and np.frombuffer(operand, np.float32)


def _spans_read(instruction: Instruction) -> Iterator[Span]:
    return (operand for operand in instruction.inputs if isinstance(operand, Span))


def _needed(instructions: Sequence[Instruction], logits: Span) -> list[Instruction]:
    """Return the instructions on which the logits or the caches depend."""
    wanted, kept = {logits.value}, []
    for each in reversed(instructions):
        if each.op in STATEFUL or (each.out and each.out.value in wanted):
            wanted.update(span.value for span in _spans_read(each))
            kept.append(each)
    return kept[::-1]


def _products_together(instructions: Sequence[Instruction]) -> list[Instruction]:
    """Move each product up to the first that has its input, as the kernels run those at once."""
    firsts: dict[tuple[Operand, ...], int] = {}
    order = []
    for index, each in enumerate(instructions):
        place = firsts.setdefault(each.inputs, index) if each.weights else index
        order.append((place, each.weights.matrix.group_size if each.weights else 0, index))
    return [instructions[index] for *_, index in sorted(order)]


def _place_values(
    trace: Trace, instructions: Sequence[Instruction], logits: Span
) -> tuple[dict[int, int], int]:
    """Return each value's offset in a frame, and the frame's width. Dead values make room."""
    last_read = {
        span.value: at for at, each in enumerate(instructions) for span in _spans_read(each)
    }
    # A value's home is itself, or the home of an input that it is written over.
    homes = {span.value: span.value for span in trace.inputs.values()}
    lives = {value: [-1, last_read.get(value, -1)] for value in homes}
    for at, each in enumerate(instructions):
        if each.out:
            read = list(_spans_read(each)) if each.op in _IN_PLACE else []
            spare = (s.value for s in read if last_read[s.value] == at and _fills(s, each, trace))
            home = homes[each.out.value] = homes.get(next(spare, -1), each.out.value)
            lives.setdefault(home, [at, at])[1] = last_read.get(each.out.value, at)

    offsets, width = {homes[logits.value]: _IN_RESULT}, _LINE
    taken: list[tuple[int, int, int]] = []  # each living home's offset, end, and last reading
    for home, (born, last) in lives.items():
        if home in offsets:
            continue
        taken = sorted(each for each in taken if each[2] >= born)
        size, offset = -(-trace.widths[home] // _LINE) * _LINE, 0
        for start, end, _ in taken:
            if start - offset >= size:
                break
            offset = end
        taken.append((offset, offset + size, last))
        offsets[home], width = offset, max(width, offset + size)
    return {value: offsets[home] for value, home in homes.items()}, width


def _fills(span: Span, instruction: Instruction, trace: Trace) -> bool:
    """Whether the result has just this input's size, and no other input is a part of it.

    A norm or a rope writes before it reads its later inputs, so only its first will do.
    """
    return (
        instruction.out is not None
        and (instruction.op is Op.COMBINE or span == instruction.inputs[0])
        and span.width == instruction.out.width == trace.widths[span.value]
        and all(other == span or other.value != span.value for other in _spans_read(instruction))
    )
