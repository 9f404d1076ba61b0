"""The few lines that end every conversion."""

import shlex
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

from mlxq.cli.console import printable
from mlxq.formatting.sizes import format_size
from mlxq.formatting.tables import aligned
from mlxq.quantize.methods import RTN
from mlxq.report.advice import advice_for
from mlxq.report.command import Command
from mlxq.report.markdown import model_cells
from mlxq.report.record import UNWEIGHTED, OwnTextScore, Quality, Report, Score, counted
from mlxq.report.verdict import against_plain, grade, own_text_note, worst_layers

_NOTABLY_LARGER = 0.02


def print_summary(report: Report, folder: Path | str, command: Command) -> None:
    facts = headline_facts(report) + worst_facts(report) + advice_facts(report, command, 1)
    if report.bits and command.has("--adapter") and not command.has("--calibration"):
        facts.append(("Adapter", "its training data is the best calibration: --calibration FILE"))
    model = shlex.quote(str(folder))
    asked = (
        '--image FILE --prompt "Describe it."' if report.vision_parameters else '--prompt "Hello"'
    )
    facts += [("Next", f"mlxq generate {model} {asked}"), ("", f"mlxq report {model}")]
    print_facts(f"Wrote {folder}", facts)


def print_side_by_side(reports: Sequence[tuple[str, Report]]) -> None:
    rows = [["size", "bits", "KL", "plain KL", "top-1", "verdict"]]
    rows += [
        model_cells(r.bytes_after, r.bits_per_weight, r.quality, r.own_quality) for _, r in reports
    ]
    header, *lines = aligned(rows)
    print(f"\n  {header}")
    for (name, _), line in zip(reports, lines, strict=True):
        print(printable(f"{name}\n  {line}"))


def print_facts(title: str, facts: list[tuple[str, str]]) -> None:
    print(printable(title))
    for label, text in facts:
        print(printable(f"  {label:<9}{text}"))


def headline_facts(report: Report) -> list[tuple[str, str]]:
    """The model's size, method and quality, each with its label."""
    sizes = f"{format_size(report.bytes_before)} -> {format_size(report.bytes_after)}"
    facts = [
        ("Size", f"{sizes}, {report.bits_per_weight:.2f} bits per weight"),
        ("Method", report.recipe),
    ]
    if report.vision_parameters:
        facts.insert(1, towers_fact(report.vision_parameters, report.vision_bytes))
    if report.read_text:
        facts.append(("Speed", report.read_text))
    if report.method == RTN.name and report.bits and (more := _above_its_bits(report)):
        facts.append(("", f"{more:.0%} larger than {report.bits} bits: some layers keep more"))
    if report.carried:
        facts.append(
            ("Carried", f"the source's codes in {report.carried}. Its own loss is not scored")
        )
    if unweighted := sum(layer.method == UNWEIGHTED for layer in report.layers):
        facts.append(("", f"unweighted search for {unweighted} of {len(report.layers)} layers"))
    methods = sum((Counter(layer.methods) for layer in report.layers), Counter[str]())
    if methods and set(methods) != {report.method}:
        facts.append(
            ("", f"of {methods.total():,} matrices of experts and heads: {counted(methods)}")
        )
    if quality := report.quality:
        if own := report.own_quality:
            facts += listed_facts("Quality", _own_text_lines(own))
        facts.append(("Other" if own else "Quality", quality_text(quality)))
        facts += _more_of_quality(quality, report.other_plain_bytes)
    elif report.bits is not None:
        facts.append(("Quality", "not measured; `mlxq eval` scores it against its source"))
    if report.picture_quality:
        facts.append(("Pictures", quality_text(report.picture_quality)))
    return facts


def _above_its_bits(report: Report) -> float:
    """Return by how much layers of more bits enlarge a model, as by its class's rule, if much."""
    layers = [layer for layer in report.layers if layer.bits]
    more = sum(each.parameters * ((each.bits or 0) - (report.bits or 0)) / 8 for each in layers)
    share = more / max(1, report.bytes_after - more)
    return share if share > _NOTABLY_LARGER else 0


def _own_text_lines(own: OwnTextScore) -> list[str]:
    lines = [quality_text(own), f"on {own_text_note(own)}"]
    if compared := against_plain(own):
        lines.append(f"plain rounding has KL {own.plain_kl:.4f}; this loses {compared}")
    return lines


def _more_of_quality(quality: Quality, plain_bytes: int | None) -> list[tuple[str, str]]:
    facts = [("", f"on {quality.tokens:,} tokens of {quality.file}")] if quality.file else []
    if compared := against_plain(quality):
        size = format_size(plain_bytes) if plain_bytes else "this size"
        plain = f"plain rounding at {size} has KL {quality.plain_kl:.4f}"
        facts.append(("", f"{plain}; this loses {compared}"))
    kinds = [f"{kind} {score.kl:.3g}" for kind, score in quality.kinds.items()]
    return facts + listed_facts(
        "By text", [", ".join(kinds[n : n + 3]) for n in (0, 3) if kinds[n:]]
    )


def advice_facts(
    report: Report, command: Command | None, most: int | None = None
) -> list[tuple[str, str]]:
    advice = advice_for(report, command)[:most]
    return listed_facts(
        "Try", [line for each in advice for line in (each.command, f"  {each.price}")]
    )


def towers_fact(parameters: int, size: int) -> tuple[str, str]:
    return "Vision", f"{parameters:,} parameters, {format_size(size)}, apart from those bits"


def quality_text(quality: Score) -> str:
    kl = f"KL {quality.kl:.4f} ± {quality.kl_standard_error:.4f}"
    return f"{grade(quality).name}: {kl}, top-1 agreement {quality.top1:.1%}"


def worst_facts(report: Report) -> list[tuple[str, str]]:
    return listed_facts("Worst", [f"{name}  ({loss})" for name, loss in worst_layers(report, 3)])


def listed_facts(label: str, texts: list[str]) -> list[tuple[str, str]]:
    return [("" if place else label, text) for place, text in enumerate(texts)]
