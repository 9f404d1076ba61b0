"""mlxq-report.json: what a conversion did, and what it cost.

Format version 1 must open forever. A field may be added if it has a default, as readers skip the
fields that they do not know. Any other change needs a new version.
"""

import json
import math
from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Annotated

import msgspec

from mlxq.errors import MlxqError
from mlxq.files.mlx_folder import REPORT_FILE, WEIGHTS, sampled_digest
from mlxq.files.textfiles import read_json_object
from mlxq.formatting.lists import listed
from mlxq.quantize.formats import AFFINE
from mlxq.version import __version__

FORMAT_VERSION = 1
UNWEIGHTED = "unweighted"  # the method of a layer that the calibration text never reached
CARRIED = "carried"  # of a layer that has the codes of its already quantized source
POOLED = "pooled"  # of an expert that no token reached: imatrix, by its whole layer's statistics
_NEARLY_ALL = 0.97  # routers and tables of positions keep 8 bits
_SAME_SIZE = 0.01

# The bounds are checked on reading. They also keep out NaN and the infinities.
Number = Annotated[float, msgspec.Meta(ge=-1e100, le=1e100)]
Magnitude = Annotated[float, msgspec.Meta(ge=0, le=1e100)]
Fraction = Annotated[float, msgspec.Meta(ge=0, le=1)]
Count = Annotated[int, msgspec.Meta(ge=0, le=2**53)]
Positive = Annotated[int, msgspec.Meta(ge=1, le=2**53)]


@dataclass(frozen=True, kw_only=True)
class SourceRecord:
    name: str  # the Hub id, or the last part of the path; never a whole local path
    hub_id: str | None = None
    revision: str | None = None


@dataclass(frozen=True, kw_only=True)
class Calibration:
    file: str | None  # the name of the user's file, or None for the shipped text
    tokens: Count
    pictures: Count = 0  # chats about pictures, beside those tokens


@dataclass(frozen=True, kw_only=True)
class Score:
    """A model against its source, on some tokens."""

    kl: Magnitude  # the mean KL(source || quantized), in nats per token
    kl_standard_error: Magnitude
    top1: Fraction  # how often the two agree on the likeliest token
    tokens: Count


@dataclass(frozen=True, kw_only=True)
class Quality(Score):
    """The score on text that no fit saw."""

    file: str | None = None  # the name of the user's file, or None for the shipped text
    plain_kl: Magnitude | None = None  # of the folder that `mlx_lm.convert -q` would write
    plain_top1: Fraction | None = None
    plain_bytes: Count | None = None  # of that folder's weights; without it, the same as ours
    kinds: dict[str, Score] = field(default_factory=dict)  # of the shipped text


@dataclass(frozen=True, kw_only=True)
class OwnTextScore(Score):
    """The score on the user's calibration text."""

    is_fitted: bool  # the file had no text to spare, so the method saw these very tokens
    plain_kl: Magnitude | None = None


@dataclass(frozen=True, kw_only=True)
class Accuracy:
    """A model and its source on a user's questions. Only counts, as a report is published."""

    items: Positive
    with_answers: Count  # the items that can be right or wrong
    correct: Count
    source_correct: Count
    lost: Count  # that only the source gets right
    gained: Count  # that only the model gets right
    different: Count  # that the two answer differently: those, and any that neither gets right


@dataclass(frozen=True, kw_only=True)
class CacheSize:
    """What generation holds beside the weights, once it has read so many tokens."""

    tokens: Count
    bytes: Count


@dataclass(frozen=True, kw_only=True)
class Histogram:
    """A layer's weights in the source."""

    low: Number
    high: Number
    counts: tuple[Count, ...]  # in equal bins from low to high; estimated, for a large layer
    outliers: Count  # how many lie outside low to high; always exact
    extremes: tuple[Number, ...]  # the farthest few of them


@dataclass(frozen=True, kw_only=True)
class LayerRecord:
    name: str  # the module's path, as `--layer` takes it
    shape: Annotated[tuple[Positive, ...], msgspec.Meta(min_length=1, max_length=8)]
    bits: Positive | None  # None when left float
    group_size: Positive | None
    mode: str = AFFINE
    method: str | None  # as really used; None when left float, or quantized by another tool
    bytes: Count  # as stored, with scales and biases
    min: Number
    max: Number
    scale: Magnitude  # (max - min) / 255, the step of one 8-bit scale for the whole layer
    weight_error: Magnitude  # ‖W − Ŵ‖ / ‖W‖
    one_scale_error: Magnitude  # the same, had the layer been rounded to that one scale
    output_error: Magnitude | None = None  # ‖Y − Ŷ‖ / ‖Y‖ on the calibration text
    kl: Magnitude | None = None  # its estimated share of the model's KL, in nats per token
    histogram: Histogram
    methods: dict[str, Count] | None = None  # how many of its experts or heads got each

    @property
    def parameters(self) -> int:
        return math.prod(self.shape)

    @property
    def method_text(self) -> str | None:
        """The method, or where the experts differ their counts: 'gptq 107, imatrix 373'."""
        return counted(self.methods) if self.methods and len(self.methods) > 1 else self.method


def counted(methods: Mapping[str, int]) -> str:
    return ", ".join(f"{method} {count:,}" for method, count in sorted(methods.items()))


@dataclass(frozen=True, kw_only=True)
class Report:
    mlxq_version: str = __version__
    source: SourceRecord
    command: str | None = None  # the command line that made the folder
    method: str | None  # None when not quantized, or quantized by another tool
    bits: Positive | None  # what was asked for, or what most layers got; None when not quantized
    group_size: Positive | None
    mixed: bool = False  # whether `bits` names a size, within which each layer has its own
    # Of a mixture: the bytes that a token reads, beside a uniform model's of the same size.
    read_ratio: Magnitude | None = None
    dtype: str  # of the scales and the float tensors, such as "bfloat16"
    calibration: Calibration | None = None
    parameters: Positive  # of the language model
    bytes_before: Count  # the source's weights
    bytes_after: Count  # the folder's safetensors files
    vision_parameters: Count = 0  # of the towers, for pictures and sound
    vision_bytes: Count = 0  # of bytes_after, those that a folder for text alone would not hold
    quality: Quality | None = None
    own_quality: OwnTextScore | None = None
    picture_quality: Score | None = None  # on answers about pictures
    answers: Accuracy | None = None
    head: str | None = None  # the layer that gives the logits
    context_length: Positive | None = None  # None if the model states none
    stock_caveat: str | None = None  # where stock mlx-lm computes something else than mlxq
    cache: CacheSize | None = None
    cache_sizes: tuple[CacheSize, ...] = ()  # up to the longest context, for the card's Macs
    # Of samples of the weight files, as training may change them and not their size.
    weights_digest: str | None = field(default=None, compare=False)
    # The towers' quantized layers, then all the language model's.
    layers: Annotated[tuple[LayerRecord, ...], msgspec.Meta(min_length=1)]

    @property
    def bits_per_weight(self) -> float:
        """Of the language model."""
        return 8 * (self.bytes_after - self.vision_bytes) / self.parameters

    @property
    def other_plain_bytes(self) -> int | None:
        """The size of plain rounding's folder, where that is not this one's."""
        size = self.quality.plain_bytes if self.quality else None
        return size if size and abs(size / self.bytes_after - 1) > _SAME_SIZE else None

    @property
    def read_text(self) -> str | None:
        """What mixed precision does to a mixture's decoding, which waits for those bytes."""
        if self.read_ratio is None:
            return None
        return f"a token reads {self.read_ratio:.2f} times the bytes that uniform bits would"

    @property
    def width(self) -> str | None:
        """'4-bit' or 'mxfp4', if nearly all of the language model's weights are so; else None."""
        if self.mixed:
            return f"{self.bits}-bit"
        sizes: Counter[str] = Counter()
        for layer in self.layers:
            label = f"{layer.bits}-bit" if layer.mode == AFFINE else layer.mode
            sizes[label if layer.bits else ""] += layer.parameters
        usual, size = max(sizes.items(), key=lambda item: item[1], default=("", 0))
        return usual if usual and size >= _NEARLY_ALL * sizes.total() else None

    @property
    def recipe(self) -> str:
        """How it was made, such as 'imatrix, 4 bits, groups of 64, bfloat16'."""
        if self.bits is None:
            return f"not quantized, {self.dtype}"
        bits = _span({layer.bits for layer in self.layers}, self.bits)
        groups = _span({layer.group_size for layer in self.layers}, self.group_size)
        settings = f"{bits} bits, groups of {groups}, {self.dtype}"
        if (modes := {layer.mode for layer in self.layers if layer.bits}) - {AFFINE}:
            settings = f"{' and '.join(sorted(modes, reverse=True))}, {settings}"
        return f"{self.method}, {settings}" if self.method else settings

    @property
    def carried(self) -> str | None:
        """Which layers have their source's codes, in words."""
        names = [layer.name for layer in self.layers if layer.method == CARRIED]
        if not names:
            return None
        others = [layer.name for layer in self.layers if layer.bits and layer.method != CARRIED]
        if not others:
            return f"all {len(names):,} quantized layers"
        word, fewer = ("only", names) if len(names) < len(others) else ("not", others)
        kinds = listed(dict.fromkeys(name.rpartition(".")[2] for name in fewer), 4)
        return f"{len(names):,} of {len(names) + len(others):,} layers, {word} in {kinds}"


def _span(values: set[int | None], usual: int | None) -> str:
    known = sorted(value for value in values if value)
    return f"{known[0]} to {known[-1]}" if len(known) > 1 else str(usual)


def report_json(report: Report, **derived: object) -> str:
    """The report as JSON, with one field or layer to a line."""
    fields = {"format_version": FORMAT_VERSION, **asdict(report), **derived}
    layers = ",\n".join(f"    {json.dumps(layer)}" for layer in fields.pop("layers"))
    fields["bits_per_weight"] = report.bits_per_weight
    head = "".join(f'  "{key}": {json.dumps(value)},\n' for key, value in fields.items())
    return f'{{\n{head}  "layers": [\n{layers}\n  ]\n}}\n'


def why_stale(report: Report, weight_files: Iterable[Path]) -> str | None:
    """Why `report` cannot describe these files, as after they were tuned or quantized again."""
    files = sorted(weight_files)
    size = sum(file.stat().st_size for file in files)
    if size == report.bytes_after:
        if report.weights_digest in (None, sampled_digest(files)):
            return None
        return f"The weights have changed since {REPORT_FILE}, so its figures are not this model's."
    return (
        f"{REPORT_FILE} describes {report.bytes_after:,} bytes of weights, and the folder holds "
        f"{size:,}, so its figures are not this model's."
    )


def write_report(report: Report, folder: Path) -> None:
    if weights := sorted(folder.glob(WEIGHTS)):
        report = replace(report, weights_digest=sampled_digest(weights))
    (folder / REPORT_FILE).write_text(report_json(report), encoding="utf-8")


def read_report(folder: Path) -> Report:
    path = folder / REPORT_FILE
    remedy = "`mlxq report --source SOURCE` measures the model afresh."
    if not path.exists():
        raise MlxqError(f"{folder} has no {REPORT_FILE}. {remedy}")
    fields = read_json_object(path)
    version = fields.get("format_version")
    if type(version) is not int or version < 1:
        raise MlxqError(f"{path} is damaged: it has no valid format_version. {remedy}")
    if version > FORMAT_VERSION:
        raise MlxqError(
            f"{path} has format version {version}, and mlxq {__version__} reads up to "
            f"{FORMAT_VERSION}. Upgrade mlxq."
        )
    try:
        return msgspec.convert(fields, Report)
    except (msgspec.ValidationError, UnicodeError) as error:
        raise MlxqError(f"{path} is damaged: {error}. {remedy}") from error
