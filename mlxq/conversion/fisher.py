"""What a backward pass shows of each layer's output, for the `best` method."""

from collections import defaultdict
from collections.abc import Iterable

import mlx.core as mx
import numpy as np

from mlxq.arrays import Floats
from mlxq.conversion.progress import FOLLOWING
from mlxq.device import product
from mlxq.evaluation.probe import backward_tokens, by_window, probe
from mlxq.files.scratch import Scratch, Stored
from mlxq.listener import Listener
from mlxq.network.gradients import NoGradients
from mlxq.network.layers import Call
from mlxq.network.streaming import StreamedNetwork
from mlxq.quantize.hessian import panels
from mlxq.quantize.importance import token_weights
from mlxq.quantize.yaqa import BAND
from mlxq.text.windows import Windows

_TOKENS = 8192  # on a quarter of these, only queries and keys gain
_BATCH_VALUES = 2**21  # in one array
_HEAVIEST_OPENING = 256


def backward_batches(streamed: StreamedNetwork, windows: Windows) -> list[Windows]:
    """Return the calibration windows that the backward pass takes."""
    tokens = backward_tokens(streamed, _BATCH_VALUES)
    return streamed.batches(windows[:: -(-windows.size // _TOKENS)], tokens)


class Fisher:
    """The second moment of the loss's gradient at each plain layer's output. It waits on disk."""

    def __init__(self, scratch: Scratch) -> None:
        self._scratch = scratch
        self._bands: dict[str, list[Stored]] = {}
        # The squared gradient at a window's first token and at a mean one, summed over windows.
        self._squares: defaultdict[str, np.ndarray] = defaultdict(lambda: np.zeros(2))

    @classmethod
    def measure(
        cls, streamed: StreamedNetwork, windows: Windows, scratch: Scratch, listener: Listener
    ) -> "Fisher | None":
        """Return None, after a warning, for a model whose gradients cannot be had."""
        fisher, batches = cls(scratch), backward_batches(streamed, windows)

        def visit(call: Call, gradient: mx.array) -> None:
            if call.role == "linear" and call.layer.name in streamed.wiring.called_once:
                fisher.add(call.layer.name, by_window(call, gradient))

        try:
            for done, batch in enumerate(batches):
                listener.progress(FOLLOWING, done, len(batches))
                probe(streamed, batch, visit)
        except NoGradients as error:
            listener.warn(f"--method best can do no more than gptq here. {error}")
            return None
        finally:
            listener.progress(FOLLOWING, len(batches), len(batches))
        return fisher

    def add(self, name: str, gradient: Floats) -> None:
        """Take in a batch's gradient, [windows, tokens, outputs]."""
        bands = self._bands.setdefault(name, [])
        with np.errstate(all="ignore"):  # sums that overflow give no factor
            squares = np.einsum("wtc,wtc->wt", gradient, gradient)
            self._squares[name] += squares[:, 0].sum(), squares.mean(axis=1).sum()
            rows = gradient.reshape(-1, gradient.shape[-1])
            rows = rows * np.sqrt(token_weights(rows))[:, None]
            for place, band in enumerate(panels(rows.shape[1], BAND)):
                moment = product(rows[:, band].T, rows[:, band])
                if place < len(bands):
                    self._scratch.overwrite(bands[place], moment + self._scratch.get(bands[place]))
                else:
                    bands.append(self._scratch.put(moment))

    def __contains__(self, name: str) -> bool:
        return name in self._bands

    def among(self, name: str, rows: slice) -> Floats:
        """Return G for some rows of one band."""
        place, start = divmod(rows.start, BAND)
        within = slice(start, start + rows.stop - rows.start)
        return self._scratch.get(self._bands[name][place])[within, within]

    def opening_weight(self, names: Iterable[str]) -> float:
        """Return how many tokens a window's first counts for, in layers that share their inputs.

        Attention rests on it, so an error in its value reaches every token.
        """
        sums = (self._squares[name] for name in names if name in self)
        ratios = [float(first / mean) for first, mean in sums if 0 < mean < np.inf]
        return min(max([1.0, *ratios]), _HEAVIEST_OPENING)
