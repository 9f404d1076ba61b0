"""The one thread that runs the model: it reads prompts in pieces, and steps all answers at once."""

import contextlib
import queue
import sys
import threading
import time
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future
from http import HTTPStatus
from typing import Any, TypeVar

import mlx.core as mx

from mlxq.cpu.backend import on_cpu
from mlxq.errors import system_faults
from mlxq.runtime.batch import Batch
from mlxq.runtime.kv_cache import Context
from mlxq.runtime.model import LoadedModel
from mlxq.runtime.prompt_cache import PromptCache
from mlxq.server.cache_memory import measure_cache_memory
from mlxq.server.job import Job
from mlxq.server.refusals import as_refusal, stopping

T = TypeVar("T")

_MOST_RUNNING = 32
_MOST_OF_ONE_REQUEST = 8
_PADDING_SHARE = 1 / 4  # of the caches' memory, where batches are padded
# Tokens of a prompt that are read at once: alone, and while others wait for the step to end.
_PIECES_ON_CPU, _PIECES_ON_GPU = (256, 64), (2048, 512)
_STEPS_BETWEEN_COUNTS = 64  # of the caches' memory


class Engine:
    def __init__(self, model: LoadedModel) -> None:
        self.memory = memory = measure_cache_memory(model)
        self._batch = Batch(model, memory.room * _PADDING_SHARE / max(memory.position_bytes, 1))
        pads = self._batch.pads and self._batch.is_possible
        self._room = memory.room * (1 - _PADDING_SHARE * pads)
        self._positions = model.limit.length if model.limit else sys.maxsize
        self._cache = PromptCache()
        self.can_cut_caches = model.new_context().can_be_cut
        self._inbox: queue.SimpleQueue[Job | tuple[Callable[[], Any], Future[Any]] | None] = (
            queue.SimpleQueue()
        )
        self._closing, self._is_closed = threading.Lock(), False
        self._waiting: list[Job] = []
        self._running: list[Job] = []
        self._next_read = 0.0  # the time until which the answers have the model to themselves
        self._steps = 0

    def submit(self, job: Job) -> None:
        self._post(job)

    def call(self, function: Callable[[], T]) -> T:
        """Return the result of `function`, run between two steps: an MLX array has one thread."""
        result: Future[T] = Future()
        self._post((function, result))
        return result.result()

    def stop(self) -> None:
        """End `run` after the step under way. A signal handler may call this."""
        self._inbox.put(None)

    @property
    def load(self) -> tuple[int, int]:
        """Return how many answers are running, and how many wait."""
        return len(self._running), len(self._waiting)

    def run(self) -> None:
        try:
            while self._receive():
                self._admit()
                self._read_a_piece()
                self._step()
                self._retire()
        finally:
            self._close()

    def _post(self, item: Job | tuple[Callable[[], Any], Future[Any]]) -> None:
        with self._closing:
            if self._is_closed:
                raise stopping()
            self._inbox.put(item)

    def _receive(self) -> bool:
        """Take in what has come, or wait for something if idle. Return False to stop."""
        while not (self._running or self._waiting) or not self._inbox.empty():
            try:
                item = self._inbox.get(timeout=1)
            except queue.Empty:  # a signal that another thread caught is handled only when awake
                continue
            if item is None:
                return False
            if isinstance(item, Job):
                self._waiting.append(item)
                continue
            function, result = item
            try:
                result.set_result(function())
            except Exception as error:
                result.set_exception(error)
        return True

    def _admit(self) -> None:
        """Start jobs in their order, while their caches would fit at full length."""
        self._waiting = [job for job in self._waiting if job.is_wanted]
        if not self._waiting or len(self._running) >= _MOST_RUNNING:
            return
        reserved = sum(map(self._reservation, self._running))
        owners = Counter(job.owner for job in self._running)
        for job in list(self._waiting):
            if owners[job.owner] >= _MOST_OF_ONE_REQUEST:
                continue
            reserved += self._reservation(job)
            if self._running and (reserved > self._room or len(self._running) >= _MOST_RUNNING):
                break
            owners[job.owner] += 1
            self._running.append(job)
            self._waiting.remove(job)

    def _reservation(self, job: Job) -> float:
        """Return the most bytes of a job's cache. Past the context a text slides, in no more."""
        return self.memory.needed(min(job.order.most_tokens, self._positions))

    def _read_a_piece(self) -> None:
        """Read some of the prompt that has the least left, so that a short one overtakes."""
        reading = [job for job in self._running if not job.decoder]
        if not reading:
            return
        busy = [job.context for job in self._running if job.context]
        unread = {job: job.unread(self._cache, busy) for job in reading}
        job = min(reading, key=unread.__getitem__)
        most = (_PIECES_ON_CPU if on_cpu() else _PIECES_ON_GPU)[len(self._running) > 1]
        is_long, started = unread[job] > most, time.monotonic()
        if is_long and len(reading) < len(self._running) and started < self._next_read:
            return
        with self._failing([job]):
            if not job.context:
                self._batch.release()  # it may start from a copy of a running one's cache
                self._fit_idle_caches()
                job.start(self._cache, busy)
            job.read(most, self._cache)
        self._fit_idle_caches()
        if is_long:
            mx.clear_cache()  # each piece's buffers have new sizes, so none would be reused
            self._next_read = 2 * time.monotonic() - started  # it has half of the time

    def _step(self) -> None:
        decoders = {job: job.decoder for job in self._running if job.decoder and not job.is_done}
        tokens: dict[Context, tuple[Job, int]] = {}
        for job, decoder in decoders.items():
            decoder.has_company = len(decoders) > 1 and self._batch.is_possible
            if job.context and (token := decoder.waiting_token()) is not None:
                tokens[job.context] = job, token
        groups: Sequence[tuple[Context, ...]] = ()
        with self._failing([*decoders]):
            groups = self._batch.groups([*tokens])
        for group in groups:
            jobs = [tokens[context][0] for context in group]
            with self._failing(jobs):
                rows = self._batch.step(group, [tokens[context][1] for context in group])
                for job, logits in zip(jobs, rows, strict=True):
                    decoders[job].supply(logits)
        for job in (each for each in decoders if not each.is_done):
            with self._failing([job]):
                job.advance()
        self._steps += 1
        if self._steps % _STEPS_BETWEEN_COUNTS == 0:
            self._fit_idle_caches()

    def _retire(self) -> None:
        if not (ended := [job for job in self._running if job.is_done or not job.is_wanted]):
            return
        with self._failing(self._running):
            self._batch.release()
            for job in ended:
                if job.context:
                    self._cache.keep(job.context, len(job.order.prompt.ids))
        self._running = [job for job in self._running if not (job.is_done or job in ended)]
        self._fit_idle_caches()
        if not self._running:
            mx.clear_cache()

    def _fit_idle_caches(self) -> None:
        lengths = (len(job.context.tokens) for job in self._running if job.context)
        self._cache.shrink(
            self.memory.room
            if not self._running
            else self._room - sum(map(self.memory.needed, lengths))
        )

    @contextlib.contextmanager
    def _failing(self, jobs: Sequence[Job]) -> Iterator[None]:
        """End `jobs` with any error, and let the others go on."""
        try:
            with system_faults():
                yield
        except Exception as error:
            for job in jobs:
                if not job.is_done:
                    job.send([as_refusal(error, HTTPStatus.INTERNAL_SERVER_ERROR)])
                job.is_done, job.context = True, None  # it may hold what a failed step left

    def _close(self) -> None:
        with self._closing:
            self._is_closed = True
        while not self._inbox.empty():
            if isinstance(item := self._inbox.get(), Job):
                self._waiting.append(item)
            elif item:
                item[1].set_exception(stopping())
        for job in (*self._running, *self._waiting):
            job.send([stopping()])
