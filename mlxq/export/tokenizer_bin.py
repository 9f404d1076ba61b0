"""llama2.c's tokenizer.bin, from a SentencePiece-style BPE."""

import json
import struct
from collections.abc import Mapping
from typing import Any

from mlxq.converters.tokenizers.conversion import load_tokenizer_json
from mlxq.converters.tokenizers.scored_vocabulary import PIECE_HEADER, SPACE
from mlxq.errors import MlxqError

_FIRST_BYTE = 3  # after the unknown, BOS and EOS tokens
_BYTES = [f"<0x{byte:02X}>" for byte in range(256)]
_NEVER_MERGED = -1e9


def tokenizer_bin(files: Mapping[str, bytes], vocabulary: int) -> bytes:
    """Return llama2.c's tokenizer file, with a piece for each of `vocabulary` ids."""
    if "tokenizer.json" not in files:
        raise MlxqError("it has no tokenizer.json.")
    tokenizer = load_tokenizer_json(files)
    model = json.loads(tokenizer.to_str())["model"]
    pieces = [tokenizer.id_to_token(token) or f"<unused{token}>" for token in range(vocabulary)]
    if model["type"] != "BPE" or pieces[_FIRST_BYTE : _FIRST_BYTE + 256] != _BYTES:
        raise MlxqError("llama2.c reads only a SentencePiece BPE with its bytes at ids 3 to 258.")
    scores = _scores(model, pieces)
    texts = [
        (f"\n{piece}\n" if token in (1, 2) else piece.replace(SPACE, " ")).encode()
        for token, piece in enumerate(pieces)
    ]
    body = (PIECE_HEADER.pack(s, len(text)) + text for s, text in zip(scores, texts, strict=True))
    return struct.pack("<I", max(map(len, texts))) + b"".join(body)


def _scores(model: Mapping[str, Any], pieces: list[str]) -> list[float]:
    """Return scores that give tokenizer.json's order of merges, which is all that they decide."""
    ranked = dict.fromkeys(left + right for left, right in model["merges"])
    ranked |= dict.fromkeys(piece for piece in pieces if len(piece) == 1)
    scores = {piece: -float(rank) for rank, piece in enumerate(ranked)}
    reserved = _FIRST_BYTE + len(_BYTES)
    return [0.0] * reserved + [scores.get(piece, _NEVER_MERGED) for piece in pieces[reserved:]]
