"""`mlxq eval`."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, BadParameter, Option

from mlxq import limits
from mlxq.cli import source_flags
from mlxq.cli.console import ConsoleListener, printable

if TYPE_CHECKING:
    from mlxq.evaluation.compare import Result
    from mlxq.report.record import Score


def command(
    models: Annotated[
        list[str], Argument(metavar="MODEL...", help="MLX folders or Hub ids, made by any tool.")
    ],
    source: Annotated[
        str | None,
        Option(
            "--source",
            metavar="SOURCE",
            help="What they were made from. [default: as their reports say]",
        ),
    ] = None,
    text: Annotated[
        Path | None,
        Option(metavar="FILE", help="A file or folder to score on. [default: mlxq's own text]"),
    ] = None,
    answers: Annotated[
        Path | None,
        Option(metavar="FILE", help="Questions to ask too: with answers, choices or neither."),
    ] = None,
    save: Annotated[
        bool, Option("--save", help="Keep the counts of --answers in each model's report and card.")
    ] = False,
    windows: Annotated[
        int, Option(min=1, max=limits.WINDOWS, help="How many windows of text.")
    ] = 16,
    length: Annotated[
        int, Option(min=2, max=limits.WINDOW_TOKENS, help="Tokens to a window.")
    ] = 256,
    as_json: Annotated[bool, Option("--json", help="Print JSON.")] = False,
    markdown: Annotated[
        bool, Option("--markdown", help="Print a Markdown table for a model card.")
    ] = False,
    revision: source_flags.Revision = None,
    config: source_flags.Config = None,
    tokenizer: source_flags.Tokenizer = None,
    settings: source_flags.Settings = None,
    adapter: source_flags.Adapter = None,
    no_adapter: source_flags.NoAdapter = False,
    allow_zeros: source_flags.AllowZeros = False,
    base: source_flags.Base = None,
    trust_remote_code: source_flags.TrustRemoteCode = False,
) -> None:
    """Score models against their source, by KL and by answers."""
    if as_json and markdown:
        raise BadParameter("choose one of --json and --markdown.")

    from mlxq.cli.answers import answer_lines
    from mlxq.evaluation.compare import as_fields, compare_models
    from mlxq.tensors.checkpoint import SourceOptions

    changes = source_flags.parse_settings(settings)
    options = SourceOptions(
        revision, config, tokenizer, changes, adapter, base, trust_remote_code,
        no_adapter=no_adapter, allow_zeros=allow_zeros,
    )  # fmt: skip
    with ConsoleListener() as listener:
        results = compare_models(
            models, source, options, text, (windows, length), markdown, listener, answers, save
        )
        if save:
            listener.note("The counts are saved in each model's report and card.")
    if as_json:
        print(json.dumps(as_fields(results), indent=2))
    elif markdown:
        print(printable(_as_markdown(results)))
    else:
        print(printable("\n".join([_as_table(results, text), *answer_lines(results)])))


def _as_markdown(results: list["Result"]) -> str:
    from mlxq.report.accuracy import accuracy_rows
    from mlxq.report.markdown import TITLES, as_text, model_cells, table
    from mlxq.report.stored import titles_of

    titles = [as_text(title) for title in titles_of([each.model for each in results])]
    rows = [
        [title, *model_cells(result.bytes, result.bits_per_weight, result.quality)]
        for title, result in zip(titles, results, strict=True)
    ]
    quality = results[0].quality
    text = as_text(quality.file) if quality.file else "mlxq's held-out text"
    parts = [
        table(["Model", *TITLES], rows),
        f"KL from the source in nats per token, on {quality.tokens:,} tokens of {text}.",
    ]
    if counts := [result.answers.accuracy for result in results if result.answers]:
        header, *figures = accuracy_rows(list(zip(titles, counts, strict=True)))
        parts.append(table(header, figures))
    return "\n\n".join(parts)


def _as_table(scores: list["Result"], text: Path | None) -> str:
    from mlxq.cli.summary import quality_text
    from mlxq.formatting.tables import aligned
    from mlxq.report.verdict import grade

    first = scores[0].divergence
    rows = [["", "bits", "mean KL", "median", "99th %", "perplexity", "top-1", "verdict"]]
    for score in scores:
        found = score.divergence
        rows.append(
            [
                "",
                f"{score.bits_per_weight:.2f}",
                f"{found.kl:.4f} ± {found.kl_standard_error:.4f}",
                f"{found.kl_median:.4f}",
                f"{found.kl_p99:.3f}",
                f"{found.perplexity:.5g}",
                f"{found.top1:.1%}",
                grade(score.quality).name,
            ]
        )
    header, *figures = aligned(rows)
    lines = [
        f"{first.tokens:,} tokens of {text or 'the shipped held-out text'}",
        f"The source's perplexity is {first.source_perplexity:.5g}. KL is in nats per token.",
        "",
        header,
    ]
    for score, line in zip(scores, figures, strict=True):
        lines += [score.model, line]
        if score.pictures:
            answers = f"{score.pictures.tokens:,} tokens of answers about pictures"
            lines.append(f"  On {answers}, {quality_text(score.pictures)}")
    return "\n".join(lines + _parts(scores))


def _parts(results: list["Result"]) -> list[str]:
    """Return a table of the KL on each part of the text, with a column for each model."""
    from mlxq.formatting.tables import aligned
    from mlxq.report.verdict import kind_title

    def row(title: str, scores: Sequence["Score"]) -> list[str]:
        figures = (f"{score.kl:.4f} ± {score.kl_standard_error:.4f}" for score in scores)
        return [title, f"{scores[0].tokens:,}", *figures]

    first = results[0]
    rows = [row(kind_title(k), [r.quality.kinds[k] for r in results]) for k in first.quality.kinds]
    rows += [
        row(f"Positions {start:,} to {stop - 1:,}", [r.positions[start, stop] for r in results])
        for start, stop in first.positions
    ]
    notes = []
    if answers := [result.assistant for result in results if result.assistant]:
        rows.append(row("The assistant's tokens", answers))
        calls, known = answers[0].tool_calls, answers[0].source_reproduces
        if known:
            kept = (each.model_reproduces for each in answers)
            rows.append(
                ["Tool calls kept exact", "", *(f"{n} of {known} ({n / known:.0%})" for n in kept)]
            )
        if calls:
            notes = [f"The source itself gives {known} of the {calls} tool calls token for token."]
    if not rows:
        return []
    titles = (
        [f"KL of model {place}" for place in range(1, len(results) + 1)] if results[1:] else ["KL"]
    )
    return ["", *aligned([["", "tokens", *titles], *rows], labels=1), *notes]
