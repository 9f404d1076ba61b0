"""The merge list that makes a Hugging Face BPE act like one that merges the best-ranked piece."""

from collections.abc import Mapping
from pathlib import Path

from mlxq.errors import MlxqError

MAX_PIECES = 2**20
MAX_PIECE_LENGTH = 512


def merges_by_rank(ranks: Mapping[str, float], path: Path) -> list[tuple[str, str]]:
    """Every way to make a piece from two others, the lowest rank first."""
    if len(ranks) > MAX_PIECES or any(len(piece) > MAX_PIECE_LENGTH for piece in ranks):
        raise MlxqError(
            f"{path} is over the limit of {MAX_PIECES:,} pieces of {MAX_PIECE_LENGTH} characters."
        )
    # Among equals the longest left part goes first, as a run of spaces grows from its left end.
    order = sorted(
        (rank, -cut, piece)
        for piece, rank in ranks.items()
        for cut in range(1, len(piece))
        if piece[:cut] in ranks and piece[cut:] in ranks
    )
    return [(piece[:-cut], piece[-cut:]) for _, cut, piece in order]
