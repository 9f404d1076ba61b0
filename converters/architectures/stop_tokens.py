"""Gathers a model's end tokens where stock mlx-lm looks for them."""

import json
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from mlxq.listener import Listener
from mlxq.tensors.checkpoint import Checkpoint
from mlxq.text.tokenizer import stated_stop_ids

_KEY = "eos_token_id"


def with_stop_tokens(
    config: Mapping[str, Any], files: Mapping[str, bytes], config_file: Path
) -> dict[str, Any]:
    """`config` with every end token of its own, its text_config and the generation config."""
    if not (found := stated_stop_ids(config, files, config_file)):
        return dict(config)
    return {**config, _KEY: found if len(found) > 1 else found[0]}


def warn_of_unreachable_stops(checkpoint: Checkpoint, listener: Listener) -> None:
    """The sign of a token that was added without resizing, or of another model's files."""
    config, inner = checkpoint.config, checkpoint.config.get("text_config")
    size = (inner if isinstance(inner, dict) else config).get("vocab_size")
    stated = config.get(_KEY)
    ids = [*(stated if isinstance(stated, list) else [stated]), _added_end(checkpoint.files)]
    if type(size) is int and (past := [n for n in ids if type(n) is int and n >= size]):
        listener.warn(
            f"{checkpoint.origin.name} names token {past[0]} as an end of text, but has only "
            f"{size:,} tokens, so it can never write that one. Are its files all of one model?"
        )


def _added_end(files: Mapping[str, bytes]) -> int | None:
    """The id of the tokenizer's end token, if it is an added one. The vocabulary is not parsed."""
    token = json.loads(files.get("tokenizer_config.json", "{}")).get("eos_token")
    text = token.get("content") if isinstance(token, dict) else token
    quoted = re.escape(json.dumps(text, ensure_ascii=False).encode(errors="replace"))
    found = re.search(
        rb'"id": ?(\d{1,9}),\s*"content": ?' + quoted, files.get("tokenizer.json", b"")
    )
    return int(found[1]) if found else None
