"""A forward pass over many batches that can be paused at any layer, and taken up again.

Each run starts at the top of the model. A block, or a part of one, that has finished for that
batch does not run again: its outcome is read back from disk, where it waits only as long as a
later block needs it. So the batches can go through the model a block at a time, whatever the
blocks hand each other, and only one batch is in memory.
"""

import copy
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, nullcontext
from dataclasses import dataclass
from typing import Any, Self

import mlx.core as mx
from mlx.utils import tree_map
from numpy.typing import NDArray

from mlxq.arrays import in_mlx, view
from mlxq.files.scratch import Scratch, Stored
from mlxq.network.blocks import Outcome, PartCall, Slot, intercepted, parts_of, with_arrays
from mlxq.network.layers import Call, Tap, Weights
from mlxq.network.streaming import StreamedNetwork
from mlxq.text.windows import Windows


class Pause(Exception):
    """Raised by a tap that has seen enough."""


@dataclass(frozen=True)
class _Placeholder:
    slot: Slot
    shape: tuple[int, ...]
    dtype: mx.Dtype


class _Shelf:
    """One slot's array for each batch. Those of the batch that is running stay in memory."""

    def __init__(self) -> None:
        self.arrays: dict[int, mx.array | Stored] = {}
        self._scratch: Scratch | None = None

    def get(self, batch: int, dtype: mx.Dtype | None = None) -> mx.array:
        array = self.arrays[batch]
        if isinstance(array, Stored):
            assert self._scratch is not None
            array = in_mlx(self._scratch.get(array))
        return copy.copy(array) if dtype is None or array.dtype == dtype else array.view(dtype)

    def put_away(self, batch: int) -> None:
        if isinstance(array := self.arrays.get(batch), mx.array):
            self._scratch = self._scratch or Scratch()
            self.arrays[batch] = self._scratch.put(view(array))

    def close(self) -> None:
        if self._scratch:
            self._scratch.close()


class Replay:
    """Use as a context manager. `weights` must not change for a layer that has been passed."""

    def __init__(
        self,
        streamed: StreamedNetwork,
        batches: Sequence[Windows],
        weights: Weights,
        inputs: Callable[[int], Mapping[str, Any]] = lambda batch: {},  # beside its tokens
        watching: Callable[[int], AbstractContextManager[None]] = lambda batch: nullcontext(),
    ) -> None:
        self._streamed, self._parts, self._inputs = streamed, parts_of(streamed), inputs
        self._batches, self._weights, self._watching = batches, weights, watching
        self._outcomes: list[dict[str, Outcome]] = [{} for _ in batches]  # with placeholders
        self._shelves: defaultdict[Slot, _Shelf] = defaultdict(_Shelf)
        self._expiring: defaultdict[str | None, list[Slot]] = defaultdict(list)
        for slot, user in self._parts.last_used_by.items():
            self._expiring[user].append(slot)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        for shelf in self._shelves.values():
            shelf.close()

    def advance(self, name: str, apply: Tap = Call.apply) -> None:
        """Take every batch up to the layer `name`, if this network calls it."""
        if name not in (places := self._streamed.places):
            return

        def tap(call: Call) -> mx.array:
            if places.get(call.layer.name, -1) >= places[name] and call.role != "embedding":
                raise Pause
            return apply(call)

        for batch in range(len(self._batches)):
            self.run(batch, tap, ExitStack())

    def states(self) -> Iterator[tuple[str, NDArray[Any]]]:
        """Yield what the finished parts have left for later ones, with a name for each."""
        for (part, place), shelf in self._shelves.items():
            for batch in shelf.arrays:
                yield f"{part} {place} {batch}", view(shelf.get(batch))

    def skip_to(self, name: str, states: Callable[[str], NDArray[Any]]) -> None:
        """As `advance`, with no weight read, given the `states` that a replay had there."""
        self.advance(name, Call.zeros)
        for (part, place), shelf in self._shelves.items():
            for batch in shelf.arrays:
                shelf.arrays[batch] = in_mlx(states(f"{part} {place} {batch}"))
                shelf.put_away(batch)

    def finish(self) -> Iterator[Any]:
        """Take each batch to the end, and yield the result: for text, the head's input."""
        return (self.run(batch, Call.apply, ExitStack()) for batch in range(len(self._batches)))

    def run(self, batch: int, tap: Tap, hooks: ExitStack) -> mx.array | None:
        """Go on until `tap` raises Pause, or else return the head's input.

        `tap` is given every layer that is not inside a finished part. What it puts on `hooks`
        is undone before the patches of the pass itself are.
        """

        def around(run: Callable[[], mx.array]) -> mx.array:
            answered = intercepted(self._parts.modules, lambda call: self._answer(batch, call))
            with hooks, self._watching(batch), answered:
                return run()

        try:
            tokens, inputs = self._batches[batch], self._inputs(batch)
            hidden = self._streamed.forward(tokens, tap, self._weights, around, inputs)
        except Pause:
            hidden = None
        for shelf in self._shelves.values():
            shelf.put_away(batch)
        return hidden

    def _answer(self, batch: int, call: PartCall) -> Any:
        outcomes = self._outcomes[batch]
        if call.name in outcomes:
            return call.conclude(tree_map(lambda x: self._restore(batch, x), outcomes[call.name]))

        def shelve(place: int, array: mx.array) -> _Placeholder:
            if (slot := (call.name, place)) in self._parts.last_used_by:
                mx.eval(array)
                self._shelves[slot].arrays[batch] = copy.copy(array)  # a model may add in place
            return _Placeholder(slot, array.shape, array.dtype)

        outcome = call.run()
        outcomes[call.name] = with_arrays(outcome, shelve)
        for slot in self._expiring[call.name]:
            self._shelves[slot].arrays.pop(batch, None)
            if not self._shelves[slot].arrays:
                self._shelves.pop(slot).close()
        return outcome[0]

    def _restore(self, batch: int, leaf: Any) -> Any:
        if not isinstance(leaf, _Placeholder):
            return leaf
        if (shelf := self._shelves.get(leaf.slot)) and batch in shelf.arrays:
            return shelf.get(batch, leaf.dtype)
        # Only finished parts take it. NaN, so that any other use could not pass unseen.
        value = float("nan") if mx.issubdtype(leaf.dtype, mx.floating) else 0
        return mx.broadcast_to(mx.array(value, leaf.dtype), leaf.shape)
