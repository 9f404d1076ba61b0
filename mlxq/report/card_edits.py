"""New figures in a card that a person has edited, whose own words stay where they are."""

import re
from contextlib import suppress
from typing import Any

import yaml

from mlxq.report.verdict import GRADES

_MATTER = re.compile(r"\A\s*---[ \t]*\n(.*?)\n---[ \t]*(?:\n|\Z)", re.DOTALL)
_ROWS = r".*(?:\n\|.*)*"
_VERDICTS = "|".join(re.escape(f"**{each.name.capitalize()}.** {each.meaning}") for each in GRADES)

TITLE = re.compile(
    r"^# (?P<name>.*), (?P<kind>MLX at [\d.]+ bits per weight"
    r"|\S+ MLX(?: \([\d.]+ bits per weight\))?)",
    re.MULTILINE,
)
INTRODUCTION = re.compile(
    r"This is (?P<source>.*?), (?:converted|quantized) for \[MLX\]\(\S+\) by mlxq\."
)
COMMAND = re.compile(r"```sh\n(?P<plain>mlxq convert .*)\n```|<pre>(?P<escaped>mlxq .*)</pre>")
ANSWERS = re.compile(
    rf"(?:## Answers\n\n)?^\| Answers \| (?:Right|Unlike) {_ROWS}(?:\n\nCounted by `mlxq eval .*)?",
    re.MULTILINE,
)
# What `model_card` says of one conversion, in its order, as every release has worded it.
_FIGURES = tuple(
    re.compile(pattern, re.MULTILINE)
    for pattern in (
        r"\*\*It loses .*? plain rounding at .*?\.\*\*",
        rf"^\| At .*\| KL from the source {_ROWS}",
        r"Plain rounding is what .*? closer to the source\.",
        rf"^\| +\| +\|{_ROWS}",
        rf"(?:## Other sizes\n\n)?^\| Model \| Size {_ROWS}",
        rf"(?:## Quality\n\n)?(?:(?:{_VERDICTS})(?: It is .*? on other text\.)?"
        r"(?: That source was .*? measured here\.)?"
        r"|Not measured: .*? of each layer\.)",
        rf"^\| Against the source {_ROWS}",
        r"Both compare the two .*? of each layer\.",
        ANSWERS.pattern,
        rf"(?:## How it was made\n\n)?With mlxq \S+:\n\n(?:{COMMAND.pattern})",
    )
)
_OUR_ROW = re.compile(
    r"\| *(?:At \d|[*\[]*\d-bit|.* nats \||Plain rounding, at \d|Speed *\| *A token reads"
    r"|(?:Memory|Context length|In other programs|Towers|Layers|From the source"
    r"|Calibration|Size|Parameters|Bits per weight|Method|\*\*This model\*\*|Plain rounding"
    r"|Model|Against the source|Answers|This model|The source|Smallest Mac|[-:]*) *\|)"
)
_WIDTH_TAG = re.compile(r"\d-bit|mixed-precision|[mn][xv]fp\d")
_OUR_KEYS = ("base_model_relation", "base_model_revision", "pipeline_tag")


def with_new_figures(edited: str, new: str) -> str:
    """Return the `edited` card with the title, source and figures of the `new` one."""
    old_matter, body = split_card(edited)
    new_matter, new_body = split_card(new)
    if (title := TITLE.search(body)) and (fresh := TITLE.search(new_body)):
        said = INTRODUCTION.search(body)
        if not said or title["name"].removesuffix(" fine-tune") not in said[0]:  # the user's name
            new_body = new_body.replace(fresh[0], f"# {title['name']}, {fresh['kind']}", 1)
    place = len(body.rstrip())  # where a part goes that the edited card lacks
    for pattern in (TITLE, INTRODUCTION, *_FIGURES):
        old, found = pattern.search(body), pattern.search(new_body)
        text = found[0] if found else ""
        if old:
            text = _with_own_rows(text, old[0])
            body, place = body[: old.start()] + text + body[old.end() :], old.start() + len(text)
        elif text and not (pattern is TITLE and re.search(r"(?m)^# ", body)):
            place = (body + "\n\n").index("\n\n", place)
            body, place = f"{body[:place]}\n\n{text}{body[place:]}", place + 2 + len(text)
    matter = _merged_matter(old_matter, new_matter)
    head = edited[: len(edited) - len(split_card(edited)[1])]
    return (head if matter == old_matter else front_matter(matter)) + body


def without_figures(card: str) -> str:
    """Return a card without what it says of weights that have changed since."""
    for pattern in (TITLE, INTRODUCTION, *_FIGURES):
        card = pattern.sub("", card)
    matter, body = split_card(card)
    return front_matter(_merged_matter(matter, {})) + body if matter else card


def split_card(card: str) -> tuple[dict[str, Any], str]:
    """Return a card's front matter and its text. Front matter that cannot be read is text."""
    if found := _MATTER.match(card):
        with suppress(yaml.YAMLError, ValueError, RecursionError):
            if isinstance(matter := yaml.safe_load(found[1]), dict):
                return matter, card[found.end() :]
    return {}, card


def front_matter(matter: dict[str, Any]) -> str:
    return f"---\n{yaml.safe_dump(matter, sort_keys=False, allow_unicode=True)}---\n"


def _with_own_rows(new: str, old: str) -> str:
    """Return a new table with the rows that the user added to the old one."""
    labels = {row.split("|")[1] for row in new.splitlines() if row.startswith("|")}
    rows = (row for row in old.splitlines() if row.startswith("|") and not _OUR_ROW.match(row))
    return "\n".join([new, *(row for row in rows if row.split("|")[1] not in labels)])


def _merged_matter(old: dict[str, Any], new: dict[str, Any]) -> dict[str, Any]:
    # Only mlxq writes a revision, so a base_model without one is the user's.
    was_ours = "base_model_revision" in old
    is_other_source = bool(new) and was_ours and old.get("base_model") != new.get("base_model")
    stale = {"base_model_revision", "base_model_relation"} if was_ours else set()
    if is_other_source:
        stale |= {"base_model", "license", "license_name", "license_link"}
    merged = new | {key: value for key, value in old.items() if key not in stale}
    merged |= {key: new[key] for key in (*_OUR_KEYS, "base_model") if key in new}
    tags = old["tags"] if isinstance(old.get("tags"), list) else []
    own = [tag for tag in tags if not _WIDTH_TAG.fullmatch(str(tag))]
    if tags:
        merged["tags"] = [*new.get("tags", []), *(t for t in own if t not in new.get("tags", []))]
    return merged
