"""A model as transformers or mlx-lm saves it: config.json, weights and tokenizer."""

from collections.abc import Mapping
from typing import Any

from mlxq.converters.architectures.class_quirks import refuse_known_differences
from mlxq.converters.architectures.config_translation import mlx_folder_config, translated
from mlxq.converters.architectures.heads import head_in, says_tied, settle_head
from mlxq.converters.architectures.long_rope import for_ordinary_lengths
from mlxq.converters.architectures.stop_tokens import with_stop_tokens
from mlxq.converters.architectures.tensor_names import (
    Fitting,
    draft_tensors_in,
    fitted_names,
    with_plain_draft_names,
)
from mlxq.converters.architectures.tower_config import language_part
from mlxq.converters.containers import side_files
from mlxq.converters.quantized.expand import expand_quantized
from mlxq.converters.quantized.mlx_packed import expand_mlx
from mlxq.converters.source_files import Source
from mlxq.errors import MlxqError
from mlxq.models import own_classes
from mlxq.models.mlx_lm_bridge import is_in_mlx_lm
from mlxq.models.mlx_vlm_bridge import claims_vision
from mlxq.tensors.checkpoint import Checkpoint

# They describe the source's files, not the model.
_DROPPED_KEYS = ("quantization", "quantization_config", "compression_config", "_name_or_path")


def recognises(source: Source) -> bool:
    return bool(source.tensors)


def read(source: Source) -> Checkpoint:
    if not source.config:
        problem = "is empty" if source.config_file.exists() else "is missing"
        raise MlxqError(f"{source.config_file} {problem}. Give a config with --config FILE.")
    _refuse_partitioned(source)
    config, files = _with_code(source, _without_dropped_keys(source.config))
    files |= source.tokenizer_files()
    if claims_vision(config) and not source.options.text_only:
        try:
            files |= side_files.processor_files(source.folder, source.options.trust_remote_code)
        except MlxqError as error:
            raise MlxqError(f"{error} Pictures need it; --text-only does without.") from error
    config = with_stop_tokens(config, files, source.config_file)
    code, origin = files.get(str(config.get("model_file"))), source.origin(source.weights.files)
    listener = source.listener if says_tied(source.config) else None
    is_unwrapped = (
        source.options.text_only
        and claims_vision(config)
        and not ("model_file" in config or is_in_mlx_lm(config.get("model_type")))
    )
    if source.config.get("quantization") is not None:
        stored = source.tensors
        if is_unwrapped:
            config, stored = language_part(config, stored, source.config_file)
        config = mlx_folder_config(
            config, source.config_file, source.listener, source.options.settings
        )
        widths = {
            name: shape[-1] for name, shape in Fitting(config, code).shapes().items() if shape
        }
        tensors, quantized = expand_mlx(stored, source.config["quantization"], widths)
        if head_in(tensors):
            config, tensors = settle_head(Fitting(config, code), tensors, listener)
        return Checkpoint("MLX", config, tensors, files, origin, quantized)
    tensors = with_plain_draft_names(expand_quantized(source))
    if is_unwrapped:
        config, tensors = language_part(config, tensors, source.config_file)
    config = for_ordinary_lengths(config, source.config_file, source.listener)
    config = translated(config, source.config_file, source.listener, source.options.settings)
    refuse_known_differences(config, tensors, source.config_file, source.options.settings)
    fitting, drafts = Fitting(config, code), draft_tensors_in(config, tensors)
    tensors = {name: tensor for name, tensor in tensors.items() if name not in drafts}
    settled, tensors = settle_head(fitting, fitted_names(fitting, tensors), listener)
    return Checkpoint("Hugging Face", settled, tensors, files, origin, draft_tensors=drafts)


def _refuse_partitioned(source: Source) -> None:
    for name, tensor in source.tensors.items():
        if tensor.shape == (0,) and name.endswith(".weight"):
            raise MlxqError(
                f"{tensor.file}: {name} is empty, as DeepSpeed's ZeRO stage 3 leaves a weight that "
                "it has spread over its ranks. Gather them with the run's zero_to_fp32.py."
            )


def _without_dropped_keys(config: Mapping[str, Any]) -> dict[str, Any]:
    kept = {key: value for key, value in config.items() if key not in _DROPPED_KEYS}
    if isinstance(kept.get("text_config"), dict):
        kept["text_config"] = _without_dropped_keys(kept["text_config"])
    return kept


def _with_code(source: Source, config: dict[str, Any]) -> tuple[dict[str, Any], dict[str, bytes]]:
    """The config, and the Python files that the converted folder needs: ours, or trusted ones."""
    if own := own_classes.model_file(config):
        return own_classes.with_model_file(config, own[0]), dict([own])
    if not source.options.trust_remote_code:
        return config, {}
    return config, side_files.code_files(source.folder, config, source.config_file)
