"""A source's shards, each fetched shortly before its turn and deleted piece by piece after it.

A piece is a range of a shard that is needed until the same turn. Each is a file of its own, so a
shard that holds layers far apart keeps only those that are still to come.
"""

import hashlib
import math
import os
import shutil
import threading
from bisect import bisect_right
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from concurrent.futures import Future
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from mlxq.errors import DamagedPart, MlxqError
from mlxq.hub.outline import StandIn

END = math.inf  # the turn of what is read once all the blocks are done
_NEVER = -1


@dataclass
class Piece:
    start: int
    stop: int
    first: float  # the turns in which it is read
    last: float


class _Shard:
    def __init__(self, stand_in: StandIn, used: Iterable[Piece]) -> None:
        self.stand_in, self.pieces = stand_in, _tiled(used, stand_in.remote.size)
        self.first = min((piece.first for piece in self.pieces), default=END)
        self.key = hashlib.sha256(stand_in.remote.name.encode()).hexdigest()[:16]
        self.fetching: Future[None] | None = None

    def within(self, start: int, stop: int) -> list[Piece]:
        first = bisect_right(self.pieces, start, key=lambda piece: piece.stop)
        return self.pieces[first : bisect_right(self.pieces, stop - 1, key=lambda p: p.start)]


class Shards:
    """`used` has what is read of each stand-in, and when."""

    def __init__(
        self, stand_ins: Mapping[Path, StandIn], used: Iterable[tuple[Path, Piece]]
    ) -> None:
        pieces = defaultdict[Path, list[Piece]](list)
        for file, piece in used:
            pieces[file].append(piece)
        self._all = [_Shard(each, pieces[file]) for file, each in stand_ins.items()]
        in_use = (shard for shard in self._all if any(p.last != _NEVER for p in shard.pieces))
        self._order = sorted(in_use, key=lambda shard: shard.first)
        self._turn, self._folder = 0.0, Path()
        self._latest: threading.Thread | None = None
        self._lock, self._has_ended = threading.Lock(), False

    def peak_bytes(self) -> int:
        """Return the most that is on the disk at once."""

        def held(turn: float) -> int:
            pieces = (piece for shard in self._wanted_in(turn) for piece in shard.pieces)
            return sum(piece.stop - piece.start for piece in pieces if piece.last >= turn)

        return max(map(held, {shard.first for shard in self._order} | {0}))

    @contextmanager
    def kept_in(self, folder: Path) -> Iterator[None]:
        """Inside, the stand-ins are read from pieces in `folder`, which a later run finds again."""
        self._folder = folder
        folder.mkdir(exist_ok=True)
        for shard in self._all:
            mark, remote = folder / shard.key, shard.stand_in.remote
            if mark.exists() and mark.read_text() != remote.held_digest():
                raise DamagedPart(remote.name)
            shard.stand_in.read = partial(self._read, shard)
        try:
            yield
        finally:
            with self._lock:  # a fetch may be asleep for minutes, so it is not waited for
                self._has_ended = True

    def begin(self, turn: int) -> None:
        """Delete what only earlier turns needed, wait for this turn's, and start on the next."""
        self._turn = turn
        for shard in self._all:
            for piece in shard.pieces:
                if piece.last < turn and not (shard.fetching and not shard.fetching.done()):
                    self._file(shard, piece).unlink(missing_ok=True)
        for shard in self._wanted_in(turn):
            self._start(shard)
        for shard in self._order:
            if shard.first <= turn:
                self._wait_for(shard)

    def _wanted_in(self, turn: float) -> list[_Shard]:
        return self._order[: bisect_right(self._order, turn, key=lambda each: each.first) + 1]

    def _file(self, shard: _Shard, piece: Piece) -> Path:
        return self._folder / f"{shard.key}-{piece.start}"

    def _start(self, shard: _Shard) -> Future[None]:
        def fetch(before: threading.Thread | None, turn: float, done: Future[None]) -> None:
            try:
                if before:
                    before.join()
                self._fetch(shard, turn)
                done.set_result(None)
            except BaseException as error:
                done.set_exception(error)

        if shard.fetching is None:
            shard.fetching = Future()
            given = self._latest, self._turn, shard.fetching
            self._latest = threading.Thread(target=fetch, args=given, daemon=True)
            self._latest.start()
        return shard.fetching

    def _wait_for(self, shard: _Shard) -> None:
        """A fetch ahead may have failed long ago, so it gets another try."""
        failure = shard.fetching and shard.fetching.done() and shard.fetching.exception()
        if failure and not isinstance(failure, DamagedPart):
            shard.fetching = None
        self._start(shard).result()

    @contextmanager
    def _writing(self) -> Iterator[None]:
        with self._lock:
            if self._has_ended:
                raise MlxqError("The conversion has ended.")
            yield

    def _read(self, shard: _Shard, offset: int, count: int) -> bytes:
        self._wait_for(shard)
        pieces, parts = shard.within(offset, offset + count), []
        if lacking := [piece for piece in pieces if not self._file(shard, piece).exists()]:
            for piece in lacking:  # no turn foresaw this read, so it may well come again
                piece.last = END
            shard.fetching = None
            self._wait_for(shard)
        for piece in pieces:
            start, stop = max(offset, piece.start), min(offset + count, piece.stop)
            with self._file(shard, piece).open("rb") as file:
                file.seek(start - piece.start)
                parts.append(file.read(stop - start))
        return b"".join(parts)

    def _fetch(self, shard: _Shard, turn: float) -> None:
        """Pieces get their names only once the whole shard has matched its checksum."""
        wanted = (piece for piece in shard.pieces if piece.last >= turn)
        if not (lacking := {p.start for p in wanted if not self._file(shard, p).exists()}):
            return
        drafts, mark = self._folder / "arriving", self._folder / shard.key
        with self._writing():
            shutil.rmtree(drafts, ignore_errors=True)
            drafts.mkdir()
            if not mark.exists():
                (drafts / mark.name).write_text(shard.stand_in.remote.held_digest())

        def take(offset: int, data: bytes) -> None:
            pieces = shard.within(offset, offset + len(data))
            with self._writing():
                for piece in (piece for piece in pieces if piece.start in lacking):
                    draft = drafts / self._file(shard, piece).name
                    with draft.open("wb" if offset <= piece.start else "ab") as file:
                        file.write(data[max(0, piece.start - offset) : piece.stop - offset])

        shard.stand_in.remote.download(take)
        with self._writing():
            for draft in sorted(drafts.iterdir()):
                with draft.open("rb") as file:
                    os.fsync(file.fileno())
                draft.replace(self._folder / draft.name)


def _tiled(used: Iterable[Piece], size: int) -> list[Piece]:
    """Return pieces that cover a file: those that are `used`, joined, and what lies between."""
    pieces = [Piece(0, 0, END, _NEVER)]
    for piece in (*sorted(used, key=lambda each: each.start), Piece(size, size, END, _NEVER)):
        before = pieces[-1]
        if piece.start < before.stop or (piece.start, piece.last) == (before.stop, before.last):
            before.stop = max(before.stop, piece.stop)
            before.first, before.last = min(before.first, piece.first), max(before.last, piece.last)
        else:
            pieces += [Piece(before.stop, piece.start, END, _NEVER), piece]
    return [piece for piece in pieces if piece.stop > piece.start]
