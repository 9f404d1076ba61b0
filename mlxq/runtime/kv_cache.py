"""A network's cache, together with the tokens that it holds."""

import copy
import sys
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import mlx.core as mx
from mlx_lm.models.cache import KVCache, make_prompt_cache

from mlxq.cpu.backend import on_cpu
from mlxq.errors import MODEL_FAULTS, MlxqError
from mlxq.models.corrections.ropes import long_text, switch_length
from mlxq.models.mlx_vlm_bridge import own_positions

KV_BITS = (4, 8)  # mlx-lm's quantized cache sizes its buffers wrongly at 3, 5 and 6 bits
_PREFILL_STEP_ON_GPU = 2048
_PREFILL_STEP_ON_CPU = 512  # Ctrl-C and the progress bar wait for a step to end
# Many templates write an answer's opening, such as <think>, in another way once it is history.
_UNSETTLED_TOKENS = 16
_COMPARED_AT_ONCE = 256  # tokens: lists compare far faster than a loop over them

_Saved = tuple[int, dict[int, Any]]  # a length, and copies of the layers that cannot be cut to it


class Context:
    def __init__(self, network: Any, kv_bits: int | None = None) -> None:
        self._network = network
        self._kv_bits = kv_bits
        self._switch = switch_length(network) or sys.maxsize
        self._is_long = False  # which of LongRoPE's sets of factors the cache was filled with
        self.is_kept = False  # for a next turn, and so worth a checkpoint
        self._clear()

    def _clear(self) -> None:
        self.tokens: list[int] = []
        self._fed = 0  # differs from len(tokens) while a step is under way
        # A window's own cache cannot be quantized, so all is kept and the mask alone slides.
        make_full = getattr(self._network, "make_full_cache", None) if self._kv_bits else None
        self._cache: list[Any] = make_full() if make_full else make_prompt_cache(self._network)
        self._positions: dict[str, Any] = {}
        self._mark: _Saved | None = None
        self._checkpoint: _Saved | None = None

    @property
    def nbytes(self) -> int:
        saved = self._checkpoint[1].values() if self._checkpoint else ()
        return sum(layer.nbytes for layer in (*self._cache, *saved)) if self._fed else 0

    def run(self, tokens: Sequence[int]) -> mx.array:
        """Append `tokens`, and return their logits [1, len(tokens), vocabulary]."""
        self.prepare_step(len(tokens))
        logits: mx.array = self._forward(self._network, _as_batch(tokens))
        self.confirm(tokens)
        return logits

    def run_ahead(self, tokens: mx.array) -> mx.array:
        """`run` for tokens that the device may still be computing. `confirm` them afterwards."""
        self.prepare_step(tokens.size)
        logits: mx.array = self._forward(self._network, tokens[None])
        return logits

    def prepare_step(self, count: int) -> None:
        """Read the text anew if `count` more tokens take it across LongRoPE's switch."""
        crosses = (self._fed + count > self._switch) != self._is_long
        if crosses and self._fed == len(self.tokens):  # else a draft is running ahead
            self._move_to(list(self.tokens), self._fed + count, None)

    def most_guesses(self) -> int:
        """Return how many tokens may follow the next in one step, and leave its logits the same."""
        room = self._switch - len(self.tokens) - 1
        return room if room >= 0 else sys.maxsize

    def use_long_factors(self, is_long: bool) -> None:
        """Start again, for a text on the other side of LongRoPE's switch."""
        self._is_long = is_long
        self._clear()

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

    def settle(self) -> None:
        """Start what a step left lazy in recurrent state, which no other thread could evaluate."""
        if self._fed:
            mx.async_eval([layer.state for layer in self._cache if not _trims(layer, 0)])

    def move_to(
        self, tokens: Sequence[int], progress: Callable[[int, int], None] | None = None
    ) -> int:
        """Hold exactly `tokens`, and return how many of them did not have to be run again."""
        return self._move_to(tokens, len(tokens) + 1, progress)

    def _move_to(
        self, tokens: Sequence[int], length: int, progress: Callable[[int, int], None] | None
    ) -> int:
        reused = self.start_reading(tokens, length)
        step = _PREFILL_STEP_ON_CPU if on_cpu() else _PREFILL_STEP_ON_GPU
        is_long = len(tokens) - reused > step
        while len(self.tokens) < len(tokens):
            self.read_on(tokens, step)
            if is_long:
                mx.clear_cache()  # each step's buffers have new sizes, so none would be reused
            if is_long and progress:
                progress(len(self.tokens) - reused, len(tokens) - reused)
        return reused

    def start_reading(self, tokens: Sequence[int], length: int) -> int:
        """Keep what serves `tokens`, and return how many of them that is.

        `length` is that of the text after the step that follows.
        """
        if (length > self._switch) != self._is_long:
            self.use_long_factors(not self._is_long)
        self.keep_start_of(tokens)
        return len(self.tokens)

    def read_on(self, tokens: Sequence[int], most: int) -> None:
        """Append up to `most` more of `tokens`, whose start is held."""
        start, settled = len(self.tokens), len(tokens) - _UNSETTLED_TOKENS
        saves = self.is_kept and start < settled and not self.can_be_cut
        self.prefill(tokens[start : min(start + most, settled if saves else len(tokens))])
        if saves and len(self.tokens) == settled:
            self.checkpoint()

    @property
    def can_be_cut(self) -> bool:
        """Whether it can go back to any point, however long it grows."""
        return all(_trims(layer, sys.maxsize) for layer in self._cache)

    def reusable(self, tokens: Sequence[int]) -> int:
        """Return how many of `tokens` `move_to` would not have to run."""
        held, shared = len(self.tokens), shared_length(self.tokens, tokens)
        if self._fed != held or (len(tokens) + 1 > self._switch) != self._is_long:
            return 0
        if shared == held or all(_trims(layer, held) for layer in self._cache):
            return shared
        saved = self._checkpoint
        return saved[0] if saved and self._leads_back(saved, shared) else 0

    def fork(self, tokens: Sequence[int]) -> "Context":
        """Return a copy that holds what serves `tokens`."""
        twin = copy.copy(self)
        twin.tokens, twin._positions = list(self.tokens), dict(self._positions)
        twin._cache, twin._mark = copy.deepcopy(self._cache), None
        twin.keep_start_of(tokens)
        for layer in twin._cache:
            if type(layer) is KVCache and layer.keys is not None:  # or it would copy all the rest
                layer.keys, layer.values = layer.keys_and_values()
        return twin

    @property
    def layers(self) -> list[Any]:
        """Return the cache itself. A batch takes its layers out while it holds them merged."""
        return self._cache

    def batch_kind(self, network: Any) -> bool | None:
        """Return the side of LongRoPE's switch for a next token, or None if it must step alone."""
        is_plain = self._network is network and all(v is None for v in self._positions.values())
        crosses = (self._fed + 1 > self._switch) != self._is_long
        return self._is_long if is_plain and self._fed and not crosses else None

    def count_in(self, token: int) -> None:
        """Note a token that a batch has run on this cache."""
        self._fed += 1
        self.confirm([token])

    def keep_start_of(self, tokens: Sequence[int]) -> None:
        """Drop whatever is held past the point where `tokens` differ."""
        self.rewind(shared_length(self.tokens, tokens))

    def mark(self, ahead: int) -> None:
        """Make sure of a way back to this point from up to `ahead` tokens further on."""
        self._mark = self._save(len(self.tokens) + ahead)

    def checkpoint(self) -> None:
        """Make sure of a way back to this point from anywhere, and any number of times."""
        self._checkpoint = self._save(sys.maxsize)

    def _save(self, reach: int) -> _Saved:
        # A copy shares its arrays with the original, until one of the two writes to them.
        saved = {i: copy.deepcopy(c) for i, c in enumerate(self._cache) if not _trims(c, reach)}
        return len(self.tokens), saved

    def rewind(self, length: int) -> None:
        """Hold no more than the first `length` tokens.

        Recurrent state and a full sliding window cannot be cut back. Those go back to the mark,
        the checkpoint or the start, and the caller runs what is missing from `tokens` again.
        """
        held = len(self.tokens)
        if self._fed != held or length == 0:  # a step was interrupted, or nothing is to stay
            self._clear()
        elif length >= held:
            return
        elif all(_trims(layer, held) for layer in self._cache):
            self._cut_to(length, {})
        elif self._mark and self._leads_back(self._mark, length):
            self._cut_to(*self._mark)
        elif self._checkpoint and self._leads_back(self._checkpoint, length):
            self._cut_to(*copy.deepcopy(self._checkpoint))
        else:
            self._clear()

    def _leads_back(self, point: _Saved, length: int) -> bool:
        """Whether `point` is within `length`, and has a copy of each layer that cannot be cut."""
        uncut = {i for i, layer in enumerate(self._cache) if not _trims(layer, len(self.tokens))}
        return point[0] <= length and uncut <= point[1].keys()

    def _cut_to(self, length: int, saved: dict[int, Any]) -> None:
        surplus, self._fed = len(self.tokens) - length, length
        for index, layer in enumerate(self._cache):
            if index in saved:
                self._cache[index] = saved[index]
            else:
                layer.trim(surplus)
        del self.tokens[length:]
        self._mark = None
        if self._checkpoint and self._checkpoint[0] > length:
            self._checkpoint = None

    def _forward(self, call: Callable[..., Any], tokens: mx.array) -> Any:
        is_first = self._fed == 0
        self._fed += tokens.size
        try:
            with own_positions(self._network, self._positions), long_text(self._is_long):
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


def shared_length(held: list[int], wanted: Sequence[int]) -> int:
    length = min(len(held), len(wanted))
    starts = range(0, length, _COMPARED_AT_ONCE)
    for start in (
        at for at in starts if held[at : at + starts.step] != wanted[at : at + starts.step]
    ):
        for at in range(start, min(start + starts.step, length)):
            if held[at] != wanted[at]:
                return at
    return length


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
