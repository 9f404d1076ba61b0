"""Whether a local file is the one that a repo lists."""

import hashlib
import io
from pathlib import Path

from huggingface_hub import RepoFile


def is_same_file(content: Path | bytes, listed: RepoFile) -> bool:
    """The Hub lists a large file's SHA-256, and a small file's Git object id."""
    size = len(content) if isinstance(content, bytes) else content.stat().st_size
    if size != listed.size:
        return False
    if listed.lfs is not None:
        expected, digest = listed.lfs.sha256, hashlib.sha256()
    else:
        expected = listed.blob_id
        digest = hashlib.new("sha256" if len(expected) == 64 else "sha1", b"blob %d\0" % size)
    with io.BytesIO(content) if isinstance(content, bytes) else content.open("rb") as file:
        return hashlib.file_digest(file, lambda: digest).hexdigest() == expected
