"""Shrink a language model to MLX group-quantized weights, run it, and see what was lost."""

import importlib
from typing import TYPE_CHECKING

from mlxq.errors import MlxqError
from mlxq.listener import Listener
from mlxq.version import __version__

__all__ = [
    "Listener",
    "MlxqError",
    "PromptCache",
    "__version__",
    "convert",
    "evaluate",
    "generate",
    "load",
    "stream",
    "upload",
]

if TYPE_CHECKING:
    from mlxq.api import convert, evaluate, upload
    from mlxq.runtime.answering import generate, stream
    from mlxq.runtime.loading import load
    from mlxq.runtime.prompt_cache import PromptCache
else:
    # Imported at first use: they bring in MLX and transformers, which take seconds.
    _HOMES = {
        "convert": "api",
        "evaluate": "api",
        "upload": "api",
        "generate": "runtime.answering",
        "stream": "runtime.answering",
        "load": "runtime.loading",
        "PromptCache": "runtime.prompt_cache",
    }

    def __getattr__(name: str) -> object:
        if name not in _HOMES:
            raise AttributeError(f"module 'mlxq' has no attribute {name!r}")
        return getattr(importlib.import_module(f"mlxq.{_HOMES[name]}"), name)

    def __dir__() -> list[str]:
        return __all__
