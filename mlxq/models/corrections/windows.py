"""Gives a sliding window to the classes that attend to the whole text without one."""

import copy
import inspect
from functools import cache, partial
from typing import Any

import mlx.core as mx
import mlx.nn as nn
from mlx_lm.models import llama
from mlx_lm.models.base import create_attention_mask
from mlx_lm.models.cache import KVCache, RotatingKVCache, make_prompt_cache

from mlxq.errors import MlxqError
from mlxq.models.corrections.stock_config import WINDOW, Values


class WindowedBlock(nn.Module):
    """Mixed into each block of a model that makes one mask for all, from its first cache."""

    window: int | None  # None in a block that attends to everything
    own_mask_length: int  # up to which the model's mask is kept, as it may join a picture's tokens
    parameter_names: tuple[str, ...]  # of the block's own call, after the hidden state

    def __call__(self, x: mx.array, *arguments: Any, **keywords: Any) -> Any:
        given = dict(zip(self.parameter_names, arguments, strict=False)) | keywords
        cache, kept = given.get("cache"), self.own_mask_length
        if not kept or getattr(cache, "offset", 0) + x.shape[1] > kept:
            needs_array = isinstance(given.get("mask"), mx.array)
            mask = create_attention_mask(x, cache, self.window, needs_array)
            # Gemma 2's scores have one more axis, for the heads that share a key.
            if getattr(mask, "ndim", 0) == 4 and getattr(self.get("self_attn"), "repeats", 1) > 1:
                mask = mask[:, None]
            given["mask"] = mask
        return super().__call__(x, **given)


def correct_windows(model: nn.Module, section: Values) -> None:
    """Give `model` the window that its config notes: masks, and caches that stop growing.

    `model.make_full_cache` then gives the caches that keep every token, which can be quantized.
    """
    if not (window := section.get(WINDOW)):
        return
    size, layers = window["size"], set(window["layers"])
    full = make_prompt_cache(model)
    stack = next((m for m in model.modules() if isinstance(m, llama.LlamaModel)), None)
    if stack is None:
        _correct_masks(model, window, 0)
    else:  # it has windows, but only for a config that also has a block without one
        stack.args.sliding_window = stack.sliding_window = size
        stack.swa_idx, stack.fa_idx = min(layers), min(set(range(len(full))) - layers, default=0)
        for index, block in enumerate(stack.layers):
            block.use_sliding = index in layers
    bounded = [
        RotatingKVCache(size) if index in layers and type(each) is KVCache else each
        for index, each in enumerate(full)
    ]
    model.make_cache = partial(copy.deepcopy, bounded)
    model.make_full_cache = partial(copy.deepcopy, full)


def correct_reader_windows(language_model: nn.Module, section: Values) -> None:
    """Give mlx-vlm's class of a language model the window that its config notes, as masks."""
    if window := section.get(WINDOW):
        _correct_masks(language_model, window, window["size"])


def _correct_masks(model: nn.Module, window: Values, own_mask_length: int) -> None:
    for index, block in enumerate(model.layers):
        block.__class__ = _windowed(block.__class__)
        block.window = window["size"] if index in window["layers"] else None
        block.own_mask_length = own_mask_length


@cache
def _windowed(block_class: type) -> type:
    names = tuple(inspect.signature(block_class.__call__).parameters)[2:]
    if not {"mask", "cache"} <= set(names):
        raise MlxqError(
            f"The config has a sliding_window, which {block_class.__module__} lacks and mlxq "
            "cannot add. --set sliding_window=null converts it without one, as a different model."
        )
    return type(block_class.__name__, (WindowedBlock, block_class), {"parameter_names": names})
