"""A network's cache, together with the tokens that it holds."""

import copy
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import mlx.core as mx
from mlx_lm.models.cache import KVCache, make_prompt_cache

from mlxq.cpu.backend import on_cpu
from mlxq.errors import MODEL_FAULTS, MlxqError

KV_BITS = (4, 8)  # mlx-lm's quantized cache sizes its buffers wrongly at 3, 5 and 6 bits
_PREFILL_STEP_ON_GPU = 2048
_PREFILL_STEP_ON_CPU = 512  # Ctrl-C and the progress bar wait for a step to end


class Context:
    def __init__(self, network: Any, kv_bits: int | None = None) -> None:
        self._network = network
        self._kv_bits = kv_bits
        self._mark: tuple[int, dict[int, Any]] | None = None
        self._clear()

    def run(self, tokens: Sequence[int]) -> mx.array:
        """Append `tokens`, and return their logits [1, len(tokens), vocabulary]."""
        logits: mx.array = self._forward(self._network, _as_batch(tokens))
        self.confirm(tokens)
        return logits

    def run_ahead(self, tokens: mx.array) -> mx.array:
        """`run` for tokens that the device may still be computing. `confirm` them afterwards."""
        logits: mx.array = self._forward(self._network, tokens[None])
        return logits

    def confirm(self, tokens: Sequence[int]) -> None:
        self.tokens += tokens

    def prefill(self, tokens: Sequence[int], **seen: Any) -> None:
        """Append `tokens` without computing their logits. `seen` is what towers made of them."""
        fill = getattr(self._network, "prefill", self._network)
        self._forward(partial(fill, **seen), _as_batch(tokens))
        try:
            mx.eval([layer.state for layer in self._cache])
        except MODEL_FAULTS as error:
            raise self.failure(error) from error
        self.confirm(tokens)

    def move_to(
        self, tokens: Sequence[int], progress: Callable[[int, int], None] | None = None
    ) -> int:
        """Hold exactly `tokens`, and return how many of them did not have to be run again."""
        self.keep_start_of(tokens)
        reused = len(self.tokens)
        step = _PREFILL_STEP_ON_CPU if on_cpu() else _PREFILL_STEP_ON_GPU
        is_long = len(tokens) - reused > step
        for start in range(reused, len(tokens), step):
            self.prefill(tokens[start : start + step])
            if is_long:
                mx.clear_cache()  # each step's buffers have new sizes, so none would be reused
            if is_long and progress:
                progress(len(self.tokens) - reused, len(tokens) - reused)
        return reused

    def keep_start_of(self, tokens: Sequence[int]) -> None:
        """Drop whatever is held past the point where `tokens` differ."""
        self.rewind(_shared_length(self.tokens, tokens))

    def mark(self, ahead: int) -> None:
        """Make sure of a way back to this point from up to `ahead` tokens further on."""
        reach = len(self.tokens) + ahead
        # A copy shares its arrays with the original, until one of the two writes to them.
        saved = {i: copy.deepcopy(c) for i, c in enumerate(self._cache) if not _trims(c, reach)}
        self._mark = (len(self.tokens), saved)

    def rewind(self, length: int) -> None:
        """Hold no more than the first `length` tokens.

        Recurrent state and a full sliding window cannot be cut back. Those go back to the mark, or
        to the start, and the caller runs what is missing from `tokens` again.
        """
        held = len(self.tokens)
        if self._fed != held or length == 0:  # a step was interrupted, or nothing is to stay
            self._clear()
        elif length >= held:
            return
        elif all(_trims(layer, held) for layer in self._cache):
            self._cut_to(length, {})
        elif self._mark and self._mark[0] <= length and self._mark_covers(held):
            self._cut_to(*self._mark)
        else:
            self._clear()

    def _mark_covers(self, held: int) -> bool:
        saved = self._mark[1] if self._mark else {}
        return all(i in saved or _trims(layer, held) for i, layer in enumerate(self._cache))

    def _cut_to(self, length: int, saved: dict[int, Any]) -> None:
        surplus, self._fed = len(self.tokens) - length, length
        for index, layer in enumerate(self._cache):
            if index in saved:
                self._cache[index] = saved[index]
            else:
                layer.trim(surplus)
        del self.tokens[length:]
        self._mark = None

    def _clear(self) -> None:
        self.tokens: list[int] = []
        self._fed = 0  # differs from len(tokens) while a step is under way
        self._cache: list[Any] = make_prompt_cache(self._network)
        self._mark = None

    def _forward(self, call: Callable[..., Any], tokens: mx.array) -> Any:
        is_first = self._fed == 0
        self._fed += tokens.size
        try:
            output = call(tokens, cache=self._cache)
        except MODEL_FAULTS as error:
            raise self.failure(error) from error
        if is_first and self._kv_bits:
            self._cache = _quantized(self._cache, self._kv_bits)
        return output

    def failure(self, error: Exception) -> MlxqError:
        advice = " Not every architecture takes --kv-bits: try without it." if self._kv_bits else ""
        cause = str(error).partition("\n")[0].rstrip(".:")
        return MlxqError(f"The model failed to run: {cause}.{advice}")


def _as_batch(tokens: Sequence[int]) -> mx.array:
    """Return the ids as [1, n], made in that shape: on a CPU even a reshape wakes a thread."""
    return mx.array([list(tokens)], mx.uint32)


def _shared_length(held: list[int], wanted: Sequence[int]) -> int:
    if held == wanted[: len(held)]:
        return len(held)
    differences = (i for i, (a, b) in enumerate(zip(held, wanted, strict=False)) if a != b)
    return next(differences, min(len(held), len(wanted)))


def _trims(cache: Any, length: int) -> bool:
    """Whether one layer's cache can be cut back to any point once it holds `length` tokens."""
    if hasattr(cache, "caches"):
        return all(_trims(part, length) for part in cache.caches)
    window = getattr(cache, "max_size", None) or getattr(cache, "chunk_size", None)
    return bool(cache.is_trimmable()) and (window is None or length < window)


def _quantized(cache: list[Any], bits: int) -> list[Any]:
    """Return the cache with its full-attention layers in `bits`. The others do not grow."""

    def group_size(layer: Any) -> int | None:
        is_full = type(layer).__name__ == KVCache.__name__  # mlx-lm's or mlx-vlm's
        if not is_full or layer.keys is None or layer.values is None:
            return None
        widths = (layer.keys.shape[-1], layer.values.shape[-1])
        return next((size for size in (64, 32) if not any(w % size for w in widths)), None)

    sizes = [group_size(layer) for layer in cache]
    if not any(sizes):
        raise MlxqError(
            "--kv-bits does not apply to this model: it needs full attention with heads whose "
            "width is a multiple of 32."
        )
    return [
        layer.to_quantized(group_size=size, bits=bits) if size else layer
        for layer, size in zip(cache, sizes, strict=True)
    ]
