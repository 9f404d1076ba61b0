"""The processes that `mlx.launch` started together, and the messages between them."""

import contextlib
import functools
import os
import signal
import threading
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import mlx.core as mx
import numpy as np

from mlxq.errors import MlxqError

JOIN_SECONDS = 120
_FLOATS = (mx.float32, mx.float16, mx.bfloat16)


@dataclass(frozen=True)
class Ranks:
    """Every method waits for its peers, and raises MlxqError if one of them has stopped.

    Each exchange is evaluated alone: once MLX's ring has reported a lost peer, any further
    exchange on that socket waits forever. So after an error, exit without calling another.
    """

    group: mx.distributed.Group

    @property
    def rank(self) -> int:
        return self.group.rank()

    @property
    def size(self) -> int:
        return self.group.size()

    def all_gather(self, data: bytes) -> list[bytes]:
        """Every rank's `data`, in order of rank. They may differ in length, or be empty."""
        lengths = self._gather(np.array([len(data)], np.int64))[:, 0]
        padded = np.zeros(max(1, lengths.max()), np.uint8)
        padded[: len(data)] = np.frombuffer(data, np.uint8)
        return [row[:n].tobytes() for row, n in zip(self._gather(padded), lengths, strict=True)]

    def pass_on(self, array: mx.array) -> None:
        """Send floats to the next rank of the ring, which must `take_over` them."""
        mx.eval(array)  # so that a fault in computing it is not blamed on the peer
        following = (self.rank + 1) % self.size
        for message in (mx.array([_FLOATS.index(array.dtype)], mx.int32), array):
            self._finish(mx.distributed.send(message, following, group=self.group, stream=mx.cpu))

    def take_over(self, shape: Sequence[int]) -> mx.array:
        """What the rank before this one passes on, in the type that it had there."""
        return self._receive(shape, _FLOATS[int(self._receive((1,), mx.int32))])

    def _receive(self, shape: Sequence[int], dtype: mx.Dtype) -> mx.array:
        previous = (self.rank - 1) % self.size
        return self._finish(
            mx.distributed.recv(shape, dtype, previous, group=self.group, stream=mx.cpu)
        )

    def _gather(self, row: np.ndarray) -> np.ndarray:
        # On the CPU's stream, because Metal kills a command that waits for a slow peer.
        rows = mx.distributed.all_gather(mx.array(row[None]), group=self.group, stream=mx.cpu)
        return np.asarray(self._finish(rows))

    def _finish(self, exchange: mx.array) -> mx.array:
        try:
            mx.eval(exchange)
        except RuntimeError as error:
            raise MlxqError(
                f"Rank {self.rank} of {self.size} stops, because another rank has: {error}."
            ) from error
        return exchange


@functools.cache
def join_ranks() -> Ranks | None:
    """This process's group if it is one of several ranks, else None.

    Call it before any work that can fail, so that the other ranks notice the failure.
    """
    if not _launched():
        return None
    try:
        with _interrupted_after(JOIN_SECONDS):
            group = mx.distributed.init(strict=True)
    except (RuntimeError, ValueError, TimeoutError) as error:
        raise MlxqError(f"This rank cannot reach the others: {error}") from error
    return Ranks(group) if group.size() > 1 else None


def _launched() -> bool:
    hostfile = Path(os.environ.get("MLX_HOSTFILE", ""))
    if hostfile.is_file() and not hostfile.read_bytes().strip():
        return False  # mlx.launch with one host
    return "MLX_RANK" in os.environ or "OMPI_COMM_WORLD_RANK" in os.environ


@contextlib.contextmanager
def _interrupted_after(seconds: int) -> Iterator[None]:
    """The ring waits without limit for a peer to connect. Only a signal ends that wait."""
    if threading.current_thread() is not threading.main_thread():
        yield
        return

    def give_up(*_: object) -> None:
        raise TimeoutError(f"no answer in {seconds} seconds.")

    previous = signal.signal(signal.SIGALRM, give_up)
    signal.alarm(seconds)
    try:
        yield
    finally:
        signal.alarm(0)
        signal.signal(signal.SIGALRM, previous)
