"""Pairs a checkpoint's tensors with the network of its config, and refuses any that misfit."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import mlx.core as mx
import mlx.nn as nn
from mlx.utils import tree_flatten

from mlxq.arrays import view
from mlxq.converters.architectures.sanitize import sanitized, sanitized_names
from mlxq.errors import DamagedModel, MlxqError
from mlxq.files.shards import dtype_name
from mlxq.formatting.lists import listed
from mlxq.listener import Listener
from mlxq.models.context_limit import context_limit
from mlxq.models.layer_names import BLOCK_NUMBER, is_bound
from mlxq.models.mlx_lm_bridge import build_model
from mlxq.tensors.checkpoint import ALL, Checkpoint, LazyTensor

# Masks and tables that older transformers saved beside the weights; every class makes its own.
_BUFFER = re.compile(
    r".*\b(inv_freq|masked_bias|position_ids|causal_mask|(cos|sin)_cached|rope\.freqs"
    r"|(attn|attention)\.bias)"
)
_INFINITY = {mx.float16: 0x7C00, mx.bfloat16: 0x7F80, mx.float32: 0x7F80_0000}


@dataclass(frozen=True)
class Network:
    model: nn.Module  # a skeleton: its own random weights are never computed
    weights: Mapping[str, LazyTensor]  # by the model's parameter names; a load refuses NaN and Inf
    config: Mapping[str, Any]
    unused: Mapping[str, LazyTensor] = field(default_factory=dict)  # of the source, such as towers
    has_values: bool = True

    def window_length(self, wanted: int) -> int:
        """Return `wanted`, or the model's context if that is shorter."""
        limit = context_limit(self.model, self.config)
        return min(wanted, limit.length) if limit else wanted

    def without_values(self) -> "Network":
        """Return the network with zeros for its weights, for a plan, which need read none."""
        weights, unused = (
            {n: _zeros(t) for n, t in s.items()} for s in (self.weights, self.unused)
        )
        return replace(self, weights=weights, unused=unused, has_values=False)


def _zeros(tensor: LazyTensor) -> LazyTensor:
    def read(rows: slice) -> mx.array:
        shape = tensor.shape if rows == ALL else (rows.stop - rows.start, *tensor.shape[1:])
        return mx.zeros(shape, tensor.dtype)

    return replace(tensor, read=read).packed_as(tensor.packing)


def build_network(checkpoint: Checkpoint, listener: Listener) -> Network:
    config = checkpoint.config
    code = checkpoint.files.get(str(config.get("model_file")))
    model = build_model(config, code)
    tensors, made_from = sanitized(model, checkpoint.tensors)
    parameters: dict[str, mx.array] = dict(tree_flatten(model.parameters()))
    where = _where(checkpoint)
    extra = [name for name in tensors if name not in parameters and not _BUFFER.fullmatch(name)]
    extra = [name for name in extra if not _is_zero_bias(name, tensors[name])]
    if missing := [name for name in parameters if name not in tensors]:
        instead = f" It has no use for {listed(extra, 3)}." if extra else ""
        raise MlxqError(f"{where} lacks tensors that its config needs: {listed(missing)}.{instead}")
    weights = checked_weights(parameters, tensors, made_from)
    if inside := [name for name in extra if _lies_inside_a_layer(name, parameters)]:
        raise MlxqError(
            f"{where} holds {listed(inside)}, which mlx-lm's {config['model_type']} model has no "
            "place for with this config. Without them it would compute something else."
        )
    if extra:
        listener.warn(f"{where} holds tensors that the model does not use: {listed(extra)}.")
    # `sanitize` runs again whenever the converted folder is loaded.
    if changed := sanitized_names(build_model(config, code), weights) ^ set(weights):
        raise MlxqError(
            f"With this config, mlx-lm's {config['model_type']} model could not load its own "
            f"weights: it adds or drops {listed(sorted(changed))}."
        )
    used = {source for name in parameters for source in made_from[name]}
    unused = {name: tensor for name, tensor in checkpoint.tensors.items() if name not in used}
    return Network(model, weights, config, unused)


def checked_weights(
    parameters: Mapping[str, mx.array],
    tensors: Mapping[str, LazyTensor],
    made_from: Mapping[str, list[str]],
) -> dict[str, LazyTensor]:
    """Return each parameter's tensor, which fits it, and of which a read refuses NaN."""
    weights = {}
    for name, parameter in parameters.items():
        label, tensor = _label(name, made_from[name]), tensors[name]
        _check_fit(label, tensor, parameter)
        weights[name] = tensor if is_bound(name) else _checked(label, tensor)
    return weights


def _where(checkpoint: Checkpoint) -> str:
    files = checkpoint.origin.weight_files
    if len(files) == 1:
        return str(files[0])
    return str(files[0].parent) if files else checkpoint.origin.name


def _label(name: str, inputs: list[str]) -> str:
    """A weight's name in the source, where it has just one."""
    return inputs[0] if len(inputs) == 1 else name


def _check_fit(name: str, tensor: LazyTensor, parameter: mx.array) -> None:
    if tensor.shape != tuple(parameter.shape):
        raise MlxqError(
            f"{tensor.file}: {name} has the shape {list(tensor.shape)}, "
            f"but the config gives {list(parameter.shape)}. Is the config this model's?"
        )
    if mx.issubdtype(parameter.dtype, mx.floating) and tensor.dtype not in _INFINITY:
        kind = dtype_name(tensor.dtype)
        raise MlxqError(
            f"{tensor.file}: {name} is {kind}, with no scales that mlxq can apply. "
            "Convert from the model's float weights."
        )


def _is_zero_bias(name: str, tensor: LazyTensor) -> bool:
    """Return whether this is a bias of zeros, which some tools give every layer."""
    return name.endswith(".bias") and len(tensor.shape) == 1 and not tensor.load().any().item()


def _lies_inside_a_layer(name: str, parameters: Mapping[str, mx.array]) -> bool:
    """Whether an unused tensor belongs to the stack of blocks or to a layer that is in use."""
    owner = name.rpartition(".")[0]
    block = BLOCK_NUMBER.search(name)
    return f"{owner}.weight" in parameters or bool(
        block and any(other.startswith(name[: block.start()]) for other in parameters)
    )


def _checked(name: str, tensor: LazyTensor) -> LazyTensor:
    checked: set[tuple[int | None, int | None]] = set()  # a conversion reads each span many times

    def read(rows: slice) -> mx.array:
        array = mx.contiguous(tensor.read(rows))
        if (rows.start, rows.stop) in checked:
            mx.eval(array)
            return array
        if array.size and array.dtype in _INFINITY and not _is_finite(array):
            raise DamagedModel(
                f"{tensor.file}: {name} holds NaN or infinity. The checkpoint is damaged, "
                "or the training that made it diverged."
            )
        checked.add((rows.start, rows.stop))
        return array

    return replace(tensor, read=read).packed_as(tensor.packing)


def _is_finite(array: mx.array) -> bool:
    """Return whether all values are finite, by two integer maxima of their bits, with no copy."""
    size, infinity = array.dtype.size, _INFINITY[array.dtype]
    patterns = view(array).view(f"u{size}")
    sign = 1 << (8 * size - 1)
    return bool(patterns.view(f"i{size}").max() < infinity and patterns.max() < sign | infinity)
