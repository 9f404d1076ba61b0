"""The float type of a folder's scales and unquantized tensors, which is also its compute type."""

from collections import Counter
from collections.abc import Callable, Mapping
from typing import Any

import mlx.core as mx
import numpy as np
from numpy.typing import NDArray

from mlxq.arrays import floats
from mlxq.errors import MlxqError
from mlxq.files.shards import dtype_name
from mlxq.listener import Listener
from mlxq.models.layer_names import is_bound
from mlxq.models.mlx_vlm_bridge import ModelInputs
from mlxq.network.layers import Call
from mlxq.network.streaming import StreamedNetwork
from mlxq.network.vision import StreamedVisionModel, window_of
from mlxq.quantize.storage import FLOAT16_MAX, STORAGES, Storage
from mlxq.tensors.checkpoint import LazyTensor
from mlxq.tensors.chunks import value_range

_HEADROOM = 4  # other text may drive a value this many times higher
_HEADROOM_TO_CARRY = 2  # bfloat16 would round the float16 scales that come with a source's codes
_LOGIT_ROWS = 64


def wanted_storage(streamed: StreamedNetwork, asked: str | None) -> Storage:
    """Return the type to store, unless the model's values turn out too large for it."""
    wanted = asked or ("bfloat16" if _own_type(streamed) == "bfloat16" else "float16")
    return next(storage for storage in STORAGES if storage == wanted)


def _own_type(streamed: StreamedNetwork) -> str:
    sizes: Counter[str] = Counter()
    for tensor in streamed.network.weights.values():
        sizes[dtype_name(tensor.dtype)] += tensor.size
    return max(sizes, key=sizes.__getitem__)


def choose_storage(
    streamed: StreamedNetwork,
    vision_model: StreamedVisionModel | None,
    weights: Mapping[str, LazyTensor],
    asked: str | None,
    carries: bool,
    sample: Callable[[], NDArray[np.int32]] | None,
    listener: Listener,
) -> Storage:
    """Return a 16-bit source's own type; for another, float16 unless that may overflow.

    Without a `sample` of text, the weights cannot be read ahead of their turn to find that out.
    """
    own, wanted = _own_type(streamed), wanted_storage(streamed, asked)
    if wanted == own == "float16":
        _check_wider_tensors(weights)
    if wanted != "float16" or own == "float16":
        return wanted
    rounds = " That rounds the source's scales by up to 0.4%." if carries else ""
    if sample is None:
        if asked:
            raise MlxqError(
                "--stream cannot check that float16 holds this model. Leave out --dtype."
            )
        listener.note(f"Storing bfloat16, as --stream cannot check float16's range.{rounds}")
        return "bfloat16"
    peaks = [_largest_weight(tensor) for tensor in _floats_in(weights).values()]
    peaks.append(_largest_activation(streamed, sample(), None, listener))
    if vision_model:
        window, pixels = window_of(vision_model.sample), vision_model.sample.inputs
        peaks.append(_largest_activation(vision_model.towers, window, pixels, listener))
    peak = float(np.max(peaks))
    if peak * (_HEADROOM_TO_CARRY if carries else _HEADROOM) < FLOAT16_MAX:
        return "float16"
    reach = f"the model's values reach {peak:.3g}, and float16 ends at {FLOAT16_MAX:.0f}"
    if not asked:
        listener.note(f"Storing bfloat16: {reach}.{rounds}")
        return "bfloat16"
    if not peak < FLOAT16_MAX:
        raise MlxqError(f"--dtype float16 would overflow: {reach}. Use --dtype bfloat16.")
    listener.warn(f"Other text may overflow: {reach}. --dtype bfloat16 is safe.")
    return "float16"


def _floats_in(weights: Mapping[str, LazyTensor]) -> dict[str, LazyTensor]:
    return {
        name: tensor
        for name, tensor in weights.items()
        if tensor.size and mx.issubdtype(tensor.dtype, mx.floating) and not is_bound(name)
    }


def _check_wider_tensors(weights: Mapping[str, LazyTensor]) -> None:
    """Check the few tensors that a float16 source keeps in another type."""
    for name, tensor in _floats_in(weights).items():
        if tensor.dtype != mx.float16 and (peak := _largest_weight(tensor)) > FLOAT16_MAX:
            raise MlxqError(
                f"{tensor.file}: {name} holds {peak:.3g}, which float16 cannot. "
                "Use --dtype bfloat16."
            )


def _largest_weight(tensor: LazyTensor) -> float:
    low, high = value_range(tensor)
    return float(max(high, -low))


def _largest_activation(
    streamed: StreamedNetwork,
    windows: NDArray[np.int32],
    pixels: ModelInputs | None,
    listener: Listener,
) -> float:
    """Return the largest magnitude among each layer's inputs and outputs."""
    peaks: list[float] = []
    reached: set[str] = set()

    def note(*arrays: mx.array | None) -> None:
        for array in arrays:
            if array is not None and array.size and mx.issubdtype(array.dtype, mx.floating):
                values = floats(array)
                peaks.extend((float(values.max()), -float(values.min())))

    def tap(call: Call) -> mx.array:
        output, stream = call.apply(), streamed.stream_of(call)
        note(call.inputs, output, None if stream is None else stream + output)
        reached.add(call.layer.name)
        listener.progress("Checking float16's range", len(reached), len(streamed.layers) + 1)
        return output

    hidden: Any = streamed.forward(windows, tap, inputs=pixels)
    note(hidden if pixels is None else hidden["inputs_embeds"])
    if streamed.head:
        rows = hidden.reshape(-1, hidden.shape[-1])[:_LOGIT_ROWS]
        note(streamed.logits(rows))
    listener.progress("Checking float16's range", 1, 1)
    return float(np.max(peaks))
