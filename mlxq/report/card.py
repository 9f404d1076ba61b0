"""The model card, README.md: where the model came from, what it lost, and how to run it."""

import html
import re
from collections import Counter
from collections.abc import Mapping
from pathlib import Path
from typing import Any
from urllib.parse import quote

import yaml

from mlxq.files.mlx_folder import CARD, REPORT_FILE
from mlxq.files.textfiles import read_text
from mlxq.formatting.sizes import format_size
from mlxq.hub.card_stamp import REPO_PLACEHOLDER, is_as_written, stamped
from mlxq.models.mlx_lm_bridge import is_in_mlx_lm
from mlxq.network.run_memory import smallest_mac
from mlxq.report.card_edits import with_new_figures
from mlxq.report.command import Command
from mlxq.report.markdown import TITLES, as_text, model_cells, one_line, table
from mlxq.report.record import Report, Score
from mlxq.report.verdict import against_plain, grade, kind_title, overall_grade
from mlxq.tensors.checkpoint import Origin

_LINK = re.compile(r"https?://[\w./%#?=&:~+-]+|\w[\w.-]*", re.ASCII)
_TAG = re.compile(r"\w[\w .+-]{0,99}", re.ASCII)
_STOCK_EXAMPLE = f"""from mlx_lm import generate, load

model, tokenizer = load("{REPO_PLACEHOLDER}")
prompt = "Hello"
if tokenizer.has_chat_template:
    messages = [{{"role": "user", "content": prompt}}]
    prompt = tokenizer.apply_chat_template(messages, add_generation_prompt=True)
print(generate(model, tokenizer, prompt))"""
_OWN_EXAMPLE = f"""import mlxq

print(mlxq.generate(mlxq.load("{REPO_PLACEHOLDER}"), "Hello"))"""


def model_card(
    report: Report,
    origin: Origin,
    config: Mapping[str, Any],
    family: Mapping[str, Report] | None = None,
) -> str:
    """`family` has the reports of the folders that were written together, by their names."""
    matter = yaml.safe_dump(_front_matter(report, origin), sort_keys=False)
    sections = [
        f"---\n{matter}---",
        _introduction(report, origin),
        _lead(report),
        _table(report),
        _family(report, family or {}),
        _quality(report),
        _usage(config, sees=report.vision_parameters > 0),
        _provenance(report, origin),
    ]
    return stamped("\n\n".join(section for section in sections if section))


def draft_head_card(origin: Origin) -> str:
    stated = {"library_name": "mlx", "tags": ["mlx", "mlxq"], "base_model": origin.hub_id}
    matter = {key: value for key, value in (stated | _inherited(origin.card_data)).items() if value}
    source = as_text(origin.name) if origin.hub_id else "a model"
    return stamped(
        f"---\n{yaml.safe_dump(matter, sort_keys=False)}---\n\n"
        f"The multi-token prediction head of {source}, converted by mlxq. It is no "
        "model by itself: give it to mlx-vlm as `--draft-model`, beside a conversion of that model."
    )


def pipeline_tag(sees: bool) -> str:
    return "image-text-to-text" if sees else "text-generation"


def edited_card(folder: Path) -> str | None:
    """Return the folder's card if a person wrote or changed it; else None."""
    path = folder / CARD
    if not path.is_file():
        return None
    card = read_text(path)
    return None if is_as_written(card) or _is_stub(card) else card


def renewed_card(card: str, folder: Path) -> bytes:
    """Return the card that replaces `folder`'s, with any words that the user added to that."""
    edited = edited_card(folder)
    return (card if edited is None else with_new_figures(edited, card)).encode()


def _is_stub(card: str) -> bool:
    """Return whether a card is empty, or only the front matter that mlx-lm's convert leaves."""
    matter, _, text = card.strip().rpartition("---")
    return not text and (not matter or (matter.count("---") == 1 and "library_name: mlx" in matter))


def _front_matter(report: Report, origin: Origin) -> dict[str, Any]:
    quantized = report.bits is not None
    matter: dict[str, Any] = {
        "library_name": "mlx",
        "pipeline_tag": pipeline_tag(sees=report.vision_parameters > 0),
        "tags": ["mlx", "mlxq", *([report.width or "mixed-precision"] if quantized else [])],
    }
    if origin.hub_id:  # the Hub refuses a base_model that is not one of its ids
        matter["base_model"] = origin.hub_id
        relation = "quantized" if quantized else None
        matter["base_model_relation"] = "finetune" if _is_fine_tune(report) else relation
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
    source = as_text(origin.name)
    if origin.hub_id:
        source = f"[{source}](https://huggingface.co/{origin.hub_id})"
    if origin.revision:
        source += f" at revision {as_text(origin.revision[:12])}"
    bits = f"{report.bits_per_weight:.2f} bits per weight"
    kind = f"{as_text(report.width)} MLX ({bits})" if report.width else f"MLX at {bits}"
    if report.bits is None:
        kind = f"{as_text(report.dtype)} MLX"
    done = "converted" if report.bits is None else "quantized"
    name = as_text(origin.name.rpartition("/")[2])
    if _is_fine_tune(report):
        name, source = f"{name} fine-tune", f"a fine-tune of {source}"
    return (
        f"# {name}, {kind}\n\n"
        f"This is {source}, {done} for [MLX](https://github.com/ml-explore/mlx) by mlxq. "
        "The source's licence and limits apply."
    )


def _lead(report: Report) -> str:
    quality = report.quality
    if quality is None or quality.plain_top1 is None or not (compared := against_plain(quality)):
        return ""
    other = report.other_plain_bytes and format_size(report.other_plain_bytes)
    rows = [
        ["**This model**", f"**{quality.kl:.4f}**", f"**{quality.top1:.1%}**"],
        [
            f"Plain rounding{f', at {other}' if other else ''}",
            f"{quality.plain_kl:.4f}",
            f"{quality.plain_top1:.1%}",
        ],
    ]
    titles = [f"At {format_size(report.bytes_after)}", "KL from the source", "Same next token"]
    word = "as" if compared.endswith("much") else "than"
    return (
        f"**It loses {compared} {word} plain rounding at {other or 'the same size'}.**\n\n"
        f"{table(titles, rows)}\n\n"
        "Plain rounding is what `mlx_lm.convert -q` does. "
        "Both are measured on the same text, and a lower KL is closer to the source."
    )


def _family(report: Report, family: Mapping[str, Report]) -> str:
    if len(family) < 2:
        return ""
    rows = []
    for name, each in family.items():
        width = name.rpartition("-")[2].replace("bit", "-bit")
        label = f"**{width}** (this one)" if each is report else f"[{width}](../{quote(name)})"
        rows.append([label, *model_cells(each.bytes_after, each.bits_per_weight, each.quality)])
    return f"## Other sizes\n\n{table(['Model', *TITLES], rows)}"


def _table(report: Report) -> str:
    rows = {
        "Size": f"{format_size(report.bytes_after)}, from {format_size(report.bytes_before)}",
        "Parameters": f"{report.parameters:,}",
        "Bits per weight": f"{report.bits_per_weight:.2f}",
        "Method": as_text(report.recipe),
    }
    if cache := report.cache:
        rows["Memory"] = (
            f"About {format_size(report.bytes_after + cache.bytes)} for the weights and "
            f"{cache.tokens:,} tokens of context. A Mac's GPU may use about "
            "two thirds of its memory"
        )
    if macs := _macs(report):
        rows["Smallest Mac"] = macs
    if report.context_length:
        rows["Context length"] = f"{report.context_length:,} tokens"
    if report.stock_caveat:
        rows["In other programs"] = as_text(report.stock_caveat)
    if report.vision_parameters:
        towers = f"{report.vision_parameters:,} more parameters, {format_size(report.vision_bytes)}"
        rows["Towers"] = f"{towers}, not counted in the parameters and bits above"
    widths = Counter(layer.bits for layer in report.layers)
    if len(widths) > 1:
        rows["Layers"] = ", ".join(
            f"{count} at {bits} bits" if bits else f"{count} left float"
            for bits, count in widths.most_common()
        )
    if report.read_text:
        rows["Speed"] = report.read_text.capitalize()
    if report.carried:
        rows["From the source"] = f"Its own quantized codes, in {as_text(report.carried)}"
    if calibration := report.calibration:
        text = "the user's text" if calibration.file else "mlxq's own mixed text"
        rows["Calibration"] = f"{calibration.tokens:,} tokens of {text}"
        if calibration.pictures:
            rows["Calibration"] += f", and {calibration.pictures:,} chats about pictures"
    return table(["", ""], list(rows.items()))


def _macs(report: Report) -> str:
    """Return each Mac that holds a longer context than a smaller one does, with that context."""
    longest = {smallest_mac(report.bytes_after + c.bytes): c.tokens for c in report.cache_sizes}
    return "; ".join(f"{mac} GB for up to {n:,} tokens" for mac, n in longest.items() if mac)


def _quality(report: Report) -> str:
    if report.bits is None:
        return ""
    layers = f"`{REPORT_FILE}` has the error of each layer."
    if (quality := report.quality) is None:
        return f"## Quality\n\nNot measured: `mlxq eval` scores it against its source. {layers}"
    verdict, own = overall_grade(report) or grade(quality), report.own_quality
    scores: dict[str, Score | None] = {"All the text": quality}
    scores |= {as_text(kind_title(kind)): score for kind, score in quality.kinds.items()}
    scores[f"Its calibration text{', as fitted' if own and own.is_fitted else ', held out'}"] = own
    scores["Answers about pictures"] = report.picture_quality
    rows = [
        [
            name,
            f"{each.kl:.4f} ± {each.kl_standard_error:.4f} nats",
            f"{each.top1:.1%}",
            f"{each.tokens:,}",
        ]
        for name, each in scores.items()
        if each
    ]
    sees = report.picture_quality is not None
    material = "mixed text and drawn pictures that come" if sees else "mixed text that comes"
    titles = ["Against the source", "Mean KL divergence", "Top-1 agreement", "Tokens"]
    meaning = verdict.meaning
    if own:
        meaning += (
            f" It is {grade(own).name} on its own text, and {grade(quality).name} on other text."
        )
    if report.carried:
        meaning += " That source was itself quantized, and what it had lost is not measured here."
    return (
        f"## Quality\n\n**{verdict.name.capitalize()}.** {meaning}\n\n"
        f"{table(titles, rows)}\n\n"
        f"Both compare the two models' predictions of each next token, on {material} with "
        f"mlxq and that calibration did not see. The ± is one standard error. Each kind of "
        f"text is a passage or two; `mlxq eval` scores more. {layers}"
    )


def _usage(config: Mapping[str, Any], sees: bool) -> str:
    text, picture = '--prompt "Hello"', '--image picture.jpg --prompt "Describe this picture."'
    commands = {"mlxq": f"mlxq generate {REPO_PLACEHOLDER} {picture if sees else text}"}
    if sees:
        commands["mlx-vlm"] = f"mlx_vlm.generate --model {REPO_PLACEHOLDER} {picture}"
    stock = f"mlx_lm.generate --model {REPO_PLACEHOLDER} {text}"
    if model_file := config.get("model_file"):
        commands[f"mlx-lm, which runs this repo's {as_text(model_file)}"] = (
            f"{stock} --trust-remote-code"
        )
    elif is_in_mlx_lm(config.get("model_type")):
        commands["mlx-lm, for text" if sees else "mlx-lm"] = stock
    ways = (f"With {tool}:\n\n```sh\n{command}\n```" for tool, command in commands.items())
    is_stock = is_in_mlx_lm(config.get("model_type")) and not model_file
    example = f"From Python:\n\n```python\n{_STOCK_EXAMPLE if is_stock else _OWN_EXAMPLE}\n```"
    return "\n\n".join(["## Run it", *ways, example])


def _is_fine_tune(report: Report) -> bool:
    command = Command.parse(report.command)
    return command is not None and command.has("--adapter")


def _provenance(report: Report, origin: Origin) -> str:
    if (command := Command.parse(report.command)) is None:
        return ""
    block = command_block(command.redacted(has_local_source=not origin.hub_id))
    return f"## How it was made\n\nWith mlxq {as_text(report.mlxq_version)}:\n\n{block}"


def command_block(command: Command) -> str:
    line = one_line(str(command))
    if re.search(r"[<`]", line):  # could end a fence, or be a tag to a careless renderer
        return f"<pre>{html.escape(line)}</pre>"
    return f"```sh\n{line}\n```"
