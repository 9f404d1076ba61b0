"""Finds a language model and its towers under whatever prefixes a trainer left on their names."""

import re
from collections.abc import Iterator

from mlxq.converters.checkpoint import LazyTensor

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


def has_misplaced_tower(tensors: Tensors) -> bool:
    return any(match and "language_model." in match[1] for match in map(_TOWER.fullmatch, tensors))


def layouts(tensors: Tensors, root: str) -> Iterator[Tensors]:
    """Yield the tensors, with the language model at `root`, in each layout that a class takes."""
    heads = [match for match in map(_HEAD.fullmatch, tensors) if match]
    owners = {match[1] for match in heads}
    nearest = max((owner for owner in owners if root.startswith(owner)), key=len, default=None)
    owner = owners.pop() if len(owners) == 1 else nearest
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
