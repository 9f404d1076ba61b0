"""Generating on several ranks. Rank 0 reads, samples and prints; the others do as it says."""

import contextlib
import dataclasses
import functools
import json
import os
from collections.abc import Iterator, Sequence
from typing import Any

import mlx.core as mx

from mlxq.errors import MlxqError
from mlxq.files.mlx_folder import sampled_digest
from mlxq.listener import Listener
from mlxq.ranks import Ranks, join_ranks
from mlxq.runtime.assembly import assemble
from mlxq.runtime.distributed.pipeline import keep_share
from mlxq.runtime.folder import ModelFolder, find_folder
from mlxq.runtime.kv_cache import Context
from mlxq.runtime.loading import check_kv_bits, load, prepare, with_draft
from mlxq.runtime.model import LoadedModel
from mlxq.runtime.wired_memory import wired_memory


@contextlib.contextmanager
def leading(
    name: str,
    revision: str | None,
    draft: str | None,
    kv_bits: int | None,
    trust_remote_code: bool,
    listener: Listener,
) -> Iterator[LoadedModel | None]:
    """The model, on the only rank or on rank 0. Other ranks get None, once rank 0 has finished."""
    ranks = join_ranks()
    if ranks is None:
        yield load(
            name,
            revision=revision,
            draft=draft,
            kv_bits=kv_bits,
            trust_remote_code=trust_remote_code,
            listener=listener,
        )
        return
    check_kv_bits(kv_bits)
    folder = find_folder(name, revision, trust_remote_code, listener)
    network = assemble(folder, trust_remote_code)
    own = keep_share(network, name, ranks, _agree(ranks, folder, kv_bits))
    listener.note(f"Rank {ranks.rank} of {ranks.size} holds blocks {own[0]} to {own[-1]}.")
    model = prepare(folder, network, kv_bits, trust_remote_code, is_whole=False)
    if ranks.rank:
        with wired_memory(listener):
            _follow(ranks, model)
        yield None
        return
    new_context = functools.partial(_LeadingContext, ranks, model.network, kv_bits)
    model = dataclasses.replace(model, new_context=new_context)
    yield with_draft(model, draft, trust_remote_code, listener)
    _order(ranks, "finish")  # not after an error: then the others see this rank go, and fail too


class _LeadingContext(Context):
    """Has the other ranks repeat each change to its cache. Only the newest one may be used."""

    def __init__(self, ranks: Ranks, network: Any, kv_bits: int | None) -> None:
        super().__init__(network, kv_bits)
        self._ranks = ranks
        _order(ranks, "use_long_factors", False)  # which also empties their caches

    def run(self, tokens: Sequence[int]) -> mx.array:
        self.prepare_step(len(tokens))
        _order(self._ranks, "prefill", list(tokens))  # only this rank needs the logits
        return super().run(tokens)

    def prefill(self, tokens: Sequence[int], **seen: Any) -> None:
        _order(self._ranks, "prefill", list(tokens))
        super().prefill(tokens, **seen)

    def use_long_factors(self, is_long: bool) -> None:
        _order(self._ranks, "use_long_factors", is_long)
        super().use_long_factors(is_long)

    def mark(self, ahead: int) -> None:
        _order(self._ranks, "mark", ahead)
        super().mark(ahead)

    def checkpoint(self) -> None:
        _order(self._ranks, "checkpoint")
        super().checkpoint()

    def rewind(self, length: int) -> None:
        _order(self._ranks, "rewind", length)
        super().rewind(length)


def _order(ranks: Ranks, action: str, argument: object = None) -> None:
    ranks.all_gather(json.dumps([action, argument]).encode())


def _follow(ranks: Ranks, model: LoadedModel) -> None:
    context = model.new_context()
    actions: dict[str, Any] = {
        "prefill": context.prefill,
        "use_long_factors": context.use_long_factors,
        "mark": context.mark,
        "checkpoint": lambda _: context.checkpoint(),
        "rewind": context.rewind,
    }
    while True:
        action, argument = json.loads(ranks.all_gather(b"")[0])
        if action == "finish":
            return
        actions[action](argument)


def _agree(ranks: Ranks, folder: ModelFolder, kv_bits: int | None) -> list[int]:
    """Check that all ranks have the same model, and return the memory of each."""
    memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    own = [json.dumps(folder.config, sort_keys=True), sampled_digest(folder.weight_files), kv_bits]
    answers = [json.loads(data) for data in ranks.all_gather(json.dumps([memory, own]).encode())]
    for rank, (_, theirs) in enumerate(answers):
        if theirs != own:
            raise MlxqError(
                f"Rank {rank} has another model or --kv-bits than rank {ranks.rank}'s "
                f"{folder.name}. Every machine needs the same folder and flags."
            )
    return [memory for memory, _ in answers]
