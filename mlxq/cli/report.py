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
        Path | None, Option(metavar="FILE", help="Measure on your own text: a file or a folder.")
    ] = None,
    layers: Annotated[bool, Option("--layers", help="Also print every layer's figures.")] = False,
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
    """Show what a model lost, where, and what to try next."""
    if layers + as_json + as_csv + (html is not None) > 1:
        raise typer.BadParameter("choose one of --layers, --json, --csv and --html.")
    if models[1:] and (layers or as_json or as_csv):
        raise typer.BadParameter("--layers, --json and --csv take one model.")
    measures = source is not None or text is not None
    described = (revision, config, tokenizer, settings, adapter, no_adapter, allow_zeros, base)
    if not measures and any(described):
        raise typer.BadParameter("the flags that describe a source need --source or --text.")
    if html is not None:
        _check_page(html)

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

        write_atomically(html, report_page(named, source).encode(errors="replace"))
        print(printable(f"Wrote {html}"))
    elif as_json:
        from mlxq.report.next_steps import next_steps
        from mlxq.report.record import report_json

        advice = next_steps(models[0], reports[0], source).advice
        fields = [{"command": each.command, "bytes": each.bytes, "kl": each.kl} for each in advice]
        print(report_json(reports[0], advice=fields), end="")
    elif as_csv:
        from mlxq.report.spreadsheet import report_csv

        print(printable(report_csv(reports[0])), end="")
    else:
        from mlxq.cli.summary import print_facts, print_side_by_side

        for model, report in named:
            print_facts(model, _facts(model, report, source))
        if named[1:]:
            print_side_by_side(named)
        if layers:
            print(printable("\n".join(_layer_lines(reports[0]))))


def _check_page(path: Path) -> None:
    """Refuse a page's path before minutes of measuring, so that no slip replaces a model's file."""
    if path.is_dir() or not path.parent.is_dir():
        cause = "it is a folder" if path.is_dir() else f"there is no folder {path.parent}"
        raise MlxqError(f"{path} cannot be written: {cause}.")
    if path.exists() and path.suffix.lower() not in (".html", ".htm"):
        raise MlxqError(f"{path} exists and is not a page. Name a file that ends in .html.")


def _facts(model: str, report: "Report", source: str | None) -> list[tuple[str, str]]:
    """Return a screen's worth: the verdict, the loss by role, and one command to try."""
    from mlxq.cli import summary
    from mlxq.report.accuracy import accuracy_lines
    from mlxq.report.next_steps import next_steps

    facts, steps = summary.headline_facts(report), next_steps(model, report, source)
    if report.answers:
        facts += summary.listed_facts("Answers", accuracy_lines(report.answers))
    facts += summary.listed_facts("By role", _role_lines(report)) + summary.worst_facts(report)
    to_try = [line for each in steps.advice[:1] for line in (each.command, f"  {each.price}")]
    if report.bits and all(layer.kl is None for layer in report.layers):
        to_try = to_try or [steps.measure, "  measures each layer's share of the KL"]
    if to_try and steps.caveat:
        to_try.append(f"  {steps.caveat}")
    more = "--layers prints every layer, and --html FILE draws a page"
    return [*facts, *summary.listed_facts("Try", to_try), ("More", more)]


def _role_lines(report: "Report") -> list[str]:
    from mlxq.formatting.sizes import format_size
    from mlxq.formatting.tables import aligned
    from mlxq.report.columns import kl_text, share_text
    from mlxq.report.roles import roles_of

    roles = roles_of(report)
    total = sum(each.kl or 0 for each in roles)
    rows = [["", "size", "bits", *(("KL", "share") if total else ())]]
    for each in roles:
        loss = ("-", "-") if each.kl is None else (kl_text(each.kl), share_text(each.kl, total))
        rows.append([each.role.name, format_size(each.bytes), each.bits, *(loss if total else ())])
    return aligned(rows, labels=1)


def _layer_lines(report: "Report") -> list[str]:
    """A table for each kind of tensor and shape, all with their columns in the same places."""
    from mlxq.formatting.tables import aligned
    from mlxq.report.columns import columns_of, shape_text
    from mlxq.report.kinds import kinds_of
    from mlxq.report.verdict import worst_first

    columns = columns_of(report)
    titles = [["block"], *(column.title.split() for column in columns)]
    header = [list(words) for words in zip_longest(*(t[::-1] for t in titles), fillvalue="")][::-1]
    tables = {}
    for kind in kinds_of(worst_first(report)):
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
    return [*lines, "", *(f"{each.title:<15}{each.meaning}" for each in columns if each.meaning)]
