"""A source and the MLX folders made from it, opened so that they can be compared."""

from dataclasses import dataclass
from functools import cached_property

from mlxq.converters.checkpoint import Checkpoint, LazyTensor, SourceOptions
from mlxq.converters.containers.safetensors_file import read_safetensors
from mlxq.converters.source import open_checkpoint
from mlxq.errors import MlxqError
from mlxq.listener import Listener
from mlxq.network.build import Network, build_network
from mlxq.network.unpadding import parameter_count
from mlxq.text.tokenizer import Tokenizer, load_tokenizer
from mlxq.text.windows import Windows
from mlxq.wording import listed


@dataclass(frozen=True)
class Model:
    name: str  # as the user typed it
    checkpoint: Checkpoint
    network: Network
    trust_remote_code: bool

    @cached_property
    def tokenizer(self) -> Tokenizer:
        checkpoint = self.checkpoint
        return load_tokenizer(
            checkpoint.files, checkpoint.config, self.trust_remote_code, self.name
        )

    @cached_property
    def stored(self) -> dict[str, LazyTensor]:
        """The tensors of its safetensors files as they lie there, packed or not."""
        files = [f for f in self.checkpoint.origin.weight_files if f.suffix == ".safetensors"]
        return {name: tensor for file in files for name, tensor in read_safetensors(file).items()}

    @property
    def parameters(self) -> int:
        return parameter_count(self.network)

    @property
    def size(self) -> int:
        """The bytes of its weight files."""
        return sum(file.stat().st_size for file in self.checkpoint.origin.weight_files)


def open_model(name: str, options: SourceOptions, listener: Listener) -> Model:
    checkpoint = open_checkpoint(name, options, listener)
    return Model(name, checkpoint, build_network(checkpoint, listener), options.trust_remote_code)


def open_source(name: str, options: SourceOptions, listener: Listener) -> Model:
    source = open_model(name, options, listener)
    if source.checkpoint.quantized:
        listener.warn(f"The source {name} is itself quantized, so its own loss is not counted.")
    return source


def why_unrelated(source: Model, model: Model) -> str | None:
    """Why `model` cannot have been made from `source`, if that shows in their tensors."""
    ours, theirs = model.network.weights, source.network.weights
    if unlike := [n for n in ours if n not in theirs or ours[n].shape != theirs[n].shape]:
        return (
            f"{model.name} is not a conversion of {source.name}: the source has no match in name "
            f"and shape for {listed(unlike, 3)}."
        )
    if lacking := [name for name in theirs if name not in ours]:
        return f"{model.name} is not a conversion of {source.name}: it lacks {listed(lacking, 3)}."
    return None


def check_same_tokens(source: Model, model: Model, windows: Windows) -> None:
    """Refuse two models to which the ids of `windows` mean different things."""
    ours, theirs = (each.checkpoint.files.get("tokenizer.json") for each in (model, source))
    if ours is not None and ours == theirs:
        return
    ids = sorted(set(windows.ravel().tolist()))
    pieces = [each.tokenizer.backend.convert_ids_to_tokens(ids) for each in (source, model)]
    if pieces[0] != pieces[1]:
        raise MlxqError(
            f"{model.name} and {source.name} have different tokenizers, so their predictions "
            "cannot be compared. Is --source the model that it was made from?"
        )
