"""What a tensor's name says of its block."""

import re
from fnmatch import fnmatchcase

HEAD = "head"  # to --layer, whichever layer gives the logits
BLOCK_NUMBER = re.compile(r"(?:(?<=\.)|(?<=^layer))[0-9]{1,6}(?=\.)")
_ROUTER = re.compile(
    r".*\.((gate|router)(\.(layer|proj|wg|gate|gate_proj|classifier))?|shared_expert_gate)"
)


def block_number(name: str) -> int | None:
    """Return 3 for 'layers.3.wq', and None for a tensor outside the blocks."""
    match = BLOCK_NUMBER.search(name)
    return int(match[0]) if match else None


def in_any_block(name: str, mark: str = "*") -> str:
    """Return 'layers.*.wq' for 'layers.3.wq', which is a pattern that `--layer` takes."""
    return BLOCK_NUMBER.sub(mark, name, count=1)


def matches(name: str, glob: str, head: str | None = None) -> bool:
    """Return whether a glob of `--layer` matches a layer's whole name, or its end from any dot."""
    glob = glob.removesuffix(".weight")
    return (glob, name) == (HEAD, head) or fnmatchcase(name, glob) or fnmatchcase(name, f"*.{glob}")


def is_bound(name: str) -> bool:
    """Return whether this is one of Gemma 4's clipping bounds, which may be infinite."""
    return name.endswith(("put_min", "put_max"))


def is_router(name: str) -> bool:
    """Return whether a mixture's layer chooses or weighs experts."""
    return bool(_ROUTER.fullmatch(name))
