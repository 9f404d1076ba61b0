"""Whether a local file is the one that a repo lists."""

import hashlib
import io
from pathlib import Path
from typing import Any

from huggingface_hub import RepoFile

from mlxq.errors import MlxqError


def checksum_of(listed: RepoFile) -> tuple[Any, str]:
    """Return a digest to feed the file to, and what it should then be.

    The Hub lists a large file's SHA-256, and a small file's Git object id.
    """
    if listed.lfs is not None:
        return hashlib.sha256(), listed.lfs.sha256
    kind = "sha256" if len(listed.blob_id) == 64 else "sha1"
    return hashlib.new(kind, b"blob %d\0" % listed.size), listed.blob_id


def is_same_file(content: Path | bytes, listed: RepoFile) -> bool:
    if listed.size != (len(content) if isinstance(content, bytes) else content.stat().st_size):
        return False
    digest, expected = checksum_of(listed)
    with io.BytesIO(content) if isinstance(content, bytes) else content.open("rb") as file:
        return bool(hashlib.file_digest(file, lambda: digest).hexdigest() == expected)


def damaged_twice(name: str) -> MlxqError:
    return MlxqError(
        f"{name} arrived damaged twice: it does not match the Hub's checksum. "
        "Try again later, or on another network."
    )
