"""`mlxq report`."""

from itertools import groupby, zip_longest
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer
from typer import Argument, Option

from mlxq.cli import source_flags
from mlxq.cli.console import ConsoleListener, printable
from mlxq.errors import MlxqError
from mlxq.models.layer_names import block_number

if TYPE_CHECKING:
    from mlxq.report.record import Report


def command(
    models: Annotated[
        list[str],
        Argument(metavar="MODEL...", help="MLX folders or Hub ids. Several are compared."),
    ],
    source: Annotated[
        str | None,
        Option(
            "--source",
            metavar="SOURCE",
            help="What it was made from. Measures any MLX folder afresh.",
        ),
    ] = None,
    text: Annotated[
        Path | None, Option(metavar="FILE", help="Measure on your own text, plain or JSONL.")
    ] = None,
    as_json: Annotated[bool, Option("--json", help="Print JSON.")] = False,
    as_csv: Annotated[bool, Option("--csv", help="Print CSV, a row for each layer.")] = False,
    html: Annotated[
        Path | None, Option(metavar="FILE", help="Write a page with charts, which opens offline.")
    ] = None,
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
    """Show what each layer lost."""
    if as_json + as_csv + (html is not None) > 1:
        raise typer.BadParameter("choose one of --json, --csv and --html.")
    if models[1:] and (as_json or as_csv):
        raise typer.BadParameter("--json and --csv take one model.")
    measures = source is not None or text is not None
    described = (revision, config, tokenizer, settings, adapter, no_adapter, allow_zeros, base)
    if not measures and any(described):
        raise typer.BadParameter("the flags that describe a source need --source or --text.")
    if html is not None:
        _check_page(html)

    from mlxq.report.stored import command_of
    from mlxq.report.verdict import why_not_comparable
    from mlxq.tensors.checkpoint import SourceOptions

    changes = source_flags.parse_settings(settings)
    options = SourceOptions(
        revision, config, tokenizer, changes, adapter, base, trust_remote_code,
        no_adapter=no_adapter, allow_zeros=allow_zeros,
    )  # fmt: skip
    with ConsoleListener() as listener:
        if measures:
            from mlxq.evaluation.folder_report import measured_reports

            reports = measured_reports(models, source, options, text, listener)
        else:
            from mlxq.report.stored import stored_report

            reports = [stored_report(model, listener) for model in models]
        if caveat := why_not_comparable(reports):
            listener.warn(caveat)
    named = list(zip(models, reports, strict=True))

    if html is not None:
        from mlxq.files.staging import write_atomically
        from mlxq.report.page import report_page

        write_atomically(html, report_page(named).encode(errors="replace"))
        print(printable(f"Wrote {html}"))
    elif as_json:
        from mlxq.report.advice import advice_for
        from mlxq.report.record import report_json

        advice = advice_for(reports[0], command_of(reports[0], Path(models[0]), source))
        fields = [{"command": each.command, "bytes": each.bytes, "kl": each.kl} for each in advice]
        print(report_json(reports[0], advice=fields), end="")
    elif as_csv:
        from mlxq.report.spreadsheet import report_csv

        print(printable(report_csv(reports[0])), end="")
    else:
        _print_reports(named, source)


def _check_page(path: Path) -> None:
    """Refuse a page's path before minutes of measuring, so that no slip replaces a model's file."""
    if path.is_dir() or not path.parent.is_dir():
        cause = "it is a folder" if path.is_dir() else f"there is no folder {path.parent}"
        raise MlxqError(f"{path} cannot be written: {cause}.")
    if path.exists() and path.suffix.lower() not in (".html", ".htm"):
        raise MlxqError(f"{path} exists and is not a page. Name a file that ends in .html.")


def _print_reports(named: list[tuple[str, "Report"]], source: str | None) -> None:
    from mlxq.cli import summary
    from mlxq.report.columns import columns_of
    from mlxq.report.stored import command_of

    for model, report in named:
        facts = summary.headline_facts(report) + summary.worst_facts(report)
        if report.bits and all(layer.kl is None for layer in report.layers):
            facts.append(("Worst", "not known; --source measures each layer's share of the KL"))
        facts += summary.advice_facts(report, command_of(report, Path(model), source))
        summary.print_facts(model, facts)
    if named[1:]:
        summary.print_side_by_side(named)
        return
    for line in _layer_lines(report):
        print(printable(line))
    print()
    for column in columns_of(report):
        if column.meaning:
            print(f"{column.title:<15}{column.meaning}")


def _layer_lines(report: "Report") -> list[str]:
    """A table for each kind of tensor and shape, all with their columns in the same places."""
    from mlxq.formatting.tables import aligned
    from mlxq.report.columns import columns_of, shape_text
    from mlxq.report.kinds import kinds_of

    columns = columns_of(report)
    titles = [["block"], *(column.title.split() for column in columns)]
    header = [list(words) for words in zip_longest(*(t[::-1] for t in titles), fillvalue="")][::-1]
    tables = {}
    for kind in kinds_of(report):
        shapes = [layer.shape for layer in kind.layers]
        by_shape = sorted(kind.layers, key=lambda layer: shapes.index(layer.shape))
        for shape, layers in groupby(by_shape, shape_text):
            tables[f"{kind.pattern}  {shape}"] = [
                ["-" if (block := block_number(layer.name)) is None else str(block)]
                + [column.text(layer) for column in columns]
                for layer in layers
            ]
    rows = [row for table in tables.values() for row in (*header, *table)]
    set_out = iter(aligned(rows))
    lines = []
    for title, table in tables.items():
        lines += ["", title, *(next(set_out) for _ in (*header, *table))]
    return lines
