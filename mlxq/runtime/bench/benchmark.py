"""The work that `mlxq bench` times: a seeded random prompt, then greedy tokens one at a time."""

import random
from collections.abc import Iterator
from dataclasses import dataclass

from mlxq.errors import MlxqError
from mlxq.listener import Listener
from mlxq.models.context_limit import Overflow
from mlxq.runtime.bench.timing import Speed, measure
from mlxq.runtime.decoding import Decoder
from mlxq.runtime.model import LoadedModel
from mlxq.runtime.options import GenerationOptions
from mlxq.runtime.wired_memory import wired_memory


@dataclass(frozen=True)
class Workload:
    prompt: list[int]
    max_tokens: int


def workload_for(
    model: LoadedModel, prompt_tokens: int, max_tokens: int, listener: Listener
) -> Workload:
    """Return the work that is asked for, scaled down to fit a table of positions."""
    limit, total = model.limit, prompt_tokens + max_tokens
    if limit and limit.overflow is not Overflow.DEGRADES and total > limit.length:
        if limit.length < 3:
            raise MlxqError(f"{model.name} has too few positions to be timed.")
        max_tokens = min(max(2, max_tokens * limit.length // total), limit.length - 1)
        prompt_tokens = limit.length - max_tokens
        listener.warn(
            f"{model.name} has {limit.length} positions, so the prompt has {prompt_tokens} tokens "
            f"and the text {max_tokens}."
        )
    return Workload(random.Random(0).choices(range(model.vocabulary), k=prompt_tokens), max_tokens)


def measure_model(model: LoadedModel, workload: Workload, listener: Listener) -> Speed:
    def generate(prompt: list[int], count: int) -> Iterator[int]:
        # What follows a random prompt soon repeats itself, which would flatter the lookup.
        options = GenerationOptions(max_tokens=count, lookup=False)
        with wired_memory(listener):
            yield from Decoder(model, model.new_context(), options).tokens(prompt)

    return measure(generate, workload.prompt, workload.max_tokens)
