"""The model card, README.md: where the model came from, what it lost, and how to run it."""

import html
import re
from collections import Counter
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import yaml

from mlxq.converters.checkpoint import Origin
from mlxq.errors import MlxqError
from mlxq.files.mlx_folder import CARD, REPORT_FILE
from mlxq.files.textfiles import decode_text, read_bytes
from mlxq.hub.card_stamp import REPO_PLACEHOLDER, is_as_written, stamped
from mlxq.models.mlx_lm_bridge import is_in_mlx_lm
from mlxq.report.record import Report
from mlxq.report.verdict import grade
from mlxq.sizes import format_size

_LINK = re.compile(r"https?://[\w./%#?=&:~+-]+|\w[\w.-]*", re.ASCII)
_TAG = re.compile(r"\w[\w .+-]{0,99}", re.ASCII)


def model_card(report: Report, origin: Origin, config: Mapping[str, Any]) -> str:
    matter = yaml.safe_dump(_front_matter(report, origin), sort_keys=False)
    sections = [
        f"---\n{matter}---",
        _introduction(report, origin),
        _table(report),
        _quality(report),
        _usage(config, sees=report.vision_parameters > 0),
        _provenance(report),
    ]
    return stamped("\n\n".join(section for section in sections if section))


def draft_head_card(origin: Origin) -> str:
    stated = {"library_name": "mlx", "tags": ["mlx", "mlxq"], "base_model": origin.hub_id}
    matter = {key: value for key, value in (stated | _inherited(origin.card_data)).items() if value}
    return stamped(
        f"---\n{yaml.safe_dump(matter, sort_keys=False)}---\n\n"
        f"The multi-token prediction head of {_text(origin.name)}, converted by mlxq. It is no "
        "model by itself: give it to mlx-vlm as `--draft-model`, beside a conversion of that model."
    )


def pipeline_tag(sees: bool) -> str:
    return "image-text-to-text" if sees else "text-generation"


def edited_card(folder: Path) -> bytes | None:
    """The folder's card, byte for byte, if a person wrote or changed it; else None."""
    path = folder / CARD
    if not path.is_file():
        return None
    data = read_bytes(path)
    try:
        card = decode_text(data, path)
    except MlxqError:  # mlxq writes UTF-8, so an editor saved this
        return data
    return None if is_as_written(card) or _is_stub(card) else data


def _is_stub(card: str) -> bool:
    """Return whether a card is empty, or only the front matter that mlx-lm's convert leaves."""
    matter, _, text = card.strip().rpartition("---")
    return not text and (not matter or (matter.count("---") == 1 and "library_name: mlx" in matter))


def _front_matter(report: Report, origin: Origin) -> dict[str, Any]:
    quantized = report.bits is not None
    matter: dict[str, Any] = {
        "library_name": "mlx",
        "pipeline_tag": pipeline_tag(sees=report.vision_parameters > 0),
        "tags": ["mlx", "mlxq", *([f"{report.bits}-bit"] if quantized else [])],
    }
    if origin.hub_id:  # the Hub refuses a base_model that is not one of its ids
        matter["base_model"] = origin.hub_id
        matter["base_model_relation"] = "quantized" if quantized else None
        matter["base_model_revision"] = origin.revision
    matter |= _inherited(origin.card_data)
    return {key: value for key, value in matter.items() if value}


def _inherited(source: Mapping[str, Any]) -> dict[str, Any]:
    """The source's licence and language, where they have a form that the Hub takes."""
    licences = [name.lower() for name in _matching(source.get("license"), _TAG)]
    return {
        "license": licences[0] if len(licences) == 1 else licences,
        "license_name": next(iter(_matching(source.get("license_name"), _TAG)), None),
        "license_link": next(iter(_matching(source.get("license_link"), _LINK)), None),
        "language": _matching(source.get("language"), _TAG),
    }


def _matching(value: Any, pattern: re.Pattern[str]) -> list[str]:
    values = value if isinstance(value, list) else [value]
    if len(values) > 1:
        values = ["no" if item is False else item for item in values]  # YAML's reading of Norwegian
    return [item for item in values if isinstance(item, str) and pattern.fullmatch(item)]


def _introduction(report: Report, origin: Origin) -> str:
    source = _text(origin.name)
    if origin.hub_id:
        source = f"[{source}](https://huggingface.co/{origin.hub_id})"
    if origin.revision:
        source += f" at revision {_text(origin.revision[:12])}"
    kind = _text(report.dtype) if report.bits is None else f"{report.bits}-bit"
    done = "converted" if report.bits is None else "quantized"
    return (
        f"# {_text(origin.name.rpartition('/')[2])}, {kind} MLX\n\n"
        f"This is {source}, {done} for [MLX](https://github.com/ml-explore/mlx) by mlxq. "
        "The source's licence and limits apply."
    )


def _table(report: Report) -> str:
    rows = {
        "Size": f"{format_size(report.bytes_after)}, from {format_size(report.bytes_before)}",
        "Parameters": f"{report.parameters:,}",
        "Bits per weight": f"{report.bits_per_weight:.2f}",
        "Method": _text(report.recipe),
    }
    if report.vision_parameters:
        towers = f"{report.vision_parameters:,} more parameters, {format_size(report.vision_bytes)}"
        rows["Towers"] = f"{towers}, not counted in the parameters and bits above"
    widths = Counter(layer.bits for layer in report.layers)
    if len(widths) > 1:
        rows["Layers"] = ", ".join(
            f"{count} at {bits} bits" if bits else f"{count} left float"
            for bits, count in widths.most_common()
        )
    if report.carried:
        rows["From the source"] = f"Its own quantized codes, in {_text(report.carried)}"
    if calibration := report.calibration:
        text = _text(Path(calibration.file).name) if calibration.file else "mlxq's own mixed text"
        rows["Calibration"] = f"{calibration.tokens:,} tokens of {text}"
        if calibration.pictures:
            rows["Calibration"] += f", and {calibration.pictures:,} chats about pictures"
    return "\n".join(["| | |", "|---|---|", *(f"| {name} | {row} |" for name, row in rows.items())])


def _quality(report: Report) -> str:
    if report.bits is None:
        return ""
    layers = f"`{REPORT_FILE}` has the error of each layer."
    if (quality := report.quality) is None:
        return f"## Quality\n\nNot measured: `mlxq eval` scores it against its source. {layers}"
    verdict = grade(quality.kl)
    scores = {"Text": quality, "Answers about pictures": report.picture_quality}
    rows = [
        f"| {name} | {score.kl:.4f} ± {score.kl_standard_error:.4f} nats | {score.top1:.1%} "
        f"| {score.tokens:,} |"
        for name, score in scores.items()
        if score
    ]
    material = "mixed text and drawn pictures that come" if rows[1:] else "mixed text that comes"
    meaning = verdict.meaning
    if report.carried:
        meaning += " That source was itself quantized, and what it had lost is not measured here."
    return (
        f"## Quality\n\n**{verdict.name.capitalize()}.** {meaning}\n\n"
        "| Against the source | Mean KL divergence | Top-1 agreement | Tokens |\n"
        "|---|---|---|---|\n"
        + "\n".join(rows)
        + f"\n\nBoth compare the two models' predictions of each next token, on {material} with "
        f"mlxq and that calibration did not see. The ± is one standard error. {layers}"
    )


def _usage(config: Mapping[str, Any], sees: bool) -> str:
    text, picture = '--prompt "Hello"', '--image picture.jpg --prompt "Describe this picture."'
    commands = {"mlxq": f"mlxq generate {REPO_PLACEHOLDER} {picture if sees else text}"}
    if sees:
        commands["mlx-vlm"] = f"mlx_vlm.generate --model {REPO_PLACEHOLDER} {picture}"
    stock = f"mlx_lm.generate --model {REPO_PLACEHOLDER} {text}"
    if model_file := config.get("model_file"):
        commands[f"mlx-lm, which runs this repo's {_text(model_file)}"] = (
            f"{stock} --trust-remote-code"
        )
    elif is_in_mlx_lm(config.get("model_type")):
        commands["mlx-lm, for text" if sees else "mlx-lm"] = stock
    ways = (f"With {tool}:\n\n```sh\n{command}\n```" for tool, command in commands.items())
    return "\n\n".join(["## Run it", *ways])


def _provenance(report: Report) -> str:
    if not report.command:
        return ""
    command = _one_line(report.command)
    if re.search(r"[<`]", command):  # could end a fence, or be a tag to a careless renderer
        block = f"<pre>{html.escape(command)}</pre>"
    else:
        block = f"```sh\n{command}\n```"
    return f"## How it was made\n\nWith mlxq {_text(report.mlxq_version)}:\n\n{block}"


def _text(name: str) -> str:
    """`name` such that Markdown and HTML show it as it is."""
    markup = r"[&<>\\`*\[\]|#~$!:@]|(?<![^\W_])_|_(?![^\W_])"
    return re.sub(markup, lambda match: f"&#{ord(match[0])};", _one_line(name))


def _one_line(text: str) -> str:
    return "".join(character if character.isprintable() else " " for character in text)
