"""`mlxq eval`."""

import json
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

from mlxq.cli import source_flags
from mlxq.cli.console import ConsoleListener, printable

if TYPE_CHECKING:
    from mlxq.evaluate.comparison import Score


def command(
    models: Annotated[
        list[str], Argument(metavar="MODEL...", help="MLX folders or Hub ids, made by any tool.")
    ],
    source: Annotated[str, Option("--source", metavar="SOURCE", help="What they were made from.")],
    text: Annotated[
        Path | None,
        Option(metavar="FILE", help="Text to score on, plain or JSONL. [default: shipped text]"),
    ] = None,
    windows: Annotated[int, Option(min=1, max=2**16, help="How many windows of text.")] = 16,
    length: Annotated[int, Option(min=2, max=2**20, help="Tokens to a window.")] = 256,
    as_json: Annotated[bool, Option("--json", help="Print JSON.")] = False,
    revision: source_flags.Revision = None,
    config: source_flags.Config = None,
    tokenizer: source_flags.Tokenizer = None,
    settings: source_flags.Settings = None,
    adapter: source_flags.Adapter = None,
    base: source_flags.Base = None,
    trust_remote_code: source_flags.TrustRemoteCode = False,
) -> None:
    """Score models against their source: KL, perplexity and top-1 agreement."""
    from mlxq.converters.checkpoint import SourceOptions
    from mlxq.evaluate.comparison import compare_models

    changes = source_flags.parse_settings(settings)
    options = SourceOptions(revision, config, tokenizer, changes, adapter, base, trust_remote_code)
    with ConsoleListener() as listener:
        scores = compare_models(models, source, options, text, windows, length, listener)
    print(_as_json(scores) if as_json else printable(_as_table(scores, text)))


def _as_json(scores: list["Score"]) -> str:
    results = [
        {"model": score.model, "bits_per_weight": score.bits_per_weight, **asdict(score.divergence)}
        | ({"picture_quality": asdict(score.pictures)} if score.pictures else {})
        for score in scores
    ]
    shared = {key: results[0][key] for key in ("source_perplexity", "tokens")}
    results = [{key: row[key] for key in row if key not in shared} for row in results]
    return json.dumps(shared | {"results": results}, indent=2)


def _as_table(scores: list["Score"], text: Path | None) -> str:
    from mlxq.cli.summary import quality_text
    from mlxq.report.verdict import grade
    from mlxq.tables import aligned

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
                grade(found.kl).name,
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
    return "\n".join(lines)
