"""Expands a source that another tool quantized to floats, or refuses it by its method's name."""

import re
from collections import defaultdict
from collections.abc import Callable
from dataclasses import replace
from functools import partial

import mlx.core as mx

from mlxq.converters.architectures.tensor_names import is_stored_transposed
from mlxq.converters.quantized.awq_gptq import expand_awq, expand_gptq
from mlxq.converters.quantized.bitsandbytes import expand_bitsandbytes
from mlxq.converters.quantized.compressed_tensors import expand_packed
from mlxq.converters.quantized.methods import Settings, method_of, settings_of
from mlxq.converters.quantized.nvfp4 import expand_nvfp4
from mlxq.converters.quantized.scaled_floats import expand_fp8, expand_mxfp4, is_fp8
from mlxq.converters.source_files import Source
from mlxq.errors import MlxqError
from mlxq.tensors.checkpoint import LazyTensor
from mlxq.tensors.ops import extents_of, transposed

Tensors = dict[str, LazyTensor]

_PART = re.compile(r"\.weight\..*|\.[^.]*$")  # what follows a layer's name in those of its parts


def _expand_floats(tensors: Tensors, settings: Settings) -> Tensors:
    return expand_fp8(expand_nvfp4(tensors), settings)


def _expand_compressed(tensors: Tensors, settings: Settings) -> Tensors:
    return expand_packed(_expand_floats(tensors, settings), settings)


_METHODS: dict[str, Callable[[Tensors, Settings], Tensors]] = {
    "awq": expand_awq,
    "gptq": partial(expand_gptq, zero_offset=1),
    "gptq_v2": partial(expand_gptq, zero_offset=0),
    "compressed-tensors": _expand_compressed,
    "bitsandbytes": expand_bitsandbytes,
    **dict.fromkeys(("fp8", "fbgemm_fp8", "modelopt"), _expand_floats),
    "mxfp4": expand_mxfp4,
}


def expand_quantized(source: Source) -> Tensors:
    """The source's tensors, with floats in place of any that are quantized."""
    tensors, settings = source.tensors, settings_of(source)
    if not settings and not any(map(is_fp8, tensors.values())):
        _refuse_packed(tensors, source.config_file.name)
        return tensors
    method = method_of(settings)
    if method not in _METHODS:
        raise MlxqError(
            f"{source.path} is already quantized with {method[:60]}, which mlxq does not read. "
            "Convert from the model's float weights."
        )
    expanded = _METHODS[method](tensors, settings)
    changed = {name: each for name, each in expanded.items() if tensors.get(name) is not each}
    lossy = [each for each in changed.values() if not (each.packing and each.packing.table)]
    if lossy := [*lossy, *filter(is_fp8, expanded.values())]:
        kinds = {"FP8" if is_fp8(each) else each.stored_as or method.upper() for each in lossy}
        warn_of_expanding(source, " and ".join(sorted(kinds)))
    parts = defaultdict[str, list[LazyTensor]](list)
    for name, tensor in tensors.items():
        if expanded.get(name) is not tensor:
            parts[_PART.sub("", name)].append(tensor)
    for name, tensor in changed.items():
        extents = extents_of([tensor, *parts[_PART.sub("", name)]])
        expanded[name] = replace(tensor, extents=extents).packed_as(tensor.packing)
        if not is_fp8(tensor) and is_stored_transposed(source.config, name):
            expanded[name] = transposed(expanded[name])
    return expanded


def warn_of_expanding(source: Source, kind: str) -> None:
    source.listener.warn(
        f"{source.path} is already quantized ({kind}). It is expanded first, so the "
        "two losses add up, and the report sees only the second. Float weights are better."
    )


def _refuse_packed(tensors: Tensors, config_name: str) -> None:
    for name, tensor in tensors.items():
        by_mlx = name.endswith(".weight") and tensor.dtype == mx.uint32
        if by_mlx or name.endswith(".qweight"):
            tool, key = (
                ("MLX", "quantization") if by_mlx else ("AWQ or GPTQ", "quantization_config")
            )
            raise MlxqError(
                f"{tensor.file}: {name} is packed as by {tool}, but {config_name} has no {key} "
                "to say how. Is the config this model's?"
            )
