"""What a report's figures mean: how good the model is, and which layers to blame."""

from collections.abc import Sequence
from dataclasses import dataclass

from mlxq.report.record import LayerRecord, OwnTextScore, Quality, Report, Score


@dataclass(frozen=True)
class Grade:
    name: str
    below: float  # KL in nats per token
    top1: float  # the least agreement
    meaning: str


GRADES = (
    Grade("nearly lossless", 0.02, 0.9, "It is hard to tell from its source."),
    Grade(
        "good", 0.15, 0.75, "It words things differently at times, but stays close to its source."
    ),
    Grade("degraded", 0.3, 0.6, "It is usable, but noticeably worse than its source."),
    Grade("damaged", float("inf"), 0, "It is much worse than its source."),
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


def grade(score: Score) -> Grade:
    return next(grade for grade in GRADES if score.kl < grade.below and score.top1 >= grade.top1)


def deciding_score(report: Report) -> Score | None:
    """Return the verdict's score: that on the user's own text, unless other text is damaged."""
    if report.quality and report.own_quality and grade(report.quality) != GRADES[-1]:
        return report.own_quality
    return report.quality


def overall_grade(report: Report) -> Grade | None:
    return grade(score) if (score := deciding_score(report)) else None


def own_text_note(score: OwnTextScore) -> str:
    if score.is_fitted:
        return f"{score.tokens:,} tokens of its own text, all fitted, so new text loses more"
    return f"{score.tokens:,} tokens of its own text that no fit saw"


def against_plain(quality: Quality | OwnTextScore) -> str | None:
    """Return how the KL compares with plain rounding's, such as '55% less'."""
    if not quality.plain_kl:
        return None
    ratio = quality.kl / quality.plain_kl
    if abs(ratio - 1) < 0.02:
        return "about as much"
    return f"{min(1 - ratio, 0.99):.0%} less" if ratio < 1 else f"{ratio - 1:.0%} more"


def kind_title(kind: str) -> str:
    return {"tools": "Tool calls", "languages": "Other languages"}.get(kind, kind.capitalize())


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
    """Return the layers most to blame, with their shares. Only the KL can tell: errors mislead."""
    total = sum(map(KL.of, report.layers))
    worst = [layer for layer in worst_first(report) if layer.bits and layer.kl][:count]
    return [(layer.name, f"{KL.of(layer) / total:.1%} of the KL") for layer in worst]


def why_not_comparable(reports: Sequence[Report]) -> str | None:
    """Return why the reports' KLs should not be set side by side, if there is a reason."""
    if len({report.source.name for report in reports}) > 1:
        return "These models have different sources, and each KL is from the model's own."
    texts = {(q.file, q.tokens, bool(q.kinds)) for report in reports if (q := report.quality)}
    if len(texts) > 1:
        return "These models were scored on different text. --source scores them on the same."
    return None


def damage_warning(report: Report) -> str | None:
    """What to tell the user if the model is damaged, else None."""
    if (score := deciding_score(report)) is None or grade(score) != GRADES[-1]:
        return None
    where = ""
    if own := report.own_quality:
        where = " on your text" if score is own else " on other text than yours"
    warning = (
        f"This model is damaged{where}: its KL from the source is {score.kl:.3g}, and it picks "
        f"the same next token {score.top1:.0%} of the time."
    )
    worst = ", ".join(f"{name} ({loss})" for name, loss in worst_layers(report, 3))
    return f"{warning} Most to blame: {worst}." if worst else warning
