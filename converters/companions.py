"""Refuses to leave out, unasked, an adapter or a projector that lies beside a model's weights."""

from pathlib import Path

from mlxq.converters.adapters.merge import ADAPTER_CONFIG, ADAPTER_WEIGHTS
from mlxq.converters.containers.gguf_file import SUFFIX, models_among
from mlxq.converters.containers.weight_files import could_be_weights
from mlxq.errors import MlxqError
from mlxq.tensors.checkpoint import SourceOptions


def refuse_companions(source: str, path: Path, names: list[str], options: SourceOptions) -> None:
    """`names` lists the source's folder, or its whole repo on the Hub."""
    lower = {name.lower(): name for name in sorted(names)}
    has_weights = any(could_be_weights(name) for name in names if "/" not in name)
    only_gguf = bool(models_among(names)) and not has_weights
    from_gguf = only_gguf if path.is_dir() else path.name.lower().endswith(SUFFIX)
    if path.is_dir() and not (has_weights or from_gguf):
        return  # no model, which the caller explains
    adapters = [lower[name] for name in (ADAPTER_CONFIG, *ADAPTER_WEIGHTS) if name in lower]
    if adapters and not (options.adapter or options.no_adapter or path.name in adapters):
        folder = path.parent if path.is_file() else source
        raise MlxqError(
            f"{source} also holds an adapter ({adapters[0]}), which may or may not be in its "
            f"weights already. Add --adapter {folder} to merge it, or --no-adapter to leave it out."
        )
    projectors = [name for name in lower.values() if _is_mmproj(name)]
    if from_gguf and projectors and not (options.text_only or _is_mmproj(path.name)):
        raise MlxqError(
            f"{source} comes with {projectors[0]}, for pictures or sound, which mlxq does not "
            "read. Convert the model's Hugging Face form to keep that, or add --text-only."
        )


def _is_mmproj(name: str) -> bool:
    last = name.rpartition("/")[2].lower()
    return "mmproj" in last and last.endswith(SUFFIX) and not last.startswith(".")
