"""What a caller may choose about one generation."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypedDict

from mlxq.errors import MlxqError

UNLIMITED = -1


class OptionKeywords(TypedDict, total=False):
    """GenerationOptions as keyword arguments."""

    max_tokens: int
    temp: float
    top_p: float
    top_k: int
    min_p: float
    repetition_penalty: float
    seed: int | None
    stop: Sequence[str]
    lookup: bool | None
    json_schema: Mapping[str, Any] | None


@dataclass(frozen=True)
class GenerationOptions:
    max_tokens: int = 256  # or UNLIMITED
    temp: float = 0.0  # 0 always takes the likeliest token
    top_p: float = 1.0  # 0 turns it off too, as in mlx-lm
    top_k: int = 0
    min_p: float = 0.0
    repetition_penalty: float = 1.0
    seed: int | None = None
    stop: Sequence[str] = ()
    lookup: bool | None = None  # None: on a CPU, and not on a GPU
    json_schema: Mapping[str, Any] | None = None  # that the answer is held to

    def __post_init__(self) -> None:
        if isinstance(self.stop, str):
            object.__setattr__(self, "stop", (self.stop,))
        rules = (
            ("max_tokens", self.max_tokens > 0 or self.max_tokens == UNLIMITED, "1 or more, or -1"),
            ("temp", 0 <= self.temp < math.inf, "0 or more"),
            ("top_p", 0 <= self.top_p <= 1, "from 0 to 1"),
            ("top_k", self.top_k >= 0, "0 or more"),
            ("min_p", 0 <= self.min_p <= 1, "from 0 to 1"),
            ("repetition_penalty", 0 < self.repetition_penalty < math.inf, "above 0"),
            ("seed", self.seed is None or self.seed >= 0, "0 or more"),
        )
        for name, holds, wanted in rules:
            if not holds:
                flag = name.replace("_", "-")
                raise MlxqError(f"--{flag} must be {wanted}, not {getattr(self, name)}.")
        if not all(self.stop):
            raise MlxqError("--stop must not be empty.")
