"""Finds the MLX class for a config. mlx-lm's private names are here."""

import importlib.util
import re
import sys
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any

import mlx.core as mx
import mlx.nn as nn
from mlx_lm import utils
from mlx_lm.models import gated_delta, switch_layers

from mlxq.errors import MlxqError, cause_of
from mlxq.models import mlx_vlm_bridge, own_classes
from mlxq.models.config_values import check_values
from mlxq.models.corrections.ropes import correct_ropes
from mlxq.models.corrections.stock_config import text_section
from mlxq.models.corrections.windows import correct_windows
from mlxq.patches import patched

ModelClasses = tuple[Callable[[Any], nn.Module], Any]  # Model and ModelArgs


def model_classes(config: Mapping[str, Any], code: bytes | None = None) -> ModelClasses:
    """The classes that run `config`: mlxq's own, else those in `code`, mlx-lm's or mlx-vlm's.

    `code` is the config's `model_file`. It is run, so pass it only if the user trusts it.
    """
    model_type = config.get("model_type")
    if not isinstance(model_type, str):
        raise MlxqError("The config has no model_type. Add one with --set model_type=NAME.")
    if installed := own_classes.installed_classes(config):
        return installed
    if (file := config.get("model_file")) is not None:
        if code is None:
            raise MlxqError(
                f"This model brings its own code, {file}. "
                "Read it, and add --trust-remote-code if you want it run."
            )
        return _classes_in(code, str(file))
    unknown = MlxqError(f"The config's model_type is {model_type!r}, which mlx-lm does not run.")
    if not re.fullmatch(r"[A-Za-z0-9][\w-]*", model_type):
        raise unknown
    try:
        if model_type == "olmo":  # mlx-lm's file prints a line and exits
            raise ValueError(model_type)
        classes: ModelClasses = utils._get_classes(dict(config))
    except (ValueError, AttributeError, TypeError, SystemExit) as error:
        if not mlx_vlm_bridge.claims_vision(config):
            raise unknown from error
        if not mlx_vlm_bridge.is_installed():
            raise MlxqError(f"{unknown} mlx-vlm may: {mlx_vlm_bridge.INSTALL}") from error
        return mlx_vlm_bridge.language_classes(config)
    return classes


def is_in_mlx_lm(model_type: object) -> bool:
    try:
        model_classes({"model_type": model_type})
    except MlxqError:
        return False
    return True


def decode_floats(config: Mapping[str, Any]) -> dict[str, Any]:
    """`config` with transformers' {"__float__": "Infinity"} as the number that it stands for."""
    decoded: dict[str, Any] = utils._decode_tagged_floats(dict(config))
    return decoded


def encode_floats(config: Mapping[str, Any]) -> dict[str, Any]:
    """The reverse of `decode_floats`, for a config that is to be valid JSON."""
    encoded: dict[str, Any] = utils._encode_tagged_floats(dict(config))
    return encoded


def build_model(config: Mapping[str, Any], code: bytes | None = None) -> nn.Module:
    """Return the corrected network of `config` in eval mode. Its weights are never computed."""
    model_class, arguments_class = model_classes(config, code)
    check_values(config, "The config")
    try:
        model = model_class(arguments_class.from_dict(decode_floats(config)))
        if model_class.__module__.startswith("mlx_lm."):  # mlx-vlm's are corrected as built
            correct_ropes(model, text_section(config))
            correct_windows(model, text_section(config))
    except MlxqError:
        raise
    except Exception as error:  # the classes check nothing, so a bad value can raise anything
        raise MlxqError(
            f"The config does not describe a {config['model_type']} model that mlx-lm can build: "
            f"{_cause(error)}. --set KEY=VALUE adds or corrects a key."
        ) from error
    model.eval()
    return model


def experts_in_token_order() -> AbstractContextManager[Any]:
    """Stop mlx-lm sorting tokens by expert, so each row still shows which window it is from."""

    def unsorted(x: mx.array, indices: mx.array) -> tuple[mx.array, mx.array, mx.array]:
        order = mx.arange(indices.size)
        return x.flatten(0, -3)[order // indices.shape[-1]], indices.flatten(), order

    modules = (switch_layers, *mlx_vlm_bridge.expert_modules())
    return patched(*((module, "_gather_sort", unsorted) for module in modules))


def delta_rule_replaced(rule: Callable[..., Any]) -> AbstractContextManager[Any]:
    """Have `rule` compute linear attention wherever mlx-lm would not use its Metal kernel."""
    return patched((gated_delta, "gated_delta_ops", rule))


def queries_watched(watch: Callable[[mx.array], None]) -> AbstractContextManager[Any]:
    """Show `watch` the queries of each attention, [windows, heads, length, width]."""
    return patched((mx.fast, "scaled_dot_product_attention", lambda q, *_, **__: watch(q)))


def layer_with_same_inputs(name: str) -> str | None:
    """Return a layer that reads what `name` would, if only a long text makes the model call it."""
    owner, _, last = name.rpartition(".")
    return f"{owner}.wk" if last == "weights_proj" and owner.endswith(".indexer") else None


def _cause(error: Exception) -> str:
    if missing := re.search(r"missing \d+ required \S+ arguments?: (.*)", str(error)):
        return f"it lacks {missing[1]}"
    return cause_of(error)


def _classes_in(code: bytes, file: str) -> ModelClasses:
    spec = importlib.util.spec_from_loader(f"mlxq_model_file_{Path(file).stem}", loader=None)
    assert spec is not None
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    try:
        exec(compile(code, file, "exec"), module.__dict__)
        return module.Model, module.ModelArgs
    except Exception as error:
        raise MlxqError(f"{file} failed to load: {_cause(error)}.") from error
