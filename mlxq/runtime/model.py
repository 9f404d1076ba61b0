"""A model that is ready to generate."""

import threading
from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

from mlxq.models.context_limit import ContextLimit
from mlxq.runtime.kv_cache import Context
from mlxq.runtime.markup.constraint import Constraints
from mlxq.runtime.markup.detection import Markup
from mlxq.runtime.vision import VisionRuntime
from mlxq.text.tokenizer import Tokenizer


@dataclass(frozen=True, eq=False)
class LoadedModel:
    name: str
    path: Path
    backend: str  # in words
    network: Any = field(repr=False)  # called as network(tokens, cache=cache)
    tokenizer: Tokenizer = field(repr=False)
    vocabulary: int  # the ids that the network takes
    limit: ContextLimit | None
    new_context: Callable[[], Context] = field(repr=False)
    vision: Callable[[], VisionRuntime] = field(
        repr=False
    )  # loads the towers, when first they are needed
    samples_on_device: bool  # the next step can be queued before this one's token is read
    draft: "LoadedModel | None" = None
    # Held while it generates: a network keeps state between steps, such as its RoPE tables.
    turn: AbstractContextManager[Any] = field(default_factory=threading.RLock, repr=False)

    @cached_property
    def markup(self) -> Markup:
        return Markup(self.tokenizer)

    @cached_property
    def constraints(self) -> Constraints:
        return Constraints(self.tokenizer, self.markup, self.vocabulary)
