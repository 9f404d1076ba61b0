"""A Llama as the weight file and tokenizer.bin that llama2.c's runtimes read."""

import math
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from mlxq.arrays import Floats
from mlxq.converters.formats import meta_layout
from mlxq.converters.formats.llama2c_layout import (
    EPS,
    ROTARY_TABLES,
    THETA,
    Layout,
    Section,
    Version,
)
from mlxq.converters.formats.meta_layout import LlamaSizes
from mlxq.converters.survey import folded
from mlxq.errors import MlxqError
from mlxq.export.tokenizer_bin import tokenizer_bin
from mlxq.files.mlx_folder import is_licence_file
from mlxq.formatting.lists import listed
from mlxq.listener import Listener
from mlxq.network.build import Network
from mlxq.tensors.checkpoint import Checkpoint, LazyTensor
from mlxq.tensors.chunks import float_chunks, value_range

TOKENIZER = "tokenizer.bin"
_FILES = {Version.V0: "model.bin", Version.V2: "model.bin", Version.U8: "data.bin"}
_GROUP = 64
_MOST_CONTEXT = 32768  # llama2.c allocates its whole cache at the start, and counts it in 32 bits


def holds_export(folder: Path) -> bool:
    names = {path.name for path in folder.iterdir() if not is_licence_file(path.name)}
    models = names - {TOKENIZER, ".DS_Store"}
    return len(models) == 1 and models <= set(_FILES.values())


class Llama2cWriter:
    def __init__(
        self, checkpoint: Checkpoint, network: Network, version: Version, listener: Listener
    ) -> None:
        self._weights, self._listener = network.weights, listener
        name = checkpoint.origin.name
        sizes = _sizes(network, name, listener)
        # runq.c skips what a row has left after its last whole group.
        group = math.gcd(sizes.width, sizes.hidden, _GROUP) if version is Version.V2 else 0
        self._layout = Layout(version, sizes, group, table_bytes=4 * (version is Version.V0))
        self.file_name, self.size = _FILES[version], self._layout.file_size()
        self._files = {n: data for n, data in checkpoint.files.items() if is_licence_file(n)}
        try:
            self._files[TOKENIZER] = tokenizer_bin(checkpoint.files, sizes.vocabulary)
        except MlxqError as error:
            listener.warn(f"No {TOKENIZER} is written for {name}: {error}")
        if 0 < group < 16:
            listener.warn(
                f"Only groups of {group} divide the widths {sizes.width} and {sizes.hidden}, as "
                f"runq.c needs, so a weight takes {8 + 32 // group} bits."
            )

    def write(self, folder: Path) -> None:
        sections = self._layout.sections()
        with (folder / self.file_name).open("wb") as file:
            file.write(self._layout.header())
            for done, section in enumerate(sections, 1):
                file.writelines(np.ascontiguousarray(part).data for part in self._encoded(section))
                self._listener.progress("Writing", done, len(sections))
        for name, data in self._files.items():
            (folder / name).write_bytes(data)

    def _encoded(self, section: Section) -> Iterator[NDArray[Any]]:
        version, sizes = self._layout.version, self._layout.sizes
        if section.name == ROTARY_TABLES:
            yield from _rotary_tables(sizes) if section.nbytes else []
            return
        tensor = self._weights[meta_layout.hugging_face_name(section.name)]
        tensor = meta_layout.from_hugging_face(section.name, tensor, sizes)
        if version is Version.U8:
            yield from _ranged(tensor)
        elif version is Version.V2 and len(tensor.shape) == 2:
            yield from _grouped(tensor, self._layout.group)
        else:
            yield from float_chunks(tensor)


def _sizes(network: Network, name: str, listener: Listener) -> LlamaSizes:
    """Return the model's sizes, or refuse one that llama2.c would compute wrongly."""
    if type(network.model).__module__ != "mlx_lm.models.llama":
        raise MlxqError(
            f"{name} is a {network.config['model_type']} model, and llama2.c runs only Llamas. "
            "Use --format hf."
        )
    args = network.model.args
    context = args.max_position_embeddings or 2048
    sizes = LlamaSizes(
        width=args.hidden_size,
        hidden=network.config["intermediate_size"],
        layers=args.num_hidden_layers,
        heads=args.num_attention_heads,
        kv_heads=args.num_key_value_heads,
        vocabulary=args.vocab_size,
        context=min(context, network.config.get("sliding_window") or context, _MOST_CONTEXT),
        tied="lm_head.weight" not in network.weights,
    )
    if lost := _what_cannot_be_held(network, sizes):
        raise MlxqError(f"llama2.c's format cannot hold {name}'s {lost}. Use --format hf.")
    if args.rms_norm_eps != EPS:
        raise MlxqError(
            f"llama2.c fixes rms_norm_eps at {EPS}, and {name} has {args.rms_norm_eps}. "
            f"Use --format hf, or accept a slightly different model with --set rms_norm_eps={EPS}."
        )
    if sizes.context < context:
        listener.warn(f"The context is cut from {context:,} to {sizes.context:,} for llama2.c.")
    return sizes


def _what_cannot_be_held(network: Network, sizes: LlamaSizes) -> str | None:
    args = network.model.args
    shapes = {meta_layout.hugging_face_name(name): shape for name, shape in sizes.shapes().items()}
    scaling = args.rope_scaling or {}
    if args.rope_theta != THETA:
        return (
            f"rope_theta of {args.rope_theta:g} (its runtime fixes {THETA:g}; if you will change "
            f"that in its source, export with --set rope_theta={THETA:g})"
        )
    if scaling.get("rope_type", scaling.get("type", "default")) != "default":
        return "rope_scaling"
    if args.rope_traditional:
        return "rope_traditional"
    if (args.head_dim or sizes.head_size) * sizes.heads != sizes.width:
        return f"head_dim of {args.head_dim}"
    return listed(folded(n for n, t in network.weights.items() if shapes.get(n) != t.shape))


def _rotary_tables(sizes: LlamaSizes) -> list[Floats]:
    """cos and sin, each [context, head_size / 2], from float32 angles as llama2.c's are."""
    steps = np.arange(0, sizes.head_size, 2, dtype=np.float32) / np.float32(sizes.head_size)
    speeds = 1 / (THETA ** steps.astype(np.float64)).astype(np.float32)
    angles = np.outer(np.arange(sizes.context, dtype=np.float32), speeds).astype(np.float64)
    return [np.cos(angles).astype(np.float32), np.sin(angles).astype(np.float32)]


def _grouped(tensor: LazyTensor, group: int) -> Iterator[NDArray[Any]]:
    """Yield int8 codes, and then a scale for each group."""
    scales = []
    for piece in float_chunks(tensor):
        groups = piece.reshape(-1, group)
        scales.append(np.maximum(groups.max(1), -groups.min(1)) / np.float32(127))
        codes = groups / np.where(scales[-1] > 0, scales[-1], 1)[:, None]
        yield np.rint(codes, out=codes).clip(-127, 127, out=codes).astype(np.int8)
    yield from scales


def _ranged(tensor: LazyTensor) -> Iterator[NDArray[Any]]:
    """Yield a minimum and a scale, and then uint8 codes."""
    low, high = value_range(tensor)
    yield np.array([low, (high - low) / 255], np.float32)
    for piece in float_chunks(tensor):
        codes = piece - low
        codes /= (high - low) or 1
        codes *= 255
        codes += 0.5
        yield codes.astype(np.uint8)
