"""Models scored against their source on answers about pictures."""

from collections.abc import Sequence

import mlx.core as mx
import numpy as np

from mlxq.device import full_precision
from mlxq.evaluation.kl import Logits, Predictions, score_tokens
from mlxq.listener import LOOKING, Listener
from mlxq.network.vision import StreamedVisionModel, VisionModel
from mlxq.report.record import Score
from mlxq.text.shipped import HELD_OUT
from mlxq.text.user_file import UserText
from mlxq.vision.chats import drawn, process_some, users_chats
from mlxq.vision.processor import Processed, Processor


def chats_to_score(
    processor: Processor, tokens: int, file: UserText | None = None
) -> list[Processed]:
    """Return about `tokens` tokens of the chats of `file`, or of shipped ones that no fit sees."""
    return process_some(processor, users_chats(file) if file else drawn(HELD_OUT), tokens)


@full_precision()
def evaluate_pictures(
    source: StreamedVisionModel,
    models: Sequence[VisionModel],
    chats: Sequence[Processed],
    listener: Listener,
) -> list[Score]:
    """Return how far each of `models` is from `source`, on the tokens of the chats' answers."""
    total = len(chats) * (len(models) + 1)

    def logits_of(model: StreamedVisionModel, done: int) -> Logits:
        answers: list[mx.array] = []
        for chat in chats:
            listener.progress(LOOKING, done + len(answers), total)
            answers.append(model.answer_states(chat, model.see(chat)))
        states = mx.concatenate(answers)
        return lambda rows: model.reader.logits(states[rows])

    expected, results = logits_of(source, 0), []
    count = sum(chat.answer_tokens + 1 for chat in chats)
    tokens, vocabulary = np.zeros(count, np.int32), source.reader.wiring.vocabulary
    for place, model in enumerate(models, 1):
        found = logits_of(StreamedVisionModel(model, chats[0]), place * len(chats))
        results.append(score_tokens(tokens, expected, [Predictions(found)], vocabulary)[0].part())
    listener.progress(LOOKING, total, total)
    return results
