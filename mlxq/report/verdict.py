"""What a report's figures mean: how good the model is, which layers to blame, and what to try."""

import shlex
from dataclasses import dataclass

from mlxq.quantize.methods import GPTQ, IMATRIX
from mlxq.report.record import LayerRecord, Report

DAMAGED_KL = 0.3  # perplexity rises by about a third
_DEGRADED_KL = 0.15
_MAIN_CULPRIT_SHARE = 0.15


@dataclass(frozen=True)
class Grade:
    name: str
    below: float  # KL in nats per token
    meaning: str


GRADES = (
    Grade("nearly lossless", 0.02, "It is hard to tell from its source."),
    Grade(
        "good", _DEGRADED_KL, "It words things differently at times, but stays close to its source."
    ),
    Grade("degraded", DAMAGED_KL, "It is usable, but noticeably worse than its source."),
    Grade("damaged", float("inf"), "It is much worse than its source."),
)


@dataclass(frozen=True)
class Measure:
    """A field of LayerRecord by which layers can be ranked."""

    field: str
    label: str

    def of(self, layer: LayerRecord) -> float:
        return float(getattr(layer, self.field) or 0.0)


KL = Measure("kl", "KL")
OUTPUT_ERROR = Measure("output_error", "output error")
WEIGHT_ERROR = Measure("weight_error", "weight error")


def grade(kl: float) -> Grade:
    return next(grade for grade in GRADES if kl < grade.below)


def measures(report: Report) -> list[Measure]:
    """Return the measures that the report has, the most telling first."""
    return [
        measure
        for measure in (KL, OUTPUT_ERROR)
        if any(getattr(layer, measure.field) is not None for layer in report.layers)
    ] + [WEIGHT_ERROR]


def worst_first(report: Report) -> list[LayerRecord]:
    return sorted(report.layers, key=measures(report)[0].of, reverse=True)


def worst_layers(report: Report, count: int) -> list[tuple[str, str]]:
    """The name of each of the worst quantized layers, and its loss in words."""
    measure = measures(report)[0]
    total = sum(measure.of(layer) for layer in report.layers)
    worst = [layer for layer in worst_first(report) if layer.bits and measure.of(layer)][:count]
    if measure is KL:
        return [(layer.name, f"{KL.of(layer) / total:.1%} of the KL") for layer in worst]
    return [(layer.name, f"{measure.label} {measure.of(layer):.1%}") for layer in worst]


def remedies(report: Report) -> list[str]:
    """Flags for `mlxq convert` that would lower a high loss, the likeliest to help first."""
    if report.quality is None or report.quality.kl < _DEGRADED_KL or report.bits is None:
        return []
    flags = []
    budget = {"--bpw", "--max-size"}.intersection((report.command or "").split())
    # A budget has already given each layer the bits that it can spare.
    if not budget and (culprits := _culprits(report)):
        flags.append(" ".join(f"--layer {_quoted(f'{layer.name}=8')}" for layer in culprits))
    if report.method != GPTQ.name:
        flags.append(f"--method {(GPTQ if report.method == IMATRIX.name else IMATRIX).name}")
    if report.bits < 8 and not budget:
        flags.append(f"--bits {8 if report.bits >= 6 else report.bits + 1}")
    if "--max-size" in budget:
        flags.append("a larger --max-size")
    elif report.bits < 8:
        flags.append(f"--bpw {report.bits_per_weight + 0.5:.1f}")
    return flags


def damage_warning(report: Report) -> str | None:
    """What to tell the user if the model is damaged, else None."""
    if report.quality is None or report.quality.kl < DAMAGED_KL:
        return None
    sentences = [
        f"This model is damaged: its KL from the source is {report.quality.kl:.2f}, and it picks "
        f"the same next token only {report.quality.top1:.0%} of the time."
    ]
    if worst := worst_layers(report, 3):
        sentences.append(f"Most to blame: {', '.join(f'{name} ({loss})' for name, loss in worst)}.")
    if flags := remedies(report):
        sentences.append(f"Convert again with {', or '.join(flags)}.")
    return " ".join(sentences)


def _culprits(report: Report) -> list[LayerRecord]:
    """The few layers that cause so much of the loss that more bits for them alone would pay."""
    measure = measures(report)[0]
    power = 1 if measure is KL else 2  # errors add as squares
    total = sum(measure.of(layer) ** power for layer in report.layers)
    return [
        layer
        for layer in worst_first(report)[:3]
        if (layer.bits or 8) < 8 and measure.of(layer) ** power > _MAIN_CULPRIT_SHARE * total
    ]


def _quoted(argument: str) -> str:
    """Quote an argument even where no quotes are needed, so that a wildcard can be put in."""
    quoted = shlex.quote(argument)
    return quoted if quoted.startswith("'") else f"'{quoted}'"
