"""Scoring a conversion. The source and plain rounding read the held-out text in the first sweep."""

from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import replace

import numpy as np

from mlxq.arrays import Floats, rows
from mlxq.conversion.job import Job
from mlxq.evaluation.quality import text_to_score
from mlxq.evaluation.scoring import Finished, quality_of, score_finished
from mlxq.files.array_journal import ArrayJournal
from mlxq.listener import RUNNING_MODEL, Listener
from mlxq.network.build import Network
from mlxq.network.layers import Weights
from mlxq.network.plain_rounding import plainly_rounded
from mlxq.network.replay import Replay
from mlxq.network.streaming import StreamedNetwork, Subject
from mlxq.report.record import Quality
from mlxq.text.scoring import ScoringText

_SOURCE = "source"


class HeldOut:
    """`open` it before the first sweep and `finish` it after. Then it can `score` the folders."""

    def __init__(
        self,
        jobs: Sequence[Job],
        entry: str,
        text: ScoringText,
        journal: ArrayJournal,
        listener: Listener,
    ) -> None:
        self._jobs, self._journal, self._listener = jobs, journal, listener
        self._source, self._entry, self._text = jobs[0].streamed, entry, text
        self._replays: dict[str, Replay] = {}

    def open(self, stack: ExitStack, weights: Weights) -> list[Replay]:
        if self._entry not in self._journal:
            batches = self._source.batches(self._text.windows)
            plain = {key: each.weight for key, each in self._baselines(weights).items()}
            for key, some in ({_SOURCE: weights} | plain).items():
                self._replays[key] = stack.enter_context(Replay(self._source, batches, some))
        return list(self._replays.values())

    def finish(self) -> None:
        replays, self._replays = self._replays, {}
        if replays:
            states = {k: np.concatenate([*map(rows, each.finish())]) for k, each in replays.items()}
            self._journal.save(self._entry, states.items())

    def score(self, written: Sequence[Network]) -> list[tuple[Quality, float]]:
        """Return each folder's quality, and the fraction of its KL that is the head's."""
        states, baselines = self._journal.load(self._entry), self._baselines(self._source.weight)
        models: list[Finished] = []
        for network in written:
            self._listener.progress(RUNNING_MODEL, len(models), len(written))
            model = Subject(StreamedNetwork(network), splits_head=True)
            models.append(Finished(model, self._states(model.streamed).__getitem__))
        self._listener.progress(RUNNING_MODEL, len(written), len(written))
        plain = [Finished(each, states[key].__getitem__) for key, each in baselines.items()]
        source = Finished(Subject(self._source), states[_SOURCE].__getitem__)
        targets = np.roll(self._text.windows, -1, axis=1).ravel()
        scores = score_finished(source, models + plain, targets, self._listener)
        of_plain, results = dict(zip(baselines, scores[len(models) :], strict=True)), []
        for job, own in zip(self._jobs, scores, strict=False):
            quality = quality_of(own, of_plain.get(_key(job)), self._text)
            size = job.plain.size if quality.plain_kl is not None else None
            results.append((replace(quality, plain_bytes=size), own.head_fraction))
        return results

    def _states(self, model: StreamedNetwork) -> Floats:
        return np.concatenate([rows(model.forward(b)) for b in model.batches(self._text.windows)])

    def _baselines(self, weights: Weights) -> dict[str, Subject]:
        found = {}
        for job in self._jobs:
            changed = job.plain.formats.items()
            formats = {n: each for n, each in changed if each and n not in job.plan.carried}
            found[_key(job)] = plainly_rounded(self._source, formats, job.plan.dtype, weights)
        return {key: each for key, each in found.items() if each}


def held_out_texts(jobs: Sequence[Job], journal: ArrayJournal, listener: Listener) -> list[HeldOut]:
    """Return the shipped text to score on, and then any of the user's own."""
    job = jobs[0]
    texts = {"held-out": text_to_score(job.streamed, job.tokenizer, None, listener)}
    if job.text and job.text.scored is not None:
        texts["own text"] = ScoringText(job.text.scored)
    return [HeldOut(jobs, entry, text, journal, listener) for entry, text in texts.items()]


def _key(job: Job) -> str:
    return f"plain {job.request.recipe.bits}"
