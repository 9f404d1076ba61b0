"""Tells the zeros that a stopped download leaves in a file from those that a model may hold."""

import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

Bytes = NDArray[np.uint8]
Read = Callable[[int, int], Bytes]  # from an offset, so many bytes

# Biases, zero points, a LoRA that training never reached, and an optimizer's state.
_MAY_BE_ZERO = re.compile(
    r"bias|zero_point|qzeros|g_idx|lora_[bB]|lora_embedding_A|exp_avg|momentum_buffer"
)
_VOCABULARY_TABLE = re.compile(r"embed|embd|\bwte\b|lm_head|^(output|output_head|head)\.|ff_out")
_PAGE_BYTES = 4000  # so many zeros are damage wherever they start
_RAGGED_BYTES = 256  # and so many, if they start inside a row
_GLANCE_BYTES = 64
_PIECE_BYTES = 2**24


@dataclass(frozen=True)
class Stored:
    """Where a tensor lies in its file."""

    name: str
    shape: tuple[int, ...]
    offset: int
    nbytes: int
    storage: int  # the offset of the range that it shares with other tensors, or else its own

    @property
    def row_bytes(self) -> int:
        """The size of an item of the first axis; a vector is one row."""
        return self.nbytes // self.shape[0] if len(self.shape) > 1 else self.nbytes


def zero_tail(tensors: Iterable[Stored], read: Read, token_count: Callable[[], int]) -> str | None:
    """Return the name of a tensor that zeros at the end of its file have damaged."""
    unexplained = 0
    for tensor in sorted(tensors, key=lambda each: each.offset + each.nbytes, reverse=True):
        count = _trailing_zeros(tensor, read)
        is_whole = count == tensor.nbytes
        if not (_MAY_BE_ZERO.search(tensor.name) and is_whole):
            is_ragged = count % tensor.row_bytes >= _GLANCE_BYTES
            unexplained += count - (0 if is_ragged else _padding_bytes(tensor, count, token_count))
            if unexplained >= (_RAGGED_BYTES if is_ragged else _PAGE_BYTES):
                return tensor.name
        if not is_whole:
            break
    return None


def zero_matrix(tensor: Stored, offset: int, data: Bytes, read: Read) -> str | None:
    """Return words for a matrix of zeros that `data`, read from `offset`, shows the tensor to hold.

    Each expert of a stack is a matrix.
    """
    if (
        sum(size > 1 for size in tensor.shape) < 2
        or not len(data)
        or _MAY_BE_ZERO.search(tensor.name)
    ):
        return None
    is_blank = not (data[:_GLANCE_BYTES].any() or data.any())
    if is_blank and _trailing_zeros(tensor, read) == tensor.nbytes:
        return tensor.name
    size = tensor.row_bytes
    is_stack = len(tensor.shape) == 3 or tensor.name.endswith("_blocks")
    if is_stack and size >= _PAGE_BYTES and not len(data) % size:
        items = data.reshape(-1, size)
        for place in np.flatnonzero(~items[:, :_GLANCE_BYTES].any(axis=1)):
            if not items[place].any():
                return f"matrix {(offset - tensor.offset) // size + place} of {tensor.name}"
    return None


def _trailing_zeros(tensor: Stored, read: Read) -> int:
    count, step = 0, _GLANCE_BYTES
    while size := min(step, tensor.nbytes - count):
        piece = read(tensor.offset + tensor.nbytes - count - size, size)
        if piece.any():
            return count + int(np.argmax(piece[::-1] != 0))
        count, step = count + size, min(64 * step, _PIECE_BYTES)
    return count


def _padding_bytes(tensor: Stored, zeros: int, token_count: Callable[[], int]) -> int:
    """Return how many of a tensor's last `zeros` bytes fill rows that stand for no token."""
    if zeros < _RAGGED_BYTES or len(tensor.shape) != 2 or not _VOCABULARY_TABLE.search(tensor.name):
        return 0
    return min(zeros, max(0, tensor.shape[0] - token_count()) * tensor.row_bytes)
