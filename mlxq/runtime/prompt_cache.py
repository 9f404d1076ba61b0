"""The caches of recent chats, so that a prompt runs only what none of them holds."""

from collections.abc import Sequence
from dataclasses import dataclass

from mlxq.device import working_set
from mlxq.errors import MlxqError
from mlxq.runtime.kv_cache import Context, shared_length
from mlxq.runtime.model import LoadedModel
from mlxq.runtime.prompts import Prompt
from mlxq.runtime.vision import PictureContext

_MOST_CHATS, _MOST_STARTS = 16, 4
_SHARE_OF_MEMORY = 1 / 8
_REWRITTEN_TOKENS = 8  # at a prompt's end, such as <think>, which its next turn may lack
_LEAST_SHARED = 8  # tokens; fewer are not worth a copy
_COPY_SPEED = 32  # a cache is copied at least this many times as fast as it is computed


@dataclass(frozen=True, eq=False)
class _Entry:
    context: Context
    prompt_tokens: int | None  # None for a start that several chats share


class PromptCache:
    """Pass one as `cache` to each call, and what a prompt shares with a recent one is not rerun."""

    def __init__(self) -> None:
        self._model: LoadedModel | None = None
        self._idle: list[_Entry] = []  # the least recently used first
        self._room = working_set() * _SHARE_OF_MEMORY

    def take(self, model: LoadedModel, prompt: Prompt, busy: Sequence[Context] = ()) -> Context:
        """Return a context that holds as much of `prompt` as any idle or `busy` one does.

        A chat's next turn takes over its context. Another chat gets a copy, and leaves it whole.
        """
        if self._model not in (None, model):
            raise MlxqError("This PromptCache is another model's. Make one for each model.")
        self._model, ids = model, prompt.ids[:-1]
        entries = self._related(prompt, busy)
        reused = {entry: entry.context.reusable(ids) for entry in entries}
        best = max(entries, key=lambda e: (reused[e], self._may_take(e, ids)), default=None)
        if best and reused[best] and self._may_take(best, ids):
            self._idle.remove(best)
            context = best.context
        elif best and reused[best] >= max(_LEAST_SHARED, len(best.context.tokens) / _COPY_SPEED):
            if best.prompt_tokens is None and best in self._idle:
                self._idle.sort(key=lambda entry: entry is best)
            context = best.context.fork(ids)
        else:
            context = model.new_context()
        self.shrink(self._room)
        return context

    def reusable(self, prompt: Prompt, busy: Sequence[Context] = ()) -> int:
        """Return how many tokens the context that `take` would give could hold."""
        related = self._related(prompt, busy)
        return max((entry.context.reusable(prompt.ids[:-1]) for entry in related), default=0)

    def shared(self, prompt: Prompt) -> int:
        """Return how far `prompt` agrees with another chat, whether or not that can be reused."""
        others = (e for e in self._related(prompt, ()) if not self._goes_on(e, prompt.ids))
        return max((shared_length(e.context.tokens, prompt.ids) for e in others), default=0)

    def keep(self, context: Context, prompt_tokens: int) -> None:
        context.settle()
        self._idle.append(_Entry(context, prompt_tokens))

    def keep_start(self, context: Context) -> None:
        """Keep a copy of what `context` holds now, for other chats that start the same way."""
        self._idle.append(_Entry(context.fork(context.tokens), None))

    def shrink(self, room: float) -> None:
        """Drop the least recently used contexts until the rest take no more than `room` bytes."""
        self._room = room
        chats = [entry for entry in self._idle if entry.prompt_tokens is not None]
        starts = [entry for entry in self._idle if entry.prompt_tokens is None]
        recent = {*chats[-_MOST_CHATS:], *starts[-_MOST_STARTS:]}
        self._idle = [entry for entry in self._idle if entry in recent]
        while self._idle and sum(entry.context.nbytes for entry in self._idle) > room:
            del self._idle[0]

    def _related(self, prompt: Prompt, busy: Sequence[Context]) -> list[_Entry]:
        """Return the entries with the prompt's own pictures. Other pictures have the same ids."""
        digest = prompt.opening.digest if prompt.opening else None
        entries = (*self._idle, *(_Entry(context, None) for context in busy))
        return [e for e in entries if getattr(e.context, "digest", None) == digest]

    def _may_take(self, entry: _Entry, ids: list[int]) -> bool:
        """Whether `ids` go on with the entry's chat, or it is too large to be kept anyway."""
        is_large = entry.context.nbytes > self._room
        return entry in self._idle and (is_large or self._goes_on(entry, ids))

    def _goes_on(self, entry: _Entry, ids: list[int]) -> bool:
        if entry.prompt_tokens is None:
            return False
        needed = max(entry.prompt_tokens - _REWRITTEN_TOKENS, entry.prompt_tokens / 2)
        return shared_length(entry.context.tokens, ids) >= min(needed, len(entry.context.tokens))


def context_for(model: LoadedModel, prompt: Prompt, held: Context | None) -> Context:
    """Return `held` if it can serve `prompt`, whose pictures it must have, or a new context."""
    if prompt.opening:
        return model.vision().context_for(prompt.opening, held)
    return held if held and not isinstance(held, PictureContext) else model.new_context()
