"""The copies that are uploaded, without the names of the user's files. The folder keeps them."""

import html
import json
import re
from typing import Any

from mlxq.hub.card_stamp import restamped
from mlxq.report.card import command_block
from mlxq.report.card_edits import COMMAND, INTRODUCTION, TITLE, front_matter, split_card
from mlxq.report.command import LOCAL_PATH, SOURCE, Command
from mlxq.report.markdown import as_text

_PATH_KEY = re.compile(r"name_or_path$|(?<!^model)_(file|path|dir|folder)$")
_TEXT_KEY = re.compile(r"token(s|s_decoder)?$|template")  # a token may look like a path
_CALIBRATION_ROW = re.compile(
    r"(?m)^(\| Calibration \| [\d,]+ tokens of )(?!mlxq's own).*?((?:, and [\d,]+ chats.*)? \|)$"
)


def redacted_settings(data: bytes) -> bytes:
    """Return a config without the paths that trainers leave in it; as it is, if it has none."""
    settings = json.loads(data)
    clean = _without_paths(settings)
    return data if json.dumps(clean) == json.dumps(settings) else _as_json(clean)


def redacted_report(data: bytes) -> bytes:
    """Return a valid report with placeholders for the user's files, and its other fields whole."""
    report = json.loads(data)
    is_local = not report["source"].get("hub_id")
    if is_local:
        report["source"]["name"] = SOURCE
    command = Command.parse(report.get("command"))
    report["command"] = command and str(command.redacted(is_local))
    for key in ("calibration", "quality"):
        if (report.get(key) or {}).get("file"):
            report[key]["file"] = "the user's text"
    return data if report == json.loads(data) else json.dumps(report).encode()


def redacted_card(card: str, repo: str) -> str:
    """Return a card in which mlxq's own lines name no file of the user's.

    A model from the user's disk, or a fine-tune, takes its name from `repo`.
    """
    said, made = INTRODUCTION.search(card), COMMAND.search(card)
    command = made and Command.parse(made["plain"] or html.unescape(made["escaped"]))
    is_local = not said or "](https://huggingface.co/" not in said["source"]
    is_tuned = bool(command and command.has("--adapter"))
    new = _CALIBRATION_ROW.sub(r"\1the user's text\2", card)
    if made:
        new = new.replace(made[0], command_block(command.redacted(is_local)) if command else "")
    if said and (is_local or is_tuned):
        source = said["source"].removeprefix("a fine-tune of ")
        title = TITLE.search(new)
        if title and title["name"].removesuffix(" fine-tune") in source:
            name = re.sub(r"-\dbit$", "", repo.rpartition("/")[2])
            new = new.replace(title[0], f"# {as_text(name)}, {title['kind']}", 1)
        source = "a model" if is_local else source
        source = f"a fine-tune of {source}" if is_tuned else source
        new = new.replace(said[0], said[0].replace(f"is {said['source']},", f"is {source},", 1))
        matter, body = split_card(new)
        if is_tuned and matter.get("base_model_relation") == "quantized":
            new = front_matter(matter | {"base_model_relation": "finetune"}) + body
    return restamped(new, card)


def _without_paths(value: Any, key: str = "") -> Any:
    if _TEXT_KEY.search(key):
        return value
    if isinstance(value, dict):
        return {k: _without_paths(v, k) for k, v in value.items() if not _names_a_file(k, v)}
    if isinstance(value, list):
        return [_without_paths(item) for item in value]
    return "" if isinstance(value, str) and LOCAL_PATH.match(value) else value


def _names_a_file(key: str, value: Any) -> bool:
    if not (isinstance(value, str) and _PATH_KEY.search(key)):
        return False
    return key.endswith(("name_or_path", "_dir")) or re.search(r"[/\\]", value) is not None


def _as_json(value: Any) -> bytes:
    return json.dumps(value, indent=2).encode()
