"""From a folder or a Hub id to a model that is ready to generate."""

import dataclasses
import functools
import os

import mlx.core as mx
import mlx.nn as nn

from mlxq.arguments import public
from mlxq.cpu import backend
from mlxq.cpu.accelerate import accelerate
from mlxq.device import random_state_kept
from mlxq.errors import MlxqError
from mlxq.listener import Listener
from mlxq.models.context_limit import context_limit, vocabulary_rows
from mlxq.runtime.assembly import assemble
from mlxq.runtime.folder import ModelFolder, find_folder
from mlxq.runtime.kv_cache import KV_BITS, Context
from mlxq.runtime.model import LoadedModel
from mlxq.runtime.speculation import check_draft
from mlxq.runtime.vision import VisionRuntime, load_vision
from mlxq.text.tokenizer import load_folder_tokenizer


@public
@random_state_kept()
def load(
    model: str | os.PathLike[str],
    *,
    revision: str | None = None,
    draft: str | os.PathLike[str] | None = None,
    kv_bits: int | None = None,
    trust_remote_code: bool = False,
    listener: Listener | None = None,
) -> LoadedModel:
    """Load an MLX folder or Hub id for `generate`.

    `draft` is a smaller model with the same tokenizer, whose guesses this one checks. `kv_bits`
    quantizes the attention cache. Code in the folder is run only with `trust_remote_code`.
    """
    listener = listener or Listener()
    check_kv_bits(kv_bits)
    folder = find_folder(os.fspath(model), revision, trust_remote_code, listener)
    loaded = prepare(folder, assemble(folder, trust_remote_code), kv_bits, trust_remote_code)
    return with_draft(loaded, draft, trust_remote_code, listener)


def check_kv_bits(kv_bits: int | None) -> None:
    if kv_bits not in (None, *KV_BITS):
        raise MlxqError(f"--kv-bits must be 4 or 8, not {kv_bits}.")


def prepare(
    folder: ModelFolder,
    network: nn.Module,
    kv_bits: int | None,
    trust_remote_code: bool,
    is_whole: bool = True,
) -> LoadedModel:
    """Read the tokenizer and the weights. A network that is not whole lacks some of its blocks."""
    tokenizer = load_folder_tokenizer(folder.path, folder.config, trust_remote_code)
    limit, vocabulary = context_limit(network, folder.config), vocabulary_rows(network)
    try:
        if not backend.on_cpu():
            mx.eval(network.state)  # or the first Metal command times out on the disk
        network = accelerate(network, whole_step=is_whole and kv_bits is None)
    except RuntimeError as error:
        raise MlxqError(f"{folder.name} cannot be loaded into memory: {error}") from error

    @functools.cache
    def vision() -> VisionRuntime:
        if not is_whole:
            raise MlxqError("Pictures cannot be read on several machines. Use one.")
        return load_vision(folder, network, kv_bits, trust_remote_code)

    return LoadedModel(
        name=folder.name,
        path=folder.path,
        backend=backend.describe(),
        network=network,
        tokenizer=tokenizer,
        vocabulary=vocabulary or len(tokenizer),
        limit=limit,
        new_context=functools.partial(Context, network, kv_bits),
        vision=vision,
        samples_on_device=is_whole and not backend.on_cpu(),
    )


def with_draft(
    model: LoadedModel,
    name: str | os.PathLike[str] | None,
    trust_remote_code: bool,
    listener: Listener,
) -> LoadedModel:
    if name is None:
        return model
    draft = load(name, trust_remote_code=trust_remote_code, listener=listener)
    check_draft(model, draft)
    return dataclasses.replace(model, draft=draft)
