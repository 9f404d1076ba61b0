"""More of the calibration text, which the fit has not seen, to weigh the layers on."""

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from mlxq.listener import Quiet
from mlxq.text.tokenizer import Tokenizer
from mlxq.text.user_file import UserText
from mlxq.text.windows import Windows, calibration_windows

_POOL = 4  # times the tokens that are wanted
_RUN = 8  # tokens
_MOST_SEEN = 0.3  # of a window's runs: chats share their template's


def unseen_windows(
    tokenizer: Tokenizer, file: UserText | None, fitted: Windows, tokens: int, length: int
) -> Windows:
    """Return about `tokens` tokens. A user's file gives fewer if it has no more that are new."""
    pool = calibration_windows(tokenizer, file, _POOL * tokens, length, Quiet())
    count, run = max(1, tokens // length), min(_RUN, pool.shape[1], fitted.shape[1])
    seen = {each.tobytes() for row in sliding_window_view(fitted, run, axis=1) for each in row}
    runs = sliding_window_view(pool, run, axis=1)
    shares = np.array([np.mean([each.tobytes() in seen for each in row]) for row in runs])
    fresh = pool[shares <= max(_MOST_SEEN, 0 if file else np.sort(shares)[:count][-1])]
    return fresh[np.linspace(0, len(fresh), min(count, len(fresh)), endpoint=False, dtype=int)]
