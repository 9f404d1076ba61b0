"""One step for several texts, with the weights read once."""

import contextlib
import math
from collections.abc import Iterator, Sequence
from typing import Any

import mlx.core as mx
from mlx_lm.models.cache import ArraysCache, KVCache, RotatingKVCache

from mlxq.errors import MODEL_FAULTS, MlxqError
from mlxq.models.corrections.ropes import long_text
from mlxq.runtime.kv_cache import Context
from mlxq.runtime.model import LoadedModel

_FREE_PADDING = 1024  # positions of each text, which cost little time
_PROBES = ([1, 2, 3, 4, 5], [3, 2])
_PROBE_TOLERANCE = 0.25  # of the logits' spread: rounding may turn a mixture's routing


class Batch:
    """Our CPU decoder steps on each text's own cache. MLX's ops need them merged into one."""

    def __init__(self, model: LoadedModel, most_padding: float = math.inf) -> None:
        """Merged caches are padded to the longest, by up to `most_padding` positions in all."""
        self._network, self._most_padding = model.network, most_padding
        self.pads = not getattr(model.network, "has_whole_step", False)
        self._merged: dict[tuple[Context, ...], list[Any]] = {}
        self._groups: list[tuple[Context, ...]] = []
        self._members: list[tuple[Context, bool | None]] = []
        self.is_possible = not self.pads or self._merging_works(model)

    def groups(self, contexts: Sequence[Context]) -> list[tuple[Context, ...]]:
        """Return the groups of two or more of `contexts` that can step together.

        Each of the others has its own cache back, and steps alone.
        """
        members = [(context, context.batch_kind(self._network)) for context in contexts]
        if members != self._members:
            self.release()
            self._members = members
            for kind in (False, True) if self.is_possible else ():
                alike = [context for context, own in members if own is kind]
                self._groups += [group for group in self._split(alike) if len(group) > 1]
        return self._groups

    def step(self, group: tuple[Context, ...], tokens: Sequence[int]) -> list[mx.array]:
        """Append one token to each context, and return each one's logits [1, 1, vocabulary]."""
        try:
            with long_text(bool(group[0].batch_kind(self._network))):
                if self.pads:
                    given = mx.array([[token] for token in tokens], mx.uint32)
                    logits = self._network(given, cache=self._merged_cache(group))
                else:
                    caches = [context.layers for context in group]
                    logits = self._network.step([[token] for token in tokens], caches)[:, None]
            mx.eval(rows := [logits[row : row + 1] for row in range(len(group))])
        except MODEL_FAULTS as error:
            self._merged.pop(group, None)
            raise group[0].failure(error) from error
        for context, token in zip(group, tokens, strict=True):
            context.count_in(token)
        return rows

    def release(self) -> None:
        """Give each context its own cache back."""
        self._members, self._groups = [], []
        while self._merged:
            group, merged = self._merged.popitem()
            while merged:  # layer by layer, so that little is in memory twice
                layer = merged.pop(0)
                own = [_compacted(layer.extract(row)) for row in range(len(group))]
                mx.eval([each.state for each in own])
                for context, each in zip(group, own, strict=True):
                    context.layers.append(each)

    def _merged_cache(self, group: tuple[Context, ...]) -> list[Any]:
        if group not in self._merged:
            merged = self._merged[group] = []
            while group[0].layers:
                own = [context.layers.pop(0) for context in group]
                merged.append(own[0].merge(own))
                mx.eval(merged[-1].state)
        return self._merged[group]

    def _split(self, contexts: list[Context]) -> Iterator[tuple[Context, ...]]:
        if not self.pads:
            yield tuple(contexts)
            return
        group: list[Context] = []
        spare, padding = self._most_padding, 0
        for context in sorted(contexts, key=lambda each: len(each.tokens)):
            if not all(map(_can_merge, leaves(context.layers))):
                continue
            used = sum(len(each.tokens) for each in (*group, context))
            needed = len(context.tokens) * (len(group) + 1) - used
            if needed > min(spare, used + _FREE_PADDING * len(group)):  # it steps with longer ones
                yield tuple(group)
                group, spare, needed = [], spare - padding, 0
            group.append(context)
            padding = needed
        yield tuple(group)

    def _merging_works(self, model: LoadedModel) -> bool:
        """Whether texts of two lengths get their own logits. Some classes take one position."""
        self.is_possible = True
        with contextlib.suppress(MlxqError, *MODEL_FAULTS):
            contexts = [model.new_context() for _ in _PROBES]
            for context, tokens in zip(contexts, _PROBES, strict=True):
                context.prefill([token % model.vocabulary for token in tokens])
            alone = {context: context.fork(context.tokens).run([0]) for context in contexts}
            for group in self.groups(contexts):
                rows = zip(self.step(group, [0, 0]), group, strict=True)
                self.release()
                return all(_agree(logits, alone[context]) for logits, context in rows)
        self._merged.clear()
        self.release()
        return False


def leaves(layers: Sequence[Any]) -> Iterator[Any]:
    """Give each cache of `layers`, some of which hold several."""
    for layer in layers:
        yield from leaves(layer.caches) if hasattr(layer, "caches") else [layer]


def _can_merge(cache: Any) -> bool:
    if type(cache) is ArraysCache:
        return all(state is not None for state in cache.cache)
    return type(cache) in (KVCache, RotatingKVCache) and not getattr(cache, "keep", 0)


def _compacted(layer: Any) -> Any:
    """Return `layer` with its recurrent state copied, as a slice would keep the whole batch's."""
    for cache in leaves([layer]):
        if isinstance(cache, ArraysCache):
            states: list[Any] = cache.cache
            states[:] = [mx.contiguous(state) for state in states]
    return layer


def _agree(together: mx.array, alone: mx.array) -> bool:
    if together.shape != alone.shape:
        return False
    together, alone = together.astype(mx.float32), alone.astype(mx.float32)
    return bool(mx.std(together - alone) <= _PROBE_TOLERANCE * mx.std(alone))
