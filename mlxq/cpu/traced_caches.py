"""What a model is given in the place of mlx-lm's caches while it is traced, and the ops on them."""

from dataclasses import dataclass
from typing import Any

import mlx.core as mx
from mlx_lm.models.cache import ArraysCache, KVCache, RotatingKVCache

from mlxq.cpu.instructions import HeadShape, Instruction, Op, Trace
from mlxq.cpu.symbols import Symbol, Traced, constant, require


@dataclass(frozen=True)
class _Mask:
    """A causal mask. One that a model makes for itself is an array, and is refused."""

    window: int | None


class _Cached(Traced):
    """All the keys, or all the values, of one attention cache."""

    dtype = mx.float32

    def __init__(self, index: int, window: int | None, part: str) -> None:
        self.index_in_trace, self.window, self.part = index, window, part

    def astype(self, dtype: mx.Dtype) -> "_Cached":
        return self


class AttentionCache:
    def __init__(self, trace: Trace, window: int | None) -> None:
        self._trace, self._window, self.offset = trace, window, trace.position

    def make_mask(self, _: int, return_array: bool = False, window_size: int | None = None) -> Any:
        return _Mask(window_size or self._window)

    def update_and_fetch(self, keys: Symbol, values: Symbol) -> tuple[Traced, Traced]:
        trace, heads, index = self._trace, keys.shape[1], len(self._trace.head_shapes)
        require(self.offset == trace.position, "a cache is written twice")
        require(keys.shape[:-1] == values.shape[:-1] == (1, heads, 1), "keys have other axes")
        trace.head_shapes.append(HeadShape(heads, keys.shape[3], values.shape[3]))
        trace.instructions.append(
            Instruction(Op.STORE, None, (keys.span(), values.span()), (index,))
        )
        self.offset += 1
        return _Cached(index, self._window, "keys"), _Cached(index, self._window, "values")


def attention(
    q: Symbol, k: _Cached, v: _Cached, *, scale: float, mask: Any = None, sinks: Any = None
) -> Symbol:
    index = k.index_in_trace
    require((k.part, v.part, v.index_in_trace) == ("keys", "values", index), "caches are mixed")
    require(mask is None or isinstance(mask, _Mask), "the model makes its own mask")
    windows = [size for size in (k.window, mask and mask.window) if size is not None]
    require(all(isinstance(size, int) and size > 0 for size in windows), "a window has no size")
    require(windows == sorted(windows, reverse=True), "a prompt sees more than the cache keeps")
    require(q.shape[::2] == (1, 1), "queries have other axes")
    shape = (*q.shape[:3], q.trace.head_shapes[index].value_width)
    window = min(min(windows, default=0), 2**31 - 1)
    return q.emit(Op.ATTEND, [q, sinks], index, shape=shape, number=scale, window=window)


class _State(Traced):
    """One array of a recurrent layer's cache. It starts as zeros."""

    def __init__(self) -> None:
        self.rows_read: int | None = None  # of earlier inputs; 0 for the delta rule's matrices
        self.rows_kept: int | None = None


class _Next(Traced):
    """What a state becomes: the last `rows` of its history, or 0 for the delta rule's."""

    def __init__(self, state: _State, rows: int) -> None:
        self.state, self.rows = state, rows


class _History(Traced):
    """A convolution's earlier inputs, followed by the token's own."""

    def __init__(self, state: _State, x: Symbol) -> None:
        self.state, self.x = state, x

    def __getitem__(self, index: Any) -> _Next:
        rows = -index[1].start
        tail = (slice(None), slice(-rows, None), slice(None))
        require(
            index in (tail, tail[:2]), "a convolution keeps something else than its last inputs"
        )
        return _Next(self.state, rows)


class RecurrentCache:
    lengths = None  # of the texts in a padded batch

    def __init__(self, size: int) -> None:
        self._states = [_State() for _ in range(size)]

    def __getitem__(self, index: int) -> Traced:
        return self._states[index]

    def __setitem__(self, index: int, new: _Next) -> None:
        require(new.state is self._states[index], "states change places")
        new.state.rows_kept = new.rows

    def advance(self, _: int) -> None:
        pass

    def is_updated(self) -> bool:
        """Whether the model stored just what the instructions keep."""
        return all(state.rows_read == state.rows_kept for state in self._states)


def history(arrays: list[Any], axis: int) -> Traced:
    """`mx.concatenate` of a state and the token's input."""
    state, x = arrays
    require(isinstance(state, _State) and x.ndim == 3 and axis in (1, -2), "a cache is joined")
    return _History(state, x)


def convolution(
    history: _History,
    weight: mx.array,
    stride: int = 1,
    padding: int = 0,
    dilation: int = 1,
    groups: int = 1,
) -> Symbol:
    x, (channels, taps, inputs) = history.x, weight.shape
    is_depthwise = (stride, padding, dilation, inputs) == (1, 0, 1, 1) and groups == channels
    require(is_depthwise and x.shape == (1, 1, channels), "a convolution mixes channels")
    _read(history.state, taps - 1)
    start = x.trace.new_state((taps - 1) * channels)
    return x.emit(Op.CONVOLVE, [x, constant(weight)[..., 0].T], start)


def delta_rule(
    q: Symbol, k: Symbol, v: Symbol, g: Symbol, beta: Symbol, state: _State, mask: None = None
) -> tuple[Symbol, Traced]:
    require(mask is None, "the delta rule is masked")
    _read(state, 0)
    start = v.trace.new_state(v.size * k.shape[-1])
    return v.emit(Op.DELTA_RULE, [q, k, v, g, beta], start, k.shape[-1]), _Next(state, 0)


def _read(state: _State, rows: int) -> None:
    require(state.rows_read is None, "a state is used twice")
    state.rows_read = rows


def traced_cache(stock: Any, trace: Trace) -> AttentionCache | RecurrentCache:
    """Return the stand-in for one of mlx-lm's caches. A subclass may keep something else."""
    if type(stock) is ArraysCache:
        return RecurrentCache(len(stock.cache))
    is_window = type(stock) is RotatingKVCache and not stock.keep
    require(is_window or type(stock) is KVCache, f"the model has a {type(stock).__name__}")
    return AttentionCache(trace, stock.max_size if is_window else None)
