"""A source and the MLX folders made from it, opened so that they can be compared."""

import statistics
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import mlx.core as mx
import numpy as np

from mlxq.converters.architectures.heads import head_in
from mlxq.converters.architectures.stock_reading import as_stock_reads
from mlxq.converters.containers.safetensors_file import read_safetensors
from mlxq.converters.source import open_checkpoint
from mlxq.errors import MlxqError
from mlxq.evaluation.vision import chats_to_score, evaluate_pictures
from mlxq.files.mlx_folder import CONFIG
from mlxq.files.shards import dtype_name
from mlxq.files.textfiles import read_json_object
from mlxq.formatting.lists import listed
from mlxq.listener import Listener, Quiet
from mlxq.models.mlx_vlm_bridge import LANGUAGE, LanguageModel, claims_vision
from mlxq.network.build import Network, build_network
from mlxq.network.unpadding import parameter_count
from mlxq.network.vision import StreamedVisionModel, VisionModel, build_vision_model, towers_of
from mlxq.quantize.formats import WeightFormat
from mlxq.report.layer_stats import measure_layer
from mlxq.report.record import Report, Score
from mlxq.report.stored import recorded_source
from mlxq.tensors.checkpoint import Checkpoint, LazyTensor, SourceOptions
from mlxq.text.tokenizer import Tokenizer, load_tokenizer
from mlxq.text.user_file import UserText
from mlxq.text.windows import Windows
from mlxq.vision.processor import Processor

_CHECKED_LAYERS, _CHECKED_WEIGHTS = 8, 2**26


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

    @property
    def towers(self) -> Mapping[str, LazyTensor]:
        return towers_of(self.network)

    @property
    def vision_bytes(self) -> int:
        """The bytes of the tensors that a folder for text alone would not hold."""
        names = [*self.towers]
        if names and not head_in(self.network.weights):
            names += filter(None, [head_in(self.stored)])
        owners = {name.rpartition(".")[0] for name in names}
        return sum(t.nbytes for name, t in self.stored.items() if name.rpartition(".")[0] in owners)

    @property
    def bits_per_weight(self) -> float:
        """Of the language model."""
        return 8 * (self.size - self.vision_bytes) / self.parameters

    @property
    def dtype(self) -> mx.Dtype:
        """Of most of its float values, as they are stored."""
        sizes: Counter[str] = Counter()
        for tensor in (self.stored or self.network.weights).values():
            name = dtype_name(tensor.dtype)
            sizes[name] += tensor.size if "float" in name else 0
        dtype: mx.Dtype = getattr(mx, sizes.most_common(1)[0][0])
        return dtype

    @property
    def stock_format(self) -> WeightFormat | None:
        """What `mlx_lm.convert` would be asked for: its config's top-level format."""
        if not (formats := self.checkpoint.quantized.values()):
            return None
        config = read_json_object(self.checkpoint.origin.weight_files[0].with_name(CONFIG))
        stated, usual = config.get("quantization") or {}, statistics.mode(formats)
        return WeightFormat(**{key: stated.get(key, own) for key, own in usual.settings.items()})

    @cached_property
    def vision_model(self) -> VisionModel:
        return build_vision_model(self.network, Quiet())


def open_model(name: str, options: SourceOptions, listener: Listener) -> Model:
    checkpoint = open_checkpoint(name, options, listener)
    return Model(name, checkpoint, build_network(checkpoint, listener), options.trust_remote_code)


def _open_folder(name: str, options: SourceOptions, listener: Listener) -> Model:
    """Open a model with its config as stock mlx-lm reads it, since its users run it there."""
    checkpoint = open_checkpoint(name, options, listener)
    weights = checkpoint.origin.weight_files[0]
    if weights.suffix == ".safetensors" and (file := weights.with_name(CONFIG)).exists():
        config = as_stock_reads(checkpoint.config, read_json_object(file), file, listener)
        checkpoint = replace(checkpoint, config=config)
    return Model(name, checkpoint, build_network(checkpoint, listener), options.trust_remote_code)


def open_with_source(
    names: Sequence[str], source: str | None, options: SourceOptions, listener: Listener
) -> tuple[Model, list[Model]]:
    """Open MLX folders and their source. If that is not named, their reports say what it is."""
    trusted = SourceOptions(
        trust_remote_code=options.trust_remote_code, no_adapter=True, allow_zeros=True
    )
    report = None
    if source is None:
        source, options, report = recorded_source(names, options, listener)
    models = [_open_folder(name, trusted, listener) for name in names]
    original = _open_source(source, options, models, listener)
    if report and not is_source_of(original, report):
        raise MlxqError(
            f"{source} has other weights than the source of {names[0]} had. "
            "Name that one with --source."
        )
    if report:
        merged = f" with the adapter {options.adapter}" if options.adapter else ""
        listener.note(f"The source is {source}{merged}, as the report says.")
    return original, models


def is_source_of(source: Model, report: Report) -> bool:
    """Compare some layers' figures. A name and a size are the same for a model's fine-tunes."""
    weights = {_bare(name): tensor for name, tensor in source.network.weights.items()}
    layers = [layer for layer in report.layers if _bare(f"{layer.name}.weight") in weights]
    layers = [layer for layer in layers if layer.parameters <= _CHECKED_WEIGHTS]
    for layer in layers[:: max(1, len(layers) // _CHECKED_LAYERS) | 1]:
        found = measure_layer(layer.name, weights[_bare(f"{layer.name}.weight")], None, None, 0)
        ours, theirs = ((each.min, each.max, each.one_scale_error) for each in (found, layer))
        if not np.allclose(ours, theirs, rtol=1e-4, atol=1e-9):
            return False
    return source.size == report.bytes_before


def _open_source(
    name: str, options: SourceOptions, models: Sequence[Model], listener: Listener
) -> Model:
    """Open the source of `models`, which is its language model alone if none of them sees."""
    text_only = not any(claims_vision(model.network.config) for model in models)
    source = open_model(name, replace(options, text_only=text_only), listener)
    if any(weight.packing for weight in source.network.weights.values()):
        listener.warn(f"The source {name} is itself quantized, so its own loss is not counted.")
    return source


def picture_scores(
    source: Model, models: Sequence[Model], file: UserText | None, tokens: int, listener: Listener
) -> list[Score | None]:
    """Score those that see on the chats about pictures in `file`, or with none on shipped ones."""
    vision = [model for model in models if model.towers and source.towers]
    if not vision or (file and not file.picture_chats):
        return [None] * len(models)
    try:
        files, config = source.checkpoint.files, source.vision_model.towers.config
        processor = Processor(files, config, source.trust_remote_code, source.name, splits=False)
        vision_models = [model.vision_model for model in vision]
        chats = chats_to_score(processor, tokens, file)
        found = iter(
            evaluate_pictures(
                StreamedVisionModel(source.vision_model, chats[0]), vision_models, chats, listener
            )
        )
    except MlxqError as error:
        if file:
            raise
        listener.warn(f"Answers about pictures are not scored. {error}")
        return [None] * len(models)
    return [next(found) if model.towers else None for model in models]


def why_unrelated(source: Model, model: Model) -> str | None:
    """Why `model` cannot have been made from `source`, if that shows in their tensors."""
    ours, theirs = model.network.weights, source.network.weights
    if isinstance(source.network.model, LanguageModel) and not model.towers:
        ours, theirs = _unwrapped(ours), _unwrapped(theirs)
    if unlike := [n for n in ours if n not in theirs or ours[n].shape != theirs[n].shape]:
        return (
            f"{model.name} is not a conversion of {source.name}: the source has no match in name "
            f"and shape for {listed(unlike, 3)}."
        )
    if lacking := [name for name in theirs if name not in ours]:
        return f"{model.name} is not a conversion of {source.name}: it lacks {listed(lacking, 3)}."
    return None


def _unwrapped(weights: Mapping[str, LazyTensor]) -> dict[str, LazyTensor]:
    return {_bare(name): tensor for name, tensor in weights.items()}


def _bare(name: str) -> str:
    """Return the part of a name that mlx-vlm's and mlx-lm's class of a language model share."""
    return name.removeprefix(LANGUAGE).removeprefix("model.")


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
