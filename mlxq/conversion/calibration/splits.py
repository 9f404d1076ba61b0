"""The calibration text, and which part of it each sweep takes."""

from dataclasses import dataclass, replace

from mlxq.conversion.recipe import Recipe
from mlxq.evaluation.quality import SCORED_TOKENS
from mlxq.listener import Listener, Quiet
from mlxq.network.streaming import StreamedNetwork
from mlxq.quantize.methods import LDLQ, Method
from mlxq.text.set_aside import set_aside
from mlxq.text.tokenizer import Tokenizer
from mlxq.text.unseen import unseen_windows
from mlxq.text.user_file import UserText
from mlxq.text.validation import with_unseen_validation
from mlxq.text.windows import Windows, calibration_windows

WINDOW_TOKENS = 256
FIRST_TOKENS = LDLQ.tokens  # of a sequential method's text, for the first sweep
_PROBE_WINDOW = 64  # many short windows vary less than a few long ones


@dataclass(frozen=True)
class CalibrationText:
    fitted: Windows
    first: Windows  # those of them that the first sweep takes
    probed: Windows  # others, for the backward sweep: on its own text a fit looks too good
    scored: Windows | None = None  # of a user's text, for the report
    scored_is_fitted: bool = False  # as it had none to spare


def probed_tokens(method: Method, fitted: int, mixed: bool) -> int:
    """Return how many tokens the backward sweep takes. More calibration text brings more."""
    share = 1 if method.sequential else 0.5 if not mixed else 2 if fitted > 2 * FIRST_TOKENS else 1
    return min(fitted, int(method.probed * share))


def calibration_text(
    streamed: StreamedNetwork,
    tokenizer: Tokenizer,
    file: UserText | None,
    recipe: Recipe,
    tokens: int,
    listener: Listener,
) -> CalibrationText:
    method, fitting = recipe.method, streamed.network.window_length
    spare = None
    if file is not None:
        file, spare = set_aside(tokenizer, file, tokens, SCORED_TOKENS)
    first = fitted = calibration_windows(tokenizer, file, tokens, fitting(WINDOW_TOKENS), listener)
    if method.sequential:
        first = evenly_spaced(fitted, FIRST_TOKENS)
        if file is not None:
            fitted = with_unseen_validation(fitted, tokenizer, file.path, listener)
    probed = probed_tokens(method, tokens, recipe.mixes or recipe.has_budget)
    length = fitting(WINDOW_TOKENS if method.sequential else _PROBE_WINDOW)
    others = unseen_windows(tokenizer, file, first, probed, length)
    if others.size < probed // 2:  # on so little of a user's text, chance would choose the bits
        others = unseen_windows(tokenizer, None, first, probed, length)
    text = CalibrationText(fitted, first, others)
    if file is None:
        return text
    if spare is None:
        return replace(text, scored=evenly_spaced(fitted, SCORED_TOKENS), scored_is_fitted=True)
    scored = calibration_windows(tokenizer, spare, SCORED_TOKENS, fitting(WINDOW_TOKENS), Quiet())
    return replace(text, scored=scored)


def evenly_spaced(windows: Windows, tokens: int) -> Windows:
    """Return just enough of `windows` for `tokens` tokens, if there are so many."""
    return windows[:: max(1, windows.size // tokens)][: -(-tokens // windows.shape[1])]
