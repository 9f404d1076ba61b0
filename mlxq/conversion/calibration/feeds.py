"""The calibration text and pictures, as batches for a forward sweep."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from typing import Any

import mlx.core as mx
import numpy as np
from mlx.utils import tree_map

from mlxq.arrays import view
from mlxq.conversion.calibration.forward import Feed
from mlxq.conversion.calibration.hooks import Observer
from mlxq.files.scratch import Scratch, Stored
from mlxq.listener import LOOKING, Listener
from mlxq.network.blocks import with_arrays
from mlxq.network.layers import Weights
from mlxq.network.replay import Replay
from mlxq.network.streaming import StreamedNetwork
from mlxq.network.vision import StreamedVisionModel, window_of
from mlxq.text.validation import validation_windows
from mlxq.text.windows import Windows, joined
from mlxq.vision.processor import Processed

_LONG_WINDOW, _LONG_EVERY = 2048, 3  # for a sequential method, one batch in three has such windows
_UNFUSED_WINDOW = 512  # where attention or a recurrence takes memory or time by the length


@dataclass(frozen=True)
class Feeds:
    """Opens feeds, which last as long as `stack`.

    With `quantized`, each batch also runs through the layers that are quantized so far. A layer so
    sees both the inputs that it had and those that it will get.
    """

    stack: ExitStack
    source: Weights
    quantized: Weights | None = None

    def of_text(self, streamed: StreamedNetwork, windows: Windows, opening: int) -> Feed:
        """`opening` is how many tokens, such as BOS, every window starts with."""
        is_validation = validation_windows(len(windows))
        if self.quantized:
            windows = windows[np.argsort(is_validation, kind="stable")]
        batches = streamed.batches(windows)
        fitted = len(windows) - int(is_validation.sum()) if len(windows) > 1 else 7 / 8
        starts = np.cumsum([0, *map(len, batches)])[:-1]
        shares = np.clip((fitted - starts) / [*map(len, batches)], 0, 1).tolist()
        longest = streamed.network.window_length(
            _LONG_WINDOW if streamed.wiring.fuses_attention else _UNFUSED_WINDOW
        )
        for place in range(1, len(batches), _LONG_EVERY) if self.quantized else ():
            if shares[place] == 1:
                batches[place] = joined(batches[place], opening, longest)
        return self._open(streamed, batches, shares, lambda side, batch: {})

    def of_towers(self, vision: StreamedVisionModel, chats: Sequence[Processed]) -> Feed:
        shares = (~validation_windows(len(chats))).astype(float).tolist() if chats[1:] else [7 / 8]
        batches = list(map(window_of, chats))
        return self._open(vision.towers, batches, shares, lambda side, batch: chats[batch].inputs)

    def after_towers(
        self,
        towers: Feed,
        vision: StreamedVisionModel,
        chats: Sequence[Processed],
        listener: Listener,
    ) -> Feed:
        """Return the chats as the towers hand them to the language model."""
        scratch, seen = self.stack.enter_context(Scratch()), []
        for results in zip(*(replay.finish() for replay in towers.replays), strict=True):
            seen.append(with_arrays(results, lambda _, array: scratch.put(view(array))))
            listener.progress(LOOKING, len(seen), len(chats))

        def read(leaf: Any) -> Any:
            return mx.array(scratch.get(leaf)) if isinstance(leaf, Stored) else leaf

        batches = list(map(window_of, chats))
        return self._open(
            vision.reader, batches, towers.shares, lambda side, n: tree_map(read, seen[n][side])
        )

    def _open(
        self,
        streamed: StreamedNetwork,
        batches: Sequence[Windows],
        shares: Sequence[float],
        inputs: Callable[[int, int], Mapping[str, Any]],  # a batch's, for the source or the other
    ) -> Feed:
        def observer(side: int, weights: Weights) -> Observer:
            replay = Replay(streamed, batches, weights, partial(inputs, side))
            return Observer(streamed, self.stack.enter_context(replay))

        actual = observer(1, self.quantized) if self.quantized else None
        return Feed(streamed, shares, observer(0, self.source), actual)
