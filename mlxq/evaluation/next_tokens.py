"""What a model makes of given continuations, in one pass and with none of it held in memory."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import mlx.core as mx
import numpy as np

from mlxq.arrays import Floats, floats
from mlxq.errors import MlxqError
from mlxq.network.logits import log_probabilities, row_chunks
from mlxq.network.streaming import StreamedNetwork
from mlxq.text.question_tokens import Ids

_MOST_PADDING = 1.25  # a batch's longest text, beside its shortest
_LEAST_BATCH = 256  # tokens: with fewer, reading the weights again costs more than padding


@dataclass(frozen=True)
class Forecast:
    """A model's view of some tokens, each given the prompt and those before it."""

    log_probability: float  # of them all
    likeliest: Ids  # the token that it would put in each one's place


def forecast(
    streamed: StreamedNetwork,
    texts: Sequence[tuple[Ids, Ids]],
    progress: Callable[[int, int], None] = lambda done, total: None,
) -> list[Forecast]:
    """Return a forecast for each prompt and the tokens after it.

    Texts that differ only in their last token, as a question's letters do, are run once.
    """
    sharing = defaultdict(list)
    for place, (prompt, ids) in enumerate(texts):
        sharing[prompt + ids[:-1], len(prompt) - 1].append(place)
    found: dict[int, Forecast] = {}
    for batch in _batches(streamed, list(sharing)):
        progress(len(found), len(texts))
        windows = np.zeros((len(batch), len(batch[-1][0])), np.int32)
        for row, (inputs, _) in enumerate(batch):  # what pads a text follows it, and does no harm
            windows[row, : len(inputs)] = inputs
        hidden = floats(streamed.forward(windows)).reshape(*windows.shape, -1)
        wanted = [hidden[row, first : len(inputs)] for row, (inputs, first) in enumerate(batch)]
        predictions = _log_probabilities(streamed, np.concatenate(wanted))
        for key, states in zip(batch, wanted, strict=True):
            targets = np.array([texts[place][1] for place in sharing[key]])  # [texts, tokens]
            totals, likeliest = np.zeros(len(targets)), []
            for position in range(len(states)):
                row_of_logs = next(predictions)
                totals += row_of_logs[targets[:, position]]
                likeliest.append(int(row_of_logs.argmax()))
            for place, total in zip(sharing[key], totals.tolist(), strict=True):
                found[place] = Forecast(total, tuple(likeliest))
    progress(len(texts), len(texts))
    return [found[place] for place in range(len(texts))]


def _batches(
    streamed: StreamedNetwork, texts: Sequence[tuple[Ids, int]]
) -> Iterator[list[tuple[Ids, int]]]:
    """Yield texts of like length, the longest last, as many as the network runs at once."""
    batch: list[tuple[Ids, int]] = []
    for text in sorted(texts, key=lambda text: len(text[0])):
        shape = (len(batch) + 1, len(text[0]))
        is_full = len(streamed.batches(np.empty(shape, np.int32))) > 1
        is_padded = bool(batch) and shape[1] > _MOST_PADDING * len(batch[0][0])
        if is_full or (is_padded and shape[0] * shape[1] > _LEAST_BATCH):
            yield batch
            batch = []
        batch.append(text)
    if batch:
        yield batch


def _log_probabilities(streamed: StreamedNetwork, states: Floats) -> Iterator[Floats]:
    """Yield [vocabulary] for each of the head's inputs, [tokens, width]."""
    for rows in row_chunks(len(states), streamed.wiring.vocabulary):
        for logits in floats(streamed.logits(mx.array(states[rows]))):
            if not np.isfinite(logits.max()):
                raise MlxqError("The model's outputs are NaN or infinite, so it cannot be scored.")
            yield log_probabilities(logits)
