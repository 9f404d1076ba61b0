"""The memory that a model needs to run, and which Macs have it."""

from mlxq.listener import Listener
from mlxq.network.build import Network

USUAL_CONTEXT = 8192  # tokens
MAC_GB = (8, 16, 18, 24, 32, 36, 48, 64, 96, 128, 192, 256, 512)  # as sold, which is in GiB
_PROGRAM_BYTES = 300 * 10**6  # Python and the libraries
_MOST_SPARE = 10**9


def context_for(network: Network, asked: int | None) -> int:
    """Return the context to plan for, which is no longer than the model's own."""
    return network.window_length(asked or USUAL_CONTEXT)


def warn_of_shorter_context(network: Network, asked: int | None, listener: Listener) -> None:
    if asked and (longest := context_for(network, asked)) < asked:
        listener.warn(f"This model's context is {longest:,} tokens, so that is planned for.")


def run_bytes(held: int) -> int:
    """Return the memory of a program that holds so many bytes of weights and KV cache.

    The activations' share is fitted to the peaks of `generate` on SmolLM2-1.7B and Granite.
    """
    return held + _PROGRAM_BYTES + min(held // 20, _MOST_SPARE)


def gpu_share(memory: int) -> int:
    """Return the working set of a Mac with so much memory."""
    return 2 * memory // 3


def room_in(working_set: int) -> int:
    """Return what weights and KV cache may take. The rest is for reading a long prompt."""
    return working_set - min(working_set // 10, _MOST_SPARE)


def smallest_mac(held: int) -> int | None:
    """Return the GB of the smallest Mac with room for so many bytes of weights and KV cache."""
    return next((size for size in MAC_GB if held <= room_in(gpu_share(size * 2**30))), None)


def mac_text(size: int | None) -> str:
    return f"{size} GB" if size else f"over {MAC_GB[-1]} GB"
