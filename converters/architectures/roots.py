"""Finds a language model and its towers under whatever prefixes a trainer left on their names."""

import re
from collections.abc import Iterator

from mlxq.tensors.checkpoint import LazyTensor

Tensors = dict[str, LazyTensor]

_EMBEDDING = re.compile(r"(.*\.|)(embed_tokens|wte|embed_in|embeddings?|word_embeddings)\.weight")
_HEAD = re.compile(r"(.*?\.|)((?:lm_head|embed_out)\.\w+)")
_TOWER = re.compile(
    r"(.*?\.|)((?:visual|vision_(?:tower|model|encoder)|audio_tower|embed_(?:vision|audio)"
    r"|multi_modal_projector|mm_projector|connector)\..*)"
)
# The prefixes that classes take: of the language model's body, its head and the towers.
_LAYOUTS = (
    ("model.", "", ""),
    ("model.language_model.", "", "model."),
    ("language_model.model.", "language_model.", ""),
    ("model.text_model.", "", "model."),
    *((body, "", "") for body in ("transformer.", "backbone.", "gpt_neox.", "")),
)
_WRAPPERS = re.compile(r"((model|language_model|base_model|module)\.)*")
_MOST_ROOTS = 8


def language_roots(tensors: Tensors) -> list[str]:
    """Return each prefix under which there is a table of tokens and a stack of blocks."""
    found = (match[1] for match in map(_EMBEDDING.fullmatch, tensors) if match)
    roots = [root for root in dict.fromkeys(found) if not _TOWER.fullmatch(root)][:_MOST_ROOTS]
    return [
        root
        for root in roots
        if any(name.startswith((f"{root}layers.0.", f"{root}h.0.")) for name in tensors)
    ]


def is_tower(name: str) -> bool:
    return bool(_TOWER.fullmatch(name))


def may_be_misplaced(name: str) -> bool:
    """Return whether a tensor is a tower's or a head's, which trainers move apart from the rest."""
    head = _HEAD.fullmatch(name)
    return is_tower(name) or bool(head and head[1])


def layouts(tensors: Tensors, root: str) -> Iterator[Tensors]:
    """Yield the tensors, with the language model at `root`, in each layout that a class takes."""
    heads = [match for match in map(_HEAD.fullmatch, tensors) if match]
    owners = [m[1] for m in heads if root.startswith(m[1]) or _WRAPPERS.fullmatch(m[1])]
    owner = max(owners, key=lambda prefix: (root.startswith(prefix), len(prefix)), default=None)
    head_names = {match[0]: match[2] for match in heads if match[1] == owner}
    for body, head, towers in _LAYOUTS:
        moved = {}
        for name, tensor in tensors.items():
            if name in head_names:
                name = head + head_names[name]
            elif tower := _TOWER.fullmatch(name):
                name = towers + tower[2]
            elif name.startswith(root):
                name = body + name.removeprefix(root)
            moved[name] = tensor
        if len(moved) == len(tensors):
            yield moved
