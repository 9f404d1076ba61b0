"""The calibration windows that `gptq` keeps out of its trial fits, to judge them on."""

from pathlib import Path

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray

from mlxq.listener import Listener, Quiet
from mlxq.text.tokenizer import Tokenizer
from mlxq.text.windows import Windows, calibration_windows

_VALIDATION_SHARE = 8  # one window in this many
_RUN = 16  # tokens: ordinary text seldom has so long a run twice
_MOST_REPEATED = 0.5


def validation_windows(count: int) -> NDArray[np.bool_]:
    """Return which of `count` windows are to validate on. There is always one."""
    every = min(_VALIDATION_SHARE, count)
    validates: NDArray[np.bool_] = np.arange(count) % every == every - 1
    return validates


def with_unseen_validation(
    windows: Windows, tokenizer: Tokenizer, file: Path, listener: Listener
) -> Windows:
    """Put shipped text in the place of validation windows that repeat the fitted text."""
    if (repeated := _repeated_share(windows)) <= _MOST_REPEATED:
        return windows
    listener.warn(
        f"{repeated:.0%} of {file} repeats itself, so each fit is checked on the shipped text. "
        "More varied text would fit better."
    )
    mixed = np.tile(windows, (2 if len(windows) == 1 else 1, 1))
    places, length = np.flatnonzero(validation_windows(len(mixed))), windows.shape[1]
    shipped = calibration_windows(tokenizer, None, len(places) * length, length, Quiet(listener))
    mixed[places] = np.resize(shipped, (len(places), length))
    return mixed


def _repeated_share(windows: Windows) -> float:
    if windows.shape[1] < _RUN:
        return 0.0
    runs = sliding_window_view(windows, _RUN, axis=1).reshape(-1, _RUN)
    return 1 - len(np.unique(runs, axis=0)) / len(runs)
