"""Gathers a model's end tokens where stock mlx-lm looks for them."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from mlxq.converters.side_files import GENERATION_CONFIG
from mlxq.errors import MlxqError

_KEY = "eos_token_id"


def with_stop_tokens(
    config: Mapping[str, Any], files: Mapping[str, bytes], config_file: Path
) -> dict[str, Any]:
    """`config` with every end token of its own, its text_config and the generation config."""
    generation = json.loads(files.get(GENERATION_CONFIG, "{}"))
    places = [
        (config_file, config),
        (config_file, config.get("text_config")),
        (config_file.with_name(GENERATION_CONFIG), generation),
    ]
    found: list[int] = []
    for file, section in places:
        value = section.get(_KEY) if isinstance(section, dict) else None
        ids = [] if value is None else value if isinstance(value, list) else [value]
        if not all(type(token) is int for token in ids):
            raise MlxqError(f"{file}: {_KEY} must be a token's id or a list of ids.")
        found += ids
    if not (found := list(dict.fromkeys(found))):
        return dict(config)
    return {**config, _KEY: found if len(found) > 1 else found[0]}
