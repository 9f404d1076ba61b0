"""Paths as users type them."""

import os
from pathlib import Path

from mlxq.errors import MlxqError


def user_path(name: str | os.PathLike[str]) -> Path:
    """Return the path with a leading ~ expanded."""
    try:
        return Path(name).expanduser()
    except RuntimeError:
        raise MlxqError(f"{name} starts with the name of no user's home.") from None
