"""The few lines that end every conversion."""

import shlex
from collections import Counter
from pathlib import Path

from mlxq.cli.console import printable
from mlxq.report.record import UNWEIGHTED, Quality, Report, counted
from mlxq.report.verdict import grade, worst_layers
from mlxq.sizes import format_size


def print_summary(report: Report, folder: Path | str) -> None:
    facts = headline_facts(report) + worst_facts(report)
    model = shlex.quote(str(folder))
    asked = (
        '--image FILE --prompt "Describe it."' if report.vision_parameters else '--prompt "Hello"'
    )
    facts += [("Next", f"mlxq generate {model} {asked}"), ("", f"mlxq report {model}")]
    print_facts(f"Wrote {folder}", facts)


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
        facts.append(("Quality", quality_text(quality)))
    elif report.bits is not None:
        facts.append(("Quality", "not measured; `mlxq eval` scores it against its source"))
    if report.picture_quality:
        facts.append(("Pictures", quality_text(report.picture_quality)))
    return facts


def towers_fact(parameters: int, size: int) -> tuple[str, str]:
    return "Vision", f"{parameters:,} parameters, {format_size(size)}, apart from those bits"


def quality_text(quality: Quality) -> str:
    kl = f"KL {quality.kl:.4f} ± {quality.kl_standard_error:.4f}"
    return f"{grade(quality.kl).name}: {kl}, top-1 agreement {quality.top1:.1%}"


def worst_facts(report: Report) -> list[tuple[str, str]]:
    return listed_facts("Worst", [f"{name}  ({loss})" for name, loss in worst_layers(report, 3)])


def listed_facts(label: str, texts: list[str]) -> list[tuple[str, str]]:
    return [("" if place else label, text) for place, text in enumerate(texts)]
