"""A tokenizer's files, with those added that apps other than mlx-lm need."""

from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from mlxq.errors import MlxqError
from mlxq.listener import Listener
from mlxq.text.scoring import scoring_text
from mlxq.text.tokenizer import Tokenizer, load_tokenizer, lone_template

_FILE = "tokenizer.json"  # the only form that Swift and Rust apps read


def portable_files(
    files: Mapping[str, bytes],
    config: Mapping[str, Any],
    tokenizer: Tokenizer,
    trust_remote_code: bool,
    listener: Listener,
) -> dict[str, bytes]:
    """Return `files`, from which `tokenizer` was loaded, with tokenizer.json and a template."""
    files = {**files, **lone_template(files)}
    if _FILE in files:
        return files
    if inner := getattr(tokenizer.backend, "backend_tokenizer", None):
        completed = files | {_FILE: inner.to_str().encode()}
        with suppress(MlxqError):
            again = load_tokenizer(completed, config, trust_remote_code, tokenizer.name)
            ours, theirs = (
                scoring_text(each, None, 8, 256).windows.tolist() for each in (again, tokenizer)
            )
            if ours == theirs and again.stop_ids == tokenizer.stop_ids:
                return completed
    listener.warn(
        f"The tokenizer of {tokenizer.name} cannot be written as {_FILE}, so only Python apps "
        "will load the model."
    )
    return files
