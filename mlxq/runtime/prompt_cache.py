"""The caches of recent chats, so that a next turn runs only what is new."""

from dataclasses import dataclass

from mlxq.device import working_set
from mlxq.errors import MlxqError
from mlxq.runtime.kv_cache import Context, shared_length
from mlxq.runtime.model import LoadedModel

# An app asks for a title or a summary between the turns of a chat.
_MOST_IDLE = 4
_SHARE_OF_MEMORY = 1 / 8


@dataclass(frozen=True, eq=False)
class _Entry:
    context: Context
    prompt_tokens: int


class PromptCache:
    """Pass one as `cache` to each call, and what a prompt shares with a recent one is not rerun."""

    def __init__(self) -> None:
        self._model: LoadedModel | None = None
        self._idle: list[_Entry] = []  # the oldest first

    def take(self, model: LoadedModel, ids: list[int]) -> Context:
        """Remove and return the context of the chat that `ids` go on with, or else a new one."""
        if self._model not in (None, model):
            raise MlxqError("This PromptCache is another model's. Make one for each model.")
        self._model, idle = model, self._idle
        shared = {entry: shared_length(entry.context.tokens, ids) for entry in idle}
        # Another chat with the same few opening tokens must not lose its cache to this one.
        related = [entry for entry in idle if 2 * shared[entry] >= entry.prompt_tokens]
        if best := max(related, key=shared.__getitem__, default=None):
            idle.remove(best)
        room = working_set() * _SHARE_OF_MEMORY
        while len(idle) > _MOST_IDLE or sum(entry.context.nbytes for entry in idle) > room:
            del idle[0]
        return best.context if best else model.new_context()

    def keep(self, context: Context, prompt_tokens: int) -> None:
        context.settle()
        self._idle.append(_Entry(context, prompt_tokens))
