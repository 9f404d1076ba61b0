"""Other conversions worth trying, each with the size and the KL to expect."""

import math
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import takewhile

from mlxq.formatting.sizes import format_size
from mlxq.models.layer_names import HEAD, in_any_block, is_router, matches
from mlxq.quantize.allocation import Choice, allocate, typical_loss
from mlxq.quantize.formats import AFFINE, WeightFormat
from mlxq.quantize.methods import BEST, METHODS, RTN
from mlxq.quantize.packing import BITS, GROUP_SIZES
from mlxq.report.command import Command, Flag, model_name
from mlxq.report.record import CARRIED, LayerRecord, Report
from mlxq.report.verdict import GRADES, overall_grade

_LEAST_GAIN = 0.15  # of the KL: less is not worth converting again
_LIKE_PLAIN = 0.85  # of plain rounding's KL
_MORE_BITS = 0.5  # per weight, for a larger budget
_WIDTH_FLAGS = ("--bits", "--group-size", "--uniform", "--bpw", "--max-size")

Formats = Mapping[str, WeightFormat]


@dataclass(frozen=True)
class Advice:
    command: str
    bytes: int  # of the weights
    kl: float | None  # None for another method, whose gain differs too much between models
    time: float = 1  # beside that of this conversion
    has_own_text: bool = False  # whose KL the verdict gives, and `kl` does not

    @property
    def price(self) -> str:
        if self.kl is not None:
            text = " on other text than yours" if self.has_own_text else ""
            return f"{format_size(self.bytes)}, KL about {self.kl:#.2g}{text}"
        longer = f", in about {self.time:.0f} times the time" if self.time >= 2 else ""
        return f"the same size, less KL{longer}"


def advice_for(report: Report, command: Command | None) -> list[Advice]:
    """Return changes to `command`, which made the model: the best gain per byte first."""
    quality = report.quality
    if command is None or quality is None or not report.bits or overall_grade(report) == GRADES[0]:
        return []
    name = model_name(report.source.name, command.has("--adapter"))
    method = METHODS.get(report.method or "", RTN)
    if report.method != CARRIED and not method.tokens:
        if quality.kl < _LIKE_PLAIN * (quality.plain_kl or 0):
            return []  # another tool has calibrated it, and may have done better than ours would
        plain = command.changed(["--method"], ("-o", f"{name}-calibrated"))
        return [Advice(str(plain), report.bytes_after, None)]
    estimate, found = _Estimate(report), []
    if not (report.mixed or report.carried or command.has("--mode", "--fit", *_WIDTH_FLAGS[1:])):
        command = command.changed((), ("--uniform", None))  # as the folder is
    kinds = (_for_a_layer, _for_a_budget, _for_all) if estimate.has_shares else (_for_all,)
    for offer in filter(None, (kind(estimate, command) for kind in kinds if estimate.layers)):
        bits = 8 * (offer.bytes - report.vision_bytes) / report.parameters
        changed = command.changed(offer.without, *offer.flags, ("-o", f"{name}-{bits:.1f}bpw"))
        offered = Advice(str(changed), offer.bytes, offer.kl, has_own_text=bool(report.own_quality))
        found.append((estimate.gain_per_byte(offer), offered))
    advice = [each for gain, each in sorted(found, key=lambda pair: -pair[0]) if gain]
    if method is not BEST and estimate.layers:
        flags = ("--method", BEST.name), ("-o", f"{name}-{BEST.name}")
        changed = command.changed(["--method", "--stream"], *flags)
        advice.append(Advice(str(changed), report.bytes_after, None, BEST.time / method.time))
    return advice


@dataclass(frozen=True)
class _Offer:
    without: Sequence[str]
    flags: Sequence[Flag]
    bytes: int
    kl: float


class _Estimate:
    """The model with some layers in other formats. Each layer's KL is scaled from its own share."""

    def __init__(self, report: Report) -> None:
        self.report, self.kl = report, report.quality.kl if report.quality else 0.0
        self.has_shares = any(layer.kl is not None for layer in report.layers)
        layers = report.layers if self.has_shares else _shared_by_size(report.layers, self.kl)
        self.towers = list(takewhile(lambda layer: layer.kl is None, layers))
        self.layers = {
            layer.name: layer
            for layer in layers[len(self.towers) :]
            if layer.bits in BITS
            and layer.group_size in (16, *GROUP_SIZES)
            and layer.method != CARRIED
        }
        self._float_bytes = 4 if report.dtype == "float32" else 2

    def choice(self, layer: LayerRecord, format_: WeightFormat) -> Choice:
        assert layer.bits and layer.group_size
        ratio = typical_loss(format_) / typical_loss(WeightFormat(layer.bits, layer.group_size))
        size = layer.parameters * (format_.bits / 8 + 2 * self._float_bytes / format_.group_size)
        return Choice(format_, round(size), (layer.kl or 0) * ratio)

    def offer(self, formats: Formats, without: Sequence[str], *flags: Flag) -> _Offer:
        size, kl = self.report.bytes_after, self.kl
        for name, format_ in formats.items():
            layer = self.layers[name]
            choice = self.choice(layer, format_)
            size, kl = size + choice.size - layer.bytes, kl + choice.loss - (layer.kl or 0)
        return _Offer(without, flags, size, max(kl, 0))

    def at(self, names: Sequence[str], bits: int) -> Formats:
        """Return the formats that --bits or --layer gives these layers."""
        usual = self.report.group_size if self.report.group_size in GROUP_SIZES else 64
        is_affine = all(self.layers[name].mode == AFFINE for name in names)
        wanted = WeightFormat(bits, usual if usual and is_affine else 64)
        formats = {name: wanted.for_width(self.layers[name].shape[-1]) for name in names}
        return {name: format_ for name, format_ in formats.items() if format_}

    def gain_per_byte(self, offer: _Offer) -> float:
        gain = self.kl - offer.kl
        is_worth_it = gain >= _LEAST_GAIN * self.kl
        return gain / max(1, offer.bytes - self.report.bytes_after) if is_worth_it else 0.0

    def free_layers(self, command: Command) -> list[str] | None:
        """Return the layers whose bits follow --bits or a budget; None if those are of no use."""
        report = self.report
        if report.carried or any(layer.mode != AFFINE for layer in self.layers.values()):
            return None
        if command.has("--fit"):  # more bits would no longer fit
            return None
        is_mixed = report.mixed or command.has("--bpw", "--max-size")
        globs = [rule.partition("=")[0] for rule in command.values("--layer")]
        return [
            name
            for name, layer in self.layers.items()
            if not any(matches(name, glob, report.head) for glob in globs)
            and (is_mixed or layer.bits == report.bits)
            and not (layer.bits == 8 and is_router(name))
        ]


def _shared_by_size(layers: Sequence[LayerRecord], kl: float) -> list[LayerRecord]:
    """Return shares that are good enough to foresee a change to all layers, and no other."""
    total = sum(layer.parameters for layer in layers if layer.bits) or 1
    return [
        replace(layer, kl=kl * layer.parameters / total if layer.bits else 0.0) for layer in layers
    ]


def _for_a_layer(estimate: _Estimate, command: Command) -> _Offer | None:
    """Return the best --layer rule for a layer or a kind. Mixed precision has made those."""
    if estimate.report.mixed or command.has("--bpw", "--max-size", "--fit"):
        return None
    named = defaultdict(list)
    for name in estimate.layers:
        for glob in {HEAD if name == estimate.report.head else name, in_any_block(name)}:
            named[glob].append(name)

    def offers() -> Iterator[_Offer]:
        for glob, names in sorted(named.items(), key=lambda item: (len(item[0]), item[0])):
            most = max(estimate.layers[name].bits or 0 for name in names)
            for bits in (bits for bits in BITS if bits > most):
                yield estimate.offer(estimate.at(names, bits), (), ("--layer", f"{glob}={bits}"))

    return max(offers(), key=estimate.gain_per_byte, default=None)


def _for_all(estimate: _Estimate, command: Command) -> _Offer | None:
    free, now = estimate.free_layers(command), estimate.report.bits or 0
    bits = next((bits for bits in BITS if bits > now), None)
    if not (free and bits) or command.has("--bpw", "--max-size"):
        return None
    offer = estimate.offer(estimate.at(free, bits), ["--bits"], ("--bits", str(bits)))
    if estimate.report.mixed:  # each layer keeps its lead over the others
        layers = [estimate.layers[name] for name in free]
        more = sum(layer.parameters for layer in layers) * (bits - now) // 8
        left = typical_loss(WeightFormat(bits, 64)) / typical_loss(WeightFormat(now, 64))
        saved = (1 - left) * sum(layer.kl or 0 for layer in layers)
        offer = replace(offer, bytes=estimate.report.bytes_after + more, kl=estimate.kl - saved)
    connectors = sum(layer.parameters for layer in estimate.towers if layer.bits == now)
    return replace(offer, bytes=offer.bytes + connectors * (bits - now) // 8)


def _for_a_budget(estimate: _Estimate, command: Command) -> _Offer | None:
    report = estimate.report
    if not (free := estimate.free_layers(command)):
        return None
    bpw = round(report.bits_per_weight + _MORE_BITS, 1)
    extra = math.floor(bpw * report.parameters / 8) - (report.bytes_after - report.vision_bytes)
    # No layer is counted on to give up bits: the budget weighs them on other text than this.
    choices = {
        name: [Choice(None, layer.bytes, layer.kl or 0)]
        + [
            choice
            for format_ in (WeightFormat(bits, group) for bits in BITS for group in GROUP_SIZES)
            if layer.shape[-1] % format_.group_size == 0
            and (choice := estimate.choice(layer, format_)).size > layer.bytes
        ]
        for name, layer in ((name, estimate.layers[name]) for name in free)
    }
    chosen = allocate(choices, extra + sum(estimate.layers[name].bytes for name in free))
    formats = {
        name: choice.weight_format for name, choice in chosen.items() if choice.weight_format
    }
    if (limit := next(iter(command.values("--max-size")), "")).isdecimal() and len(limit) < 19:
        return estimate.offer(formats, _WIDTH_FLAGS, ("--max-size", str(int(limit) + extra)))
    offer = estimate.offer(formats, _WIDTH_FLAGS, ("--bpw", f"{bpw:g}"))
    if command.has("--bpw"):
        return offer
    # --bpw leaves the towers float.
    widened = sum(2 * layer.parameters - layer.bytes for layer in estimate.towers)
    return replace(offer, bytes=offer.bytes + widened)
