"""The report that a model was published with, and the source that it names."""

import json
import math
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from mlxq.errors import MlxqError
from mlxq.files.mlx_folder import CONFIG, REPORT_FILE, WEIGHTS
from mlxq.files.paths import user_path
from mlxq.hub.download import locate
from mlxq.listener import Listener
from mlxq.quantize.formats import FLOAT_FORMATS
from mlxq.quantize.packing import GROUP_SIZES
from mlxq.report.command import Command, Flag, find_near
from mlxq.report.record import Report, read_report, why_stale
from mlxq.tensors.checkpoint import SourceOptions

READING_FLAGS = (
    "--config", "--adapter", "--tokenizer", "--base", "--set", "--no-adapter", "--allow-zeros",
)  # fmt: skip


def stored_report(model: str, listener: Listener) -> Report:
    """Return the report of a folder or a Hub id. No weights are fetched."""
    located = locate(model, None, listener, _only_the_report)
    path = located.path
    if path.name == REPORT_FILE:
        path = path.parent
    if not path.is_dir():
        raise MlxqError(f"{path} is a file. Name the model's folder.")
    report, weights = read_report(path), list(path.glob(WEIGHTS))
    if weights and not located.hub_id and (reason := why_stale(report, weights)):
        listener.warn(f"{reason} `mlxq report --source SOURCE` measures it afresh.")
    return report


def why_stale_here(model: str, report: Report) -> str | None:
    """Return why a report is not of the weights in the local folder `model`, if it is not."""
    weights = list(user_path(model.removesuffix(REPORT_FILE) or ".").glob(WEIGHTS))
    return why_stale(report, weights) if weights else None


def titles_of(models: Sequence[str]) -> list[str]:
    """Return names fit to publish: a Hub id whole, and of paths as little as tells them apart."""
    paths = [user_path(name.removesuffix(REPORT_FILE) or ".") for name in models]
    parts = [path.resolve().parts if path.exists() else (str(path),) for path in paths]
    for count in range(1, max(map(len, parts)) + 1):
        if len({each[-count:] for each in parts}) == len(set(parts)):
            break
    return ["/".join(each[-count:]) for each in parts]


def command_of(
    report: Report, folder: Path | None = None, source: str | None = None
) -> Command | None:
    """Return the command that made a model, or for another tool's the nearest of ours.

    With the model's `folder`, or its `source`, it has paths that work here.
    """
    command = Command.parse(report.command) if report.command else _nearest_command(report)
    if command is None or command.source != report.source.name:
        return None
    # Anyone can write a report, and advice is made to be pasted.
    command = command.changed(["--trust-remote-code"])
    command = command.near(folder) if folder else command
    return replace(command, source=source or command.source)


def _nearest_command(report: Report) -> Command | None:
    formats = {(layer.mode, layer.group_size) for layer in report.layers if layer.bits}
    flags: tuple[Flag, ...] = (("--bpw", f"{math.floor(100 * report.bits_per_weight) / 100:g}"),)
    if report.width in FLOAT_FORMATS:
        flags = (("--mode", report.width),)
    elif report.width and len(formats) == 1 and report.group_size in GROUP_SIZES:
        flags = (("--bits", str(report.bits)), ("--group-size", str(report.group_size)))
    if report.dtype == "float32":  # or ours would have 16-bit scales, and another size
        flags += (("--dtype", report.dtype),)
    return Command.parse(str(Command(report.source.name, flags)))


def recorded_source(
    models: Sequence[str], given: SourceOptions, listener: Listener
) -> tuple[str, SourceOptions, Report]:
    """Return the source that the models' reports name, how it was read, and one of those reports.

    What is `given` wins. The source's own code runs only if that allows it.
    """
    reports = {model: report for model in models if (report := _report_if_any(model, listener))}
    if not reports:
        raise MlxqError(f"{models[0]} has no {REPORT_FILE} to name its source. Give --source.")
    (model, report), *others = reports.items()
    for name, other in others:
        if (other.source, _reading(other)) != (report.source, _reading(report)):
            raise MlxqError(f"{model} and {name} were made from different sources. Give --source.")
    command = _reading(report)

    def located(name: str, flag: str) -> str:
        if path := find_near(name, Path(model)):
            return str(path)
        if flag in ("--adapter", "--base", "--tokenizer") and "/" in name.strip("/"):
            return name
        raise MlxqError(
            f"{model} was made from {name}, which is neither beside it nor in this directory. "
            f"Give {flag}."
        )

    def option(flag: str, own: object) -> str | None:
        names = command.values(flag)
        return str(own) if own else located(names[-1], flag) if names else None

    source = report.source.hub_id or located(report.source.name, "--source")
    config, adapter = option("--config", given.config), option("--adapter", given.adapter)
    try:
        pairs = (setting.split("=", 1) for setting in command.values("--set"))
        settings = {key: json.loads(value) for key, value in pairs}
    except (ValueError, RecursionError):
        raise MlxqError(f"The command in the {REPORT_FILE} of {model} is damaged.") from None
    options = replace(
        given,
        revision=given.revision or (report.source.revision if report.source.hub_id else None),
        config=Path(config) if config else None,
        adapter=Path(adapter) if adapter else None,
        tokenizer=option("--tokenizer", given.tokenizer),
        no_adapter=given.no_adapter or (command.has("--no-adapter") and not adapter),
        allow_zeros=given.allow_zeros or command.has("--allow-zeros"),
        base=option("--base", given.base),
        settings=settings | dict(given.settings),
    )
    return source, options, report


def _reading(report: Report) -> Command:
    """Return the flags of a report's command that say how its source was read."""
    flags = (Command.parse(report.command) or Command("")).flags
    return Command("", tuple(flag for flag in flags if flag[0] in READING_FLAGS))


def _report_if_any(model: str, listener: Listener) -> Report | None:
    path = locate(model, None, listener, _only_the_report).path
    if path.is_file():
        raise MlxqError(f"{path} is a file. Name the model's folder.")
    return read_report(path) if (path / REPORT_FILE).is_file() else None


def _only_the_report(files: list[str]) -> list[str]:
    return [name for name in files if name in (REPORT_FILE, CONFIG)]
