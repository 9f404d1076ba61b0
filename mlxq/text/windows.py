"""Text as equal windows of tokens, with no padding, for calibration and for scoring."""

import math
import re
from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import takewhile
from operator import eq
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from mlxq.errors import MlxqError
from mlxq.listener import Listener
from mlxq.text.records import OTHER_WORDS, Chat, Record, render, with_tool_turns_shown
from mlxq.text.shipped import CALIBRATION, even_mix, shipped_records
from mlxq.text.tokenizer import Tokenizer
from mlxq.text.user_file import CHARACTERS_PER_TOKEN, UserText

Windows = NDArray[np.int32]  # (windows, length)
_Cut = Callable[[list[int], list[int], int, int, Path], Windows]

_SEPARATOR = "\n\n"
_PROMPT_SHARE = 0.25  # of an excerpt, at most
# Characters. Up to here, windows are spaced by tokens, as other tools space WikiText-2's.
_TOKENIZED_WHOLE = 2**21


def calibration_windows(
    tokenizer: Tokenizer, file: UserText | None, tokens: int, length: int, listener: Listener
) -> Windows:
    """About `tokens` tokens of the shipped text or of `file`, in windows of at most `length`."""
    length = max(2, min(length, tokens))
    count = max(1, round(tokens / length))
    if file is None:
        windows = _shipped_windows(tokenizer, count, length)
    else:
        windows = _file_windows(tokenizer, file, count, length, listener, _covering)
    if windows.size < count * length:
        more = "Give more with --calibration FILE." if file is None else "More would fit better."
        listener.warn(
            f"{_name_of(file)} gives only {windows.size:,} of the "
            f"{count * length:,} tokens wanted for calibration. {more}"
        )
    return windows


def scoring_windows(
    tokenizer: Tokenizer, file: UserText, count: int, length: int, listener: Listener
) -> tuple[Windows, int]:
    """Return up to `count` windows spaced evenly through `file`, and how many tokens it gave.

    Plain text is scored the way perplexity usually is: as one stream of tokens, with no BOS.
    """
    if not isinstance(content := file.content, str):
        windows = _file_windows(tokenizer, file, count, length, listener, cut)
    elif len(content) > _TOKENIZED_WHOLE:
        windows = _stretches(tokenizer, content, [], count, length, file.path, cut)
    else:
        ids = encode(tokenizer, content) if content.strip() else []
        return _evenly_spaced(ids, count if len(ids) > length else 1, length, file.path), len(ids)
    return windows, windows.size


def joined(windows: Windows, opening: int, longest: int) -> Windows:
    """Return fewer and longer windows. Only the first of each run keeps its `opening` tokens."""
    count, length = windows.shape
    run = max(n for n in range(1, max(1, longest // length) + 1) if count % n == 0)
    return np.hstack([windows[::run, :opening], windows[:, opening:].reshape(count // run, -1)])


def shared_start(ours: Sequence[object], theirs: Sequence[object]) -> int:
    """Return how many items two sequences have in common before they first differ."""
    return sum(takewhile(bool, map(eq, ours, theirs)))


def excerpt(
    record: Record, longest: int, tokenizer: Tokenizer, opening: list[int]
) -> tuple[list[int], range]:
    """Return up to `longest` of a record's tokens, and the places at which a model would write.

    It only reads a chat's prompt, of which a template's own words may be the most. So only the
    prompt's end is kept. The last token parts the record from the next.
    """

    def tokens_of(record: Record) -> list[int]:
        return encode(tokenizer, _as_one_text([record], tokenizer, opening) + _SEPARATOR)

    written = range(len(ids := tokens_of(record)))
    if isinstance(record, Chat) and (place := record.first_answer):
        other = {"role": "assistant", "content": OTHER_WORDS}
        parting = tokens_of(replace(record, messages=(*record.messages[:place], other)))
        prompt = min(shared_start(ids, parting), len(ids) - 1)
        ids = ids[(skipped := max(0, prompt - int(_PROMPT_SHARE * longest))) :]
        written = range(prompt - skipped - 1, len(ids) - 1 - len(encode(tokenizer, _SEPARATOR)))
    return ids[:-1][: longest - 1] + ids[-1:], written


def _name_of(file: UserText | None) -> Path | str:
    return file.path if file else "The shipped text"


def _shipped_windows(tokenizer: Tokenizer, count: int, length: int) -> Windows:
    opening = tokenizer.opening_ids[: length - 1]
    wanted = count * (length - len(opening))
    kinds = shipped_records(CALIBRATION).values()
    mix = even_mix(kinds, lambda record, most: excerpt(record, most, tokenizer, opening)[0], wanted)
    return cut(mix, opening, count, length, "The shipped text")


def _file_windows(
    tokenizer: Tokenizer,
    file: UserText,
    count: int,
    length: int,
    listener: Listener,
    if_short: _Cut,
) -> Windows:
    opening, content = tokenizer.opening_ids[: length - 1], file.content
    if not isinstance(content, str):
        shown = [with_tool_turns_shown(record, tokenizer) for record in content]
        if changed := sum(new is not old for new, old in zip(shown, content, strict=True)):
            listener.warn(
                f"The model's chat template leaves out tool calls or their results, so in "
                f"{changed:,} chats of {file.path} they are written as plain text."
            )
        content = _as_one_text(shown, tokenizer, opening)
    return _stretches(tokenizer, content.strip(), opening, count, length, file.path, if_short)


def _stretches(
    tokenizer: Tokenizer,
    text: str,
    opening: list[int],
    count: int,
    length: int,
    name: Path,
    if_short: _Cut,
) -> Windows:
    """One window from each of `count` equal stretches, of which only the start is tokenized."""
    body, rows = length - len(opening), []
    for index in range(count):
        stretch = text[len(text) * index // count : len(text) * (index + 1) // count]
        if index and (space := re.search(r"\s", stretch[:40])):
            stretch = stretch[space.start() :]  # not from the middle of a word
        rows.append(opening + _first_tokens(tokenizer, stretch, body))
        if len(rows[-1]) < length:
            return if_short(encode(tokenizer, text), opening, count, length, name)
    return np.array(rows, np.int32)


def _first_tokens(tokenizer: Tokenizer, text: str, count: int) -> list[int]:
    size = count * CHARACTERS_PER_TOKEN
    while len(ids := encode(tokenizer, text[:size])) <= count and size < len(text):
        size *= 4
    return ids[:count]


def cut(ids: list[int], opening: list[int], count: int, length: int, name: Path | str) -> Windows:
    """As many windows as `ids` fills without overlap, up to `count`; at worst, one short one."""
    body = length - len(opening)
    rows = _evenly_spaced(ids, max(1, min(count, len(ids) // body)), body, name)
    return _opened(rows, opening)


def _covering(ids: list[int], opening: list[int], count: int, length: int, name: Path) -> Windows:
    """Return `cut`'s windows, or shorter ones if those would leave out some of a short text."""
    rows = math.ceil(len(ids) / (length - len(opening)))
    if not 1 < rows <= count:
        return cut(ids, opening, count, length, name)
    return _opened(_evenly_spaced(ids, rows, math.ceil(len(ids) / rows), name), opening)


def _opened(rows: Windows, opening: list[int]) -> Windows:
    return np.hstack([np.tile(np.array(opening, np.int32), (len(rows), 1)), rows])


def _evenly_spaced(ids: list[int], count: int, length: int, name: Path | str) -> Windows:
    if len(ids) < min(2, length):
        raise MlxqError(f"{name} has no text that the model's tokenizer can use.")
    starts = np.linspace(0, max(0, len(ids) - length), count).astype(int)
    return np.array([ids[start : start + length] for start in starts], np.int32)


def _as_one_text(records: list[Record], tokenizer: Tokenizer, opening: list[int]) -> str:
    """Join the records without their templates' BOS, which belongs only at a window's start."""
    bos = tokenizer.decode(opening)
    texts = (render(record, tokenizer).removeprefix(bos).strip("\n") for record in records)
    return _SEPARATOR.join(text for text in texts if text)


def encode(tokenizer: Tokenizer, text: str) -> list[int]:
    """Return the ids of what the tokenizer knows of `text`, with no BOS."""
    try:
        return tokenizer.encode(text, special_tokens=False)
    except MlxqError:  # a character-level tokenizer refuses what it never saw
        return tokenizer.encode(_known_characters(tokenizer, text), special_tokens=False)


def _known_characters(tokenizer: Tokenizer, text: str) -> str:
    unknown: dict[int, None] = {}
    for character in set(text):
        try:
            tokenizer.encode(character, special_tokens=False)
        except MlxqError:
            unknown[ord(character)] = None
    return text.translate(unknown)
