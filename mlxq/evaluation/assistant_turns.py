"""Models scored on the assistant's tokens alone, and on whether their tool calls stay exact."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass
from itertools import groupby

import numpy as np

from mlxq.evaluation.kl import TokenScores
from mlxq.evaluation.scoring import score_models
from mlxq.listener import Listener
from mlxq.network.streaming import StreamedNetwork, Subject
from mlxq.report.record import Score
from mlxq.text.assistant_turns import Answer


@dataclass(frozen=True, kw_only=True)
class AnswerScore(Score):
    tool_calls: int  # the turns that make any
    source_reproduces: int  # those of which the source's likeliest tokens are the very ones
    model_reproduces: int  # those of them of which the model's are too


def score_answers(
    source: StreamedNetwork,
    models: Sequence[Subject],
    answers: Sequence[Answer],
    listener: Listener,
) -> list[AnswerScore]:
    answers = sorted(answers, key=lambda answer: len(answer.ids))
    windows, counted = [], []
    # Turns of like length share a batch. What pads one comes after it, and so changes nothing.
    for _, alike in groupby(answers, lambda answer: len(answer.ids).bit_length()):
        some = list(alike)
        windows.append(np.zeros((len(some), len(some[-1].ids)), np.int32))
        counted.append(np.zeros(windows[-1].shape, bool))
        for row, answer in enumerate(some):
            windows[-1][row, : len(answer.ids)] = answer.ids
            counted[-1][row, answer.start - 1 : len(answer.ids) - 1] = True
    ends = np.cumsum([len(answer.ids) - answer.start for answer in answers])
    calls = [
        slice(end - len(answer.ids) + answer.call_start, end)
        for answer, end in zip(answers, ends, strict=True)
        if answer.call_start is not None
    ]

    def summed(scores: TokenScores) -> AnswerScore:
        reproduced = [call for call in calls if scores.source_is_right[call].all()]
        return AnswerScore(
            **asdict(scores.part(windows=len(answers))),
            tool_calls=len(calls),
            source_reproduces=len(reproduced),
            model_reproduces=sum(bool(scores.is_right[call].all()) for call in reproduced),
        )

    return list(map(summed, score_models(source, models, windows, listener, counted)))
