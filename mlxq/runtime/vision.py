"""Answering about pictures: mlx-vlm's classes, around the layers that are already loaded."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import mlx.core as mx
import mlx.nn as nn
from mlx.utils import tree_flatten, tree_unflatten

from mlxq.converters.architectures.heads import embedding_in
from mlxq.converters.architectures.tower_config import for_mlx_vlm, towers_for
from mlxq.cpu.accelerate import accelerate
from mlxq.cpu.fast_ops import fast_ops
from mlxq.device import random_state_kept
from mlxq.errors import MODEL_FAULTS, MlxqError
from mlxq.files.mlx_folder import files_in, is_processor_file
from mlxq.files.textfiles import plain_utf8, read_bytes
from mlxq.models.mlx_vlm_bridge import (
    HEAD,
    LANGUAGE,
    LanguageModel,
    Towers,
    claims_vision,
)
from mlxq.runtime.assembly import fill, sanitized
from mlxq.runtime.folder import ModelFolder, lazy_weights
from mlxq.runtime.kv_cache import Context
from mlxq.text.tokenizer import is_read_by_tokenizer
from mlxq.vision.processor import PictureChat, Processed, Processor


class PictureContext(Context):
    """A cache that starts with `opening`, the tokens that hold a chat's pictures.

    They go through the model at once, as in some models a picture's tokens see one another.
    """

    def __init__(self, vision: "VisionRuntime", opening: Processed) -> None:
        super().__init__(vision.reader, vision.kv_bits)
        self._towers, self.opening, self.digest = vision.towers, opening, opening.digest

    @property
    def nbytes(self) -> int:
        seen = dict(tree_flatten(vars(self).get("_seen", {}))).values()
        return super().nbytes + self.opening.nbytes + sum(getattr(a, "nbytes", 0) for a in seen)

    def start_reading(self, tokens: Sequence[int], length: int) -> int:
        is_new = not self.tokens
        reused = super().start_reading(tokens, length)
        return 0 if is_new else reused

    def reusable(self, tokens: Sequence[int]) -> int:
        reused = super().reusable(tokens)
        return reused if reused >= len(self.opening.ids) else 0

    def rewind(self, length: int) -> None:
        super().rewind(length if length >= len(self.opening.ids) else 0)
        if not self.tokens:
            self.prefill(self.opening.ids, **self._seen)

    @cached_property
    def _seen(self) -> dict[str, Any]:
        try:
            with fast_ops():
                seen = self._towers(mx.array([self.opening.ids]), **self.opening.inputs)
                mx.eval(seen)
        except MODEL_FAULTS as error:
            raise self.failure(error) from error
        return seen


@dataclass(frozen=True)
class VisionRuntime:
    processor: Processor
    towers: Towers
    reader: Any  # the language model in mlx-vlm's class
    kv_bits: int | None

    def read(self, chat: PictureChat) -> tuple[list[int], Processed]:
        """Return the chat's ids, and the opening that holds its pictures."""
        whole = self.processor.process(chat)
        return whole.ids, whole.start(self.processor.pictures_end(whole.ids))

    def context_for(self, opening: Processed, held: Context | None) -> Context:
        is_held = isinstance(held, PictureContext) and held.digest == opening.digest
        return held if held and is_held else PictureContext(self, opening)


@random_state_kept()
def load_vision(
    folder: ModelFolder, network: Any, kv_bits: int | None, trust_remote_code: bool
) -> VisionRuntime:
    """Load the towers of `folder`, whose language model is loaded as `network`."""
    stored = lazy_weights(folder)
    if not claims_vision(folder.config) or all(name.startswith(LANGUAGE) for name in stored):
        raise MlxqError(f"{folder.name} has no vision tower, so it cannot look at pictures.")
    config = for_mlx_vlm(folder.config)
    files = {
        name: plain_utf8(read_bytes(path), path)
        for name, path in files_in(folder.path).items()
        if is_processor_file(name) or is_read_by_tokenizer(name, trust_remote_code)
    }
    processor = Processor(files, config, trust_remote_code, folder.name)
    towers = towers_for(config)
    weights = sanitized(towers, stored, folder)
    language_model = towers.pop("language_model")
    fill(towers, {k: v for k, v in weights.items() if not k.startswith(LANGUAGE)}, folder)
    towers.language_model = language_model
    reader = LanguageModel(towers)
    _share_layers(network, reader, towers, folder)
    accelerate(towers, whole_step=False)
    return VisionRuntime(processor, towers, accelerate(reader, whole_step=False), kv_bits)


def _share_layers(network: Any, reader: nn.Module, towers: Towers, folder: ModelFolder) -> None:
    """Give `reader` the very layers of `network`, so that no weight is in memory twice."""
    loaded = dict(network.named_modules())
    if "lm_head" in towers.language_model and HEAD not in loaded:
        towers.tie_head(
            str(embedding_in(f"{name}.weight" for name in loaded)).removesuffix(".weight")
        )
    layers = [name for name, module in reader.named_modules() if hasattr(module, "to_quantized")]
    own = dict(tree_flatten(reader.parameters()))
    others = [name for name in own if name.rpartition(".")[0] not in layers]
    arrays = dict(tree_flatten(network.parameters()))
    if lacking := [*(set(layers) - loaded.keys()), *(set(others) - arrays.keys())]:
        raise MlxqError(f"mlx-vlm's class for {folder.name} needs {min(lacking)}, which it lacks.")
    reader.update_modules(tree_unflatten([(name, loaded[name]) for name in layers]))
    reader.update(tree_unflatten([(name, arrays[name]) for name in others]))
