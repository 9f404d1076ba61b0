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
from mlxq.text.assistant_turns import Turn


@dataclass(frozen=True, kw_only=True)
class AssistantScore(Score):
    tool_calls: int  # the turns that make any
    source_reproduces: int  # those of which the source's likeliest tokens are the very ones
    model_reproduces: int  # those of them of which the model's are too


def score_turns(
    source: StreamedNetwork,
    models: Sequence[Subject],
    turns: Sequence[Turn],
    listener: Listener,
) -> list[AssistantScore]:
    turns = sorted(turns, key=lambda turn: len(turn.ids))
    windows, counted = [], []
    # Turns of like length share a batch. What pads one comes after it, and so changes nothing.
    for _, alike in groupby(turns, lambda turn: len(turn.ids).bit_length()):
        some = list(alike)
        windows.append(np.zeros((len(some), len(some[-1].ids)), np.int32))
        counted.append(np.zeros(windows[-1].shape, bool))
        for row, turn in enumerate(some):
            windows[-1][row, : len(turn.ids)] = turn.ids
            counted[-1][row, turn.start - 1 : len(turn.ids) - 1] = True
    ends = np.cumsum([len(turn.ids) - turn.start for turn in turns])
    calls = [
        slice(end - len(turn.ids) + turn.call_start, end)
        for turn, end in zip(turns, ends, strict=True)
        if turn.call_start is not None
    ]

    def summed(scores: TokenScores) -> AssistantScore:
        reproduced = [call for call in calls if scores.source_is_right[call].all()]
        return AssistantScore(
            **asdict(scores.part(windows=len(turns))),
            tool_calls=len(calls),
            source_reproduces=len(reproduced),
            model_reproduces=sum(bool(scores.is_right[call].all()) for call in reproduced),
        )

    return list(map(summed, score_models(source, models, windows, listener, counted)))
