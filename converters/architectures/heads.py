"""Makes the config, the stored tensors and the MLX class agree on whether the head is tied."""

import re
from collections.abc import Iterable, Mapping
from typing import Any

from mlxq.converters.architectures.class_quirks import NEVER_TIED
from mlxq.converters.architectures.tensor_names import Fitting
from mlxq.errors import MlxqError
from mlxq.listener import Listener
from mlxq.tensors.checkpoint import LazyTensor
from mlxq.tensors.ops import is_same

Tensors = dict[str, LazyTensor]

_HEAD = re.compile(r"((model|language_model)\.)*(lm_head|embed_out)\.weight")
_EMBEDDING = re.compile(
    r"((model|language_model|text_model|transformer|backbone|gpt_neox)\.)*"
    r"(embed_tokens|wte|embed_in|embeddings?|word_embeddings|tok_embeddings)\.weight"
)
_KEY = "tie_word_embeddings"


def head_in(names: Iterable[str]) -> str | None:
    return next(filter(_HEAD.fullmatch, names), None)


def embedding_in(names: Iterable[str]) -> str | None:
    return next(filter(_EMBEDDING.fullmatch, names), None)


def says_tied(config: Mapping[str, Any]) -> bool:
    return any(_stated_ties(config))


def head_beside(embedding: str) -> str:
    """The name under which transformers would store this model's head."""
    outer = "language_model." if embedding.startswith("language_model.") else ""
    return "embed_out.weight" if embedding.endswith("embed_in.weight") else f"{outer}lm_head.weight"


def settle_head(
    fitting: Fitting, tensors: Tensors, listener: Listener | None
) -> tuple[dict[str, Any], Tensors]:
    """The config and tensors with a head exactly where the class has one.

    As in transformers, a stored head that differs from the embedding wins over the config.
    `listener` is told of that.
    """
    config, head, embedding = fitting.config, head_in(tensors), embedding_in(tensors)
    tied = says_tied(config)
    if head and not embedding and tied:  # safetensors keeps only one of two tensors that are one
        embedding = embedding_in(fitting.missing(tensors))
        tensors = tensors | ({embedding: tensors[head]} if embedding else {})
    if not embedding or (head is None and all(tie is None for tie in _stated_ties(config))):
        return config, tensors
    own, shared = (fitting.with_config(_with_tie(config, tie)) for tie in (False, True))
    bare = {name: tensor for name, tensor in tensors.items() if name != head}
    file = tensors[embedding].file
    if head is None and not tied:
        missing = own.missing(bare)
        if missing and missing != [head_in(missing)]:
            return config, tensors  # refused later, with all that it lacks
        raise MlxqError(
            f"{file} lacks {head_beside(embedding)}, though its config says that the head is not "
            f"tied. If it is, add --set {_KEY}=true."
        )
    can_untie = head is not None and own.takes(tensors, head)
    if head and not tied and can_untie:
        return own.config, tensors
    if head is None or is_same(tensors[head], tensors[embedding]):
        if config["model_type"] in NEVER_TIED or head_in(shared.missing(bare)):
            return own.config, bare | {head or head_beside(embedding): tensors[embedding]}
        return shared.config, bare
    if not can_untie:
        raise MlxqError(
            f"{file}: {head} differs from {embedding}, but mlx-lm's {config['model_type']} model "
            "always uses the embedding as its head. It would compute something else."
        )
    if listener:
        listener.warn(
            f"The config says that the head is tied, but {head} differs from {embedding}. "
            "The stored head is used, untied."
        )
    return own.config, tensors


def _stated_ties(config: Mapping[str, Any]) -> list[Any]:
    inner = config.get("text_config")
    return [config.get(_KEY), inner.get(_KEY) if isinstance(inner, dict) else None]


def _with_tie(config: Mapping[str, Any], tied: bool) -> dict[str, Any]:
    inner = config.get("text_config")
    nested = {"text_config": inner | {_KEY: tied}} if isinstance(inner, dict) else {}
    return {**config, _KEY: tied, **nested}
