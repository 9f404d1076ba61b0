"""How much memory a conversion takes. It follows the model's widths, not its size or the text."""

from collections.abc import Mapping

from mlxq import device
from mlxq.conversion.calibration.splits import CalibrationText
from mlxq.conversion.recipe import Recipe
from mlxq.conversion.vision import VisionSetup
from mlxq.evaluation.quality import SCORED_TOKENS
from mlxq.formatting.sizes import format_size
from mlxq.listener import Listener
from mlxq.network.held_block import held_blocks
from mlxq.network.streaming import StreamedNetwork
from mlxq.quantize.methods import LDLQ, RTN
from mlxq.sensitivity.probe import backward_batches
from mlxq.tensors.chunks import largest_chunk

_PROGRAM_BYTES = 300 * 10**6  # Python and the libraries
_MLX_VLM_BYTES = 400 * 10**6  # with the libraries that it imports, and a second tokenizer
_GRAPH_ARRAYS = 40  # that the backward pass through one block holds
_TOKENIZER_GROWTH = 15  # bytes of memory for each byte of its files


def peak_bytes(
    streamed: StreamedNetwork,
    recipe: Recipe,
    text: CalibrationText | None,
    files: Mapping[str, bytes],
    vision: VisionSetup | None,
) -> int:
    """Return an estimate, with factors fitted to the peaks of conversions at real shapes."""
    wiring = streamed.wiring
    chunk = 4 * max(map(largest_chunk, streamed.network.weights.values()))
    work = 6 * chunk
    if text is not None:
        activations = 4 * streamed.batches(text.fitted)[0].size * wiring.widest
        logits = 4 * min(device.array_values(), SCORED_TOKENS * wiring.vocabulary)
        work = max(
            5 * activations + 6 * chunk, (3 if wiring.plain_head else 5) * logits + 6 * chunk
        )
        if recipe.method.sequential:
            work = max(work, 6 * activations + 8 * chunk + _moments_bytes(streamed))
        tokens = 0 if recipe.stream else backward_batches(streamed, text.probed)[0].size
        work = max(work, _GRAPH_ARRAYS * 4 * tokens * wiring.widest + 6 * chunk)
        work += max(held_blocks(streamed).values(), default=0)
    fixed = _PROGRAM_BYTES + _TOKENIZER_GROWTH * sum(map(len, files.values()))
    if vision:
        fixed += _MLX_VLM_BYTES + sum(chat.nbytes for chat in vision.chats)
    if vision and vision.streamed:
        towers = vision.streamed.towers
        fixed += 2 * towers.resident_bytes  # the source's, and in scoring the model's
        moments = _moments_bytes(towers) if recipe.method.sequential else 0
        work = max(
            work, 8 * 4 * towers.sample.tokens.size * towers.wiring.widest + 6 * chunk + moments
        )
    return fixed + streamed.resident_bytes + min(device.CACHE_BYTES, work) + work


def _moments_bytes(streamed: StreamedNetwork) -> int:
    """Return the most that one matrix's Z'Z, Cholesky factor and cross term take."""
    sizes = [0]
    for name in streamed.wiring.called_once:
        *_, rows, columns = streamed.layers[name].shape
        others = rows if name in streamed.wiring.streams else columns * (3 if rows > columns else 1)
        sizes.append(4 * columns * (2 * columns + others))
    return max(sizes)


def warn_if_short_of_memory(
    needed: int, streamed: StreamedNetwork, recipe: Recipe, listener: Listener
) -> None:
    """Warn beforehand, as the system may end a process that runs out with no word."""
    if needed > (available := device.working_set()):
        less = (LDLQ if recipe.method.sequential else RTN).name
        listener.warn(
            f"This needs about {format_size(needed)} of memory, and MLX can use "
            f"{format_size(available)} here. --method {less} needs less."
        )
    name, tensor = max(streamed.network.weights.items(), key=lambda item: largest_chunk(item[1]))
    if (size := 4 * largest_chunk(tensor)) > device.largest_buffer():
        listener.warn(
            f"{name} takes {format_size(size)} at once, and the device's largest array is "
            f"{format_size(device.largest_buffer())}."
        )
