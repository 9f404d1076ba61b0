"""Running one batch up to some layers, and catching what they are given."""

from collections import defaultdict
from collections.abc import Callable, Collection
from contextlib import ExitStack

import mlx.core as mx
import numpy as np

from mlxq.arrays import floats, rows, view
from mlxq.conversion.calibration.statistics import Activations
from mlxq.models.mlx_lm_bridge import queries_watched
from mlxq.network.layers import Call
from mlxq.network.replay import Pause, Replay
from mlxq.network.streaming import StreamedNetwork

See = Callable[[str, Activations], None]


class Observer:
    def __init__(self, streamed: StreamedNetwork, replay: Replay) -> None:
        self._streamed, self.replay = streamed, replay

    def observe(self, batch: int, names: Collection[str], see: See, runs_on: bool) -> None:
        """Show `see` the activations of each of the layers `names`.

        Unless the pass `runs_on` through the last of them, it stops at that layer's input, and
        gives no output.
        """
        streamed = self._streamed
        last = max(streamed.places[name] for name in names)
        repeated: defaultdict[str, list[Activations]] = defaultdict(list)
        awaiting_queries: list[Call] = []

        def catch(name: str, seen: Activations) -> None:
            if name in streamed.wiring.called_once:
                see(name, seen)
            else:
                repeated[name].append(seen)

        def on_queries(queries: mx.array) -> None:
            """Take the queries as the inputs of the layers that wait for them.

            Latent attention makes its keys with a matrix that decoding applies to queries.
            """
            while awaiting_queries:
                layer = awaiting_queries.pop().layer
                heads, _, width = layer.shape
                if queries.shape[1] == heads and queries.shape[-1] >= width:
                    catch(layer.name, _by_head(queries[..., :width]))
                if not runs_on:
                    raise Pause

        def tap(call: Call) -> mx.array:
            name = call.layer.name
            is_later = streamed.places.get(name, -1) > last and call.role != "embedding"
            if is_later and not awaiting_queries:
                raise Pause
            if name not in names or call.role == "embedding":
                return call.apply()
            if call.transposed:
                awaiting_queries.append(call)
                hooks.enter_context(queries_watched(on_queries))
                return call.apply()
            output = call.apply() if runs_on or streamed.places[name] < last else None
            if seen := self._activations(call, output):
                catch(name, seen)
            if output is None:
                raise Pause
            return output

        hooks = ExitStack()
        hidden = self.replay.run(batch, tap, hooks)
        if hidden is not None and streamed.head in names:
            see(str(streamed.head), Activations(rows(hidden)))
        for name, calls in repeated.items():
            routes = [seen.routes for seen in calls if seen.routes is not None]
            inputs = np.concatenate([seen.inputs for seen in calls])
            see(name, Activations(inputs, np.concatenate(routes) if routes else None))

    def _activations(self, call: Call, output: mx.array | None) -> Activations | None:
        x, module = call.inputs, call.layer.module
        if x.shape[-1] != call.layer.shape[-1] or not mx.issubdtype(x.dtype, mx.floating):
            return None
        if call.role == "heads" and x.ndim > 2 and x.shape[-3] > 1:
            return _by_head(x)
        if call.experts is not None:
            return Activations(rows(x), view(call.experts).reshape(-1))
        windows = call.windows if call.by_window else 0
        if (stream := self._streamed.stream_of(call)) is None:
            return Activations(rows(x), windows=windows)
        if output is None:
            return Activations(rows(x), None, rows(stream))
        bias = floats(module["bias"]) if "bias" in module else np.float32(0)
        return Activations(rows(x), None, rows(stream), rows(output) - bias, windows)


def _by_head(x: mx.array) -> Activations:
    """Return x, [..., heads, length, width], as rows that are routed to their heads."""
    inputs = rows(x.swapaxes(-3, -2))
    return Activations(inputs, np.arange(len(inputs)) % x.shape[-3])
