"""A part of the user's calibration text that is kept from the fit, so that it can be scored."""

import re
from dataclasses import replace

from mlxq.text.assistant_turns import spread
from mlxq.text.records import Record, render
from mlxq.text.tokenizer import Tokenizer
from mlxq.text.user_file import CHARACTERS_PER_TOKEN, UserText
from mlxq.text.windows import encode

_PASSAGE = re.compile(r".{1,1000}\S{0,100}", re.DOTALL)  # of plain text, to the end of a word
_FEWEST_PARTS = 4
_FEWEST_TOKENS = 64


def set_aside(
    tokenizer: Tokenizer, file: UserText, fitted: int, scored: int
) -> tuple[UserText, UserText | None]:
    """Return the text to fit on, and records or passages from all through it to score on.

    The first keeps at least `fitted` tokens, not counting repeats. The second has about `scored`,
    or is None if the file has none to spare. No record is in both.
    """
    content = file.content
    if not isinstance(content, str) and len(content) == 1:
        content = render(content[0], tokenizer)
    parts: list[Record] = _PASSAGE.findall(content) if isinstance(content, str) else content
    keys = list(map(repr, parts))
    distinct = list(dict(zip(keys, parts, strict=True)).items())
    aside, kept, taken = set[str](), 0, 0
    for key, part in map(distinct.__getitem__, spread(len(distinct))):
        start = render(part, tokenizer)[: (fitted + scored) * CHARACTERS_PER_TOKEN]
        size = len(encode(tokenizer, start))
        if kept < fitted:
            kept += size
        elif taken < scored or len(aside) < _FEWEST_PARTS:
            aside.add(key)
            taken += size
        else:
            break
    if taken < _FEWEST_TOKENS:
        return file, None

    def text_of(some: list[Record]) -> UserText:
        joined = "".join(map(str, some)) if isinstance(content, str) else some
        return replace(file, content=joined)

    rest = [part for key, part in zip(keys, parts, strict=True) if key not in aside]
    return text_of(rest), text_of([part for key, part in distinct if key in aside])
