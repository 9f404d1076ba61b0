"""The flags that say how to read a source, the same for every command that takes one."""

import json
from pathlib import Path
from typing import Annotated, Any

from typer import Option

from mlxq.errors import MlxqError

Revision = Annotated[str | None, Option(metavar="REV", help="A branch, tag or commit on the Hub.")]
Config = Annotated[
    Path | None, Option(metavar="FILE", help="A config, for a source that lacks one.")
]
Tokenizer = Annotated[
    str | None, Option(metavar="PATH", help="A tokenizer's file, folder or Hub id.")
]
Settings = Annotated[
    list[str] | None, Option("--set", metavar="KEY=VALUE", help="Set a config key. Repeats.")
]
Adapter = Annotated[Path | None, Option(metavar="DIR", help="A PEFT or mlx-lm LoRA to merge.")]
NoAdapter = Annotated[
    bool, Option("--no-adapter", help="Leave out an adapter that lies beside the weights.")
]
AllowZeros = Annotated[
    bool, Option("--allow-zeros", help="Accept zeros that look like a stopped download.")
]
TextOnly = Annotated[bool, Option("--text-only", help="Leave out the vision and audio towers.")]
Base = Annotated[
    str | None, Option(metavar="SOURCE", help="Where to find tensors that a manifest lacks.")
]
TrustRemoteCode = Annotated[
    bool, Option("--trust-remote-code", help="Run Python code that comes with the model.")
]


def parse_settings(arguments: list[str] | None) -> dict[str, Any]:
    return {key: _value(text) for key, text in parse_pairs("--set", "n_head=12", arguments)}


def parse_pairs(flag: str, example: str, arguments: list[str] | None) -> list[tuple[str, str]]:
    pairs = []
    for argument in arguments or ():
        key, equals, value = argument.partition("=")
        if not (key.strip() and equals):
            raise MlxqError(f"{flag} takes a pair such as {example}, not {argument!r}.")
        pairs.append((key.strip(), value.strip()))
    return pairs


def _value(text: str) -> Any:
    """Return a setting as JSON if it is JSON, as `12`, `1e6` and `true` are, and else as text."""
    words = {"true": True, "false": False, "null": None, "none": None}
    try:
        return words[text.lower()] if text.lower() in words else json.loads(text)
    except (ValueError, RecursionError):
        return text
