"""A model's blocks, the parts inside them, and how long each one's result is needed."""

import copy
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import Any
from weakref import WeakKeyDictionary

import mlx.core as mx
import mlx.nn as nn
from mlx.utils import tree_map

from mlxq.models.graph import lineage
from mlxq.network.layers import Call, overridden, tapped
from mlxq.network.streaming import ReachedHead, StreamedNetwork
from mlxq.patches import patched

# What a module returned, and the contents of its arguments that it can change, such as a cache.
Outcome = tuple[Any, list[dict[Any, Any]]]
Slot = tuple[str, int]  # a part, and the place of one array in its outcome


@dataclass(frozen=True)
class PartCall:
    name: str
    own: Callable[..., Any]  # the module's own code
    arguments: tuple[Any, ...]
    keywords: dict[str, Any]

    def run(self) -> Outcome:
        result = self.own(*self.arguments, **self.keywords)
        return result, [dict(state) for state in self._states()]

    def conclude(self, outcome: Outcome) -> Any:
        """Leave the arguments as `outcome` has them, and return its result."""
        for state, saved in zip(self._states(), outcome[1], strict=True):
            state.update(saved)
        return outcome[0]

    def arrays(self) -> list[mx.array]:
        return arrays_in((self.arguments, self.keywords, self._states()))

    def _states(self) -> list[dict[Any, Any]]:
        values = (*self.arguments, *self.keywords.values())
        changeable = (v for v in values if not isinstance(v, nn.Module))
        states = (v if isinstance(v, dict) else getattr(v, "__dict__", None) for v in changeable)
        return [state for state in states if state is not None]


@dataclass(frozen=True)
class Parts:
    """The modules that run once in a forward pass, and whose outcome can stand in for them.

    The outermost are the blocks, and any layers outside those.
    """

    modules: Mapping[str, nn.Module]
    block_of: Mapping[str, str]  # a layer -> the outermost part that it is in
    last_used_by: Mapping[Slot, str | None]  # None for the head; a slot that is absent has no use


_traced = WeakKeyDictionary[StreamedNetwork, Parts]()


def blocks_of(model: nn.Module) -> dict[str, nn.Module]:
    stack = {id(block) for block in getattr(model, "layers", [])}
    return {name: module for name, module in model.named_modules() if id(module) in stack}


def arrays_in(tree: Any) -> list[mx.array]:
    found: list[mx.array] = []
    with_arrays(tree, lambda place, array: found.append(array))
    return found


def with_arrays(tree: Any, change: Callable[[int, mx.array], Any]) -> Any:
    """Return `tree` with each array changed. `change` is also told its place among them."""
    places = iter(range(2**31))
    return tree_map(lambda x: change(next(places), x) if isinstance(x, mx.array) else x, tree)


@contextmanager
def intercepted(
    modules: Mapping[str, nn.Module], stand_in: Callable[[PartCall], Any]
) -> Iterator[None]:
    """Send every call of `modules` to `stand_in`."""
    name_of = {id(module): name for name, module in modules.items()}

    def members(base: Any) -> dict[str, Any]:
        def call(module: nn.Module, *arguments: Any, **keywords: Any) -> Any:
            own = base.__call__.__get__(module)
            return stand_in(PartCall(name_of[id(module)], own, arguments, keywords))

        return {"__call__": call}

    with overridden(modules, members):
        yield


def parts_of(streamed: StreamedNetwork) -> Parts:
    if streamed not in _traced:
        _traced[streamed] = _trace(streamed)
    return _traced[streamed]


def _trace(streamed: StreamedNetwork) -> Parts:
    """Run the model on a few tokens, with no weights."""
    candidates = _candidates(streamed)
    calls: list[tuple[str, tuple[str, ...]]] = []  # each with the parts around it
    around_layer: dict[str, tuple[str, ...]] = {}
    outcomes: dict[str, Outcome] = {}
    running: list[str] = []

    def record(call: PartCall) -> Any:
        calls.append((call.name, tuple(running)))
        running.append(call.name)
        outcome = call.run()
        outcomes[call.name] = with_arrays(
            outcome, lambda _, array: mx.zeros(array.shape, array.dtype)
        )
        running.pop()
        return outcome[0]

    def tap(call: Call) -> mx.array:
        around_layer.setdefault(call.layer.name, tuple(running))
        return call.zeros()

    def around(_: Callable[[], mx.array]) -> Any:
        with intercepted(candidates, record):
            return streamed.sample.run(streamed.network.model)

    streamed.forward(streamed.sample.tokens, tap, around=around)
    counts = Counter(name for name, _ in calls)
    once = {name for name in outcomes if counts[name] == 1}
    parents = {name: [p for p in outer if p in once] for name, outer in calls if name in once}
    outermost = {name: candidates[name] for name, outer in parents.items() if not outer}
    last_used_by = _last_uses(streamed, outermost, outcomes)
    for name, outer in parents.items():
        if outer:
            last_used_by |= {(name, n): outer[-1] for n in range(len(arrays_in(outcomes[name])))}
    block_of = {
        layer: next((part for part in outer if part in once), layer)
        for layer, outer in around_layer.items()
    }
    return Parts({name: candidates[name] for name in parents}, block_of, last_used_by)


def _candidates(streamed: StreamedNetwork) -> dict[str, nn.Module]:
    """Return the blocks, what holds layers inside them, and the layers that are in no block."""
    model = streamed.network.model
    modules, blocks = dict(model.named_modules()), blocks_of(model)
    candidates = dict(blocks)
    for name, layer in streamed.layers.items():
        owners = [name[:dot] for dot, letter in enumerate(name) if letter == "."]
        if block := next((owner for owner in owners if owner in blocks), None):
            inner = owners[owners.index(block) :]
            candidates |= {owner: modules[owner] for owner in inner if owner in modules}
        else:
            candidates[name] = layer.module
    return candidates


def _last_uses(
    streamed: StreamedNetwork, outermost: Mapping[str, nn.Module], outcomes: Mapping[str, Outcome]
) -> dict[Slot, str | None]:
    """Read from MLX's graph of the code between the blocks which results each block is given."""
    results: dict[Slot, mx.array] = {}
    uses: list[tuple[str | None, mx.array]] = []

    def stand_in(call: PartCall) -> Any:
        def fresh(place: int, array: mx.array) -> mx.array:
            results[call.name, place] = mx.ones(array.shape, array.dtype)
            return copy.copy(results[call.name, place])  # a model may add to it in place

        uses.extend((call.name, copy.copy(array)) for array in call.arrays())
        return call.conclude(with_arrays(outcomes[call.name], fresh))

    def tap(call: Call) -> mx.array:
        if streamed.is_head(call):
            uses.append((None, call.inputs))
            raise ReachedHead(call.inputs)
        return call.zeros() + call.inputs.sum()

    ids = mx.array(streamed.sample.tokens)
    with (
        suppress(ReachedHead),
        tapped(streamed.layers, ids, streamed.weight, tap),
        intercepted(outermost, stand_in),
        patched((mx, "eval", lambda *_: True)),  # which would erase the graph
    ):
        result = streamed.network.model(ids, **streamed.sample.inputs)
        uses.extend((None, array) for array in arrays_in(result))
    traced = lineage(results, {n: array for n, (_, array) in enumerate(uses)})
    return {slot: uses[n][0] for n, found in traced.items() for slot in found.inputs}
