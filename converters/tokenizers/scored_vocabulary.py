"""Tokenizers made of scored pieces: SentencePiece, and llama2.c's tokenizer.bin."""

import math
import re
import struct
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, normalizers

from mlxq.converters.tokenizers.byte_level import begin_with
from mlxq.converters.tokenizers.merges import MAX_PIECES, merges_by_rank
from mlxq.errors import MlxqError

SPACE = "▁"
BYTE_PIECE = re.compile("<0x[0-9A-F]{2}>")
PIECE_HEADER = struct.Struct("<fI")  # tokenizer.bin: score, length
NORMAL, _UNKNOWN, _CONTROL, USER_DEFINED, _UNUSED, _BYTE = range(1, 7)  # SentencePiece's kinds
ADDED = (_UNKNOWN, _CONTROL, USER_DEFINED)  # matched as they are, before any merging
_UNIGRAM, _BPE = 1, 2


@dataclass(frozen=True)
class Piece:
    text: str
    score: float
    kind: int


def is_tokenizer_bin(data: bytes) -> bool:
    """Return whether it starts with a small longest length, a score and a length that fits."""
    if len(data) < 12:
        return False
    longest, _, first = struct.unpack_from("<IfI", data)
    return bool(0 < first <= longest < 2**16 and data[9:12] == bytes(3) and data[:2] != b"\xff\xfe")


def is_sentencepiece(data: bytes) -> bool:
    """Return whether it is a protobuf whose first field is a piece that starts with its text."""
    return len(data) > 4 and data[0] == data[2] == 0x0A and data[3] + 2 < data[1]


def from_tokenizer_bin(data: bytes, path: Path) -> tuple[Tokenizer, dict[str, str]]:
    """The tokenizer, and its special tokens by role."""
    pieces = list(_read_bin_pieces(data, path))
    if len(pieces) < 3:
        raise MlxqError(f"{path} is cut short: it holds only {len(pieces)} pieces.")
    repeated, count = Counter(piece.text for piece in pieces).most_common(1)[0]
    if count > 1:
        raise MlxqError(f"{path} is damaged: the piece {repeated!r} is there {count} times.")
    return _with_ends(assemble(bpe(pieces, path), pieces, [], dummy_prefix=True), pieces, 1, 2)


def from_sentencepiece(data: bytes, path: Path) -> tuple[Tokenizer, dict[str, str]]:
    """The tokenizer, and its special tokens by role."""
    from google.protobuf.message import DecodeError
    from sentencepiece import SentencePieceProcessor, sentencepiece_model_pb2

    damaged = MlxqError(f"{path} is a damaged or cut-short SentencePiece model. Download it again.")
    try:
        proto = sentencepiece_model_pb2.ModelProto.FromString(data)  # type: ignore[attr-defined]
        processor = SentencePieceProcessor(model_proto=data)
    except (DecodeError, RuntimeError, ValueError) as error:
        raise damaged from error
    pieces = [Piece(piece.piece, piece.score, piece.type) for piece in proto.pieces]
    sound = all(isinstance(piece.text, str) and math.isfinite(piece.score) for piece in pieces)
    unknown = [token for token, piece in enumerate(pieces) if piece.kind == _UNKNOWN]
    has_its_end = proto.HasField("normalizer_spec")  # the specs follow the pieces
    if not sound or not has_its_end or len(unknown) != 1:
        raise damaged
    trainer, spec = proto.trainer_spec, proto.normalizer_spec
    if trainer.model_type not in (_UNIGRAM, _BPE) or trainer.treat_whitespace_as_suffix:
        raise MlxqError(f"{path}: only BPE and unigram models with leading spaces are supported.")
    model = (
        bpe(pieces, path)
        if trainer.model_type == _BPE
        else models.Unigram(
            [(piece.text, piece.score) for piece in pieces],
            unknown[0],
            trainer.byte_fallback,
        )
    )
    steps: list[Any] = []
    if spec.precompiled_charsmap:
        try:
            steps.append(normalizers.Precompiled(spec.precompiled_charsmap))
        except Exception as error:  # the library raises no narrower type
            raise damaged from error
    if spec.remove_extra_whitespaces:
        steps.append(normalizers.Replace(Regex(r"\A +| +\z|(?<= ) +"), ""))
    tokenizer = assemble(model, pieces, steps, spec.add_dummy_prefix)
    return _with_ends(tokenizer, pieces, processor.bos_id(), processor.eos_id())


def _read_bin_pieces(data: bytes, path: Path) -> Iterator[Piece]:
    at = 4
    for token in range(MAX_PIECES + 1):
        if at == len(data):
            return
        start = at + PIECE_HEADER.size
        score, length = PIECE_HEADER.unpack(data[at:start].ljust(PIECE_HEADER.size, b"\0"))
        at = start + length
        if at > len(data):
            raise MlxqError(f"{path} is cut short in piece {token}. Download it again.")
        try:
            text = data[start:at].decode()
        except UnicodeDecodeError as error:
            raise MlxqError(f"{path}: piece {token} is not UTF-8. Pass --tokenizer.") from error
        if not text or not math.isfinite(score):
            raise MlxqError(f"{path} is damaged at piece {token}. Download it again.")
        if token < 3:
            yield Piece(text.strip("\n") or text, score, _CONTROL if token else _UNKNOWN)
        else:
            kind = _BYTE if BYTE_PIECE.fullmatch(text) else NORMAL
            yield Piece(text.replace(" ", SPACE), score, kind)
    raise MlxqError(f"{path} is over the limit of {MAX_PIECES:,} pieces.")


def bpe(pieces: Sequence[Piece], path: Path) -> models.BPE:
    ranks = {piece.text: -piece.score for piece in pieces if piece.kind == NORMAL}
    return models.BPE(
        {piece.text: token for token, piece in enumerate(pieces)},
        merges_by_rank(ranks, path),
        unk_token=next((piece.text for piece in pieces if piece.kind == _UNKNOWN), None),
        fuse_unk=True,
        byte_fallback=any(piece.kind == _BYTE for piece in pieces),
    )


def assemble(
    model: Any, pieces: Sequence[Piece], steps: list[Any], dummy_prefix: bool
) -> Tokenizer:
    """`steps` normalize the text first."""
    tokenizer = Tokenizer(model)
    prefix = [normalizers.Prepend(SPACE)] if dummy_prefix else []
    tokenizer.normalizer = normalizers.Sequence([*steps, *prefix, normalizers.Replace(" ", SPACE)])
    # mlx-lm streams quickly only with exactly this decoder.
    trim = [decoders.Strip(" ", 1, 0)] if dummy_prefix else []
    tokenizer.decoder = decoders.Sequence(
        [decoders.Replace(SPACE, " "), decoders.ByteFallback(), decoders.Fuse(), *trim]
    )
    add_whole_pieces(tokenizer, pieces)
    return tokenizer


def add_whole_pieces(tokenizer: Tokenizer, pieces: Sequence[Piece]) -> None:
    tokenizer.add_tokens(
        [
            AddedToken(piece.text, special=piece.kind != USER_DEFINED, normalized=False)
            for piece in pieces
            if piece.kind in ADDED
        ]
    )


def _with_ends(
    tokenizer: Tokenizer, pieces: Sequence[Piece], begin: int, end: int
) -> tuple[Tokenizer, dict[str, str]]:
    """`begin` and `end` are token ids, or -1."""
    if begin >= 0:
        begin_with(tokenizer, begin)
    roles = {"bos_token": begin, "eos_token": end}
    return tokenizer, {role: pieces[token].text for role, token in roles.items() if token >= 0}
