"""A model as transformers or mlx-lm saves it: config.json, weights and tokenizer."""

from mlxq.converters.checkpoint import Checkpoint
from mlxq.converters.source_files import Source
from mlxq.errors import MlxqError


def recognises(source: Source) -> bool:
    return bool(source.tensors)


def read(source: Source) -> Checkpoint:
    config = dict(source.config)
    if not config:
        raise MlxqError(f"{source.config_file} is missing. Give a config with --config FILE.")
    if "quantization" in config:
        from mlx.utils import tree_flatten

        from mlxq.converters.mlx_quantized import expand_mlx
        from mlxq.mlx_lm_bridge import build_model

        quantization = config.pop("quantization")
        config.pop("quantization_config", None)
        widths = {k: v.shape[-1] for k, v in tree_flatten(build_model(config).parameters()) if v.ndim}
        tensors, quantized = expand_mlx(source.tensors, quantization, widths)
        origin = source.origin(source.weights.files)
        return Checkpoint("MLX", config, tensors, source.tokenizer_files(), origin, quantized)
    config.setdefault("tie_word_embeddings", config.get("model_type") == "gpt2")
    config |= config.get("rope_parameters") or {}
    if config.get("model_type") == "gpt2":
        config.setdefault("n_ctx", config["n_positions"])
    tensors = source.tensors
    if config.get("model_type") == "gpt2":
        tensors = {name.removeprefix("transformer."): t for name, t in tensors.items()}
    files = source.tokenizer_files()
    return Checkpoint("Hugging Face", config, tensors, files, source.origin(source.weights.files))
