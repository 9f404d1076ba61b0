"""Multiple choice as MMLU, ARC and HellaSwag lay it out, with lm-evaluation-harness's prompts."""

import ast
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from string import ascii_uppercase as LETTERS
from typing import Any

from mlxq.errors import MlxqError
from mlxq.text.chat_layouts import given_fields, parsed_if_json

_ASKING = ("question", "question_stem", "ctx", "prompt", "input", "query", "text")
_OFFERING = ("choices", "options", "endings")
_ANSWERING = (
    "answerkey", "answer", "label", "answer_index", "target", "gold", "correct", "correct_answer",
    "groundtruth_answer",
)  # fmt: skip
_COLUMN = re.compile(r"(?:(?:option|choice)[ _]?)?([a-j])")
_QUOTED = re.compile(r"'(?:[^'\\]|\\.)*'|\"(?:[^\"\\]|\\.)*\"")
_SHOWN = 60  # characters of a value, in a message


@dataclass(frozen=True)
class MultipleChoice:
    where: str  # its place in the file
    asked: str
    prompt: str
    labels: tuple[str, ...]
    choices: tuple[str, ...]
    by_label: bool  # the prompt lists the choices and a label follows it; else a choice does
    right: int | None  # None if the file does not say

    def shown(self, choice: int) -> str:
        return f"{self.labels[choice]}. {self.choices[choice]}"


def has_choices(fields: Mapping[str, Any]) -> bool:
    """Return whether a record offers choices, as a list or in columns A, B, C and so on."""
    stem = given_fields(fields.get("question"))
    return any(key in fields for key in _OFFERING) or "choices" in stem or bool(_columns(fields))


def multiple_choice(records: Sequence[tuple[Mapping[str, Any], str]]) -> list[MultipleChoice]:
    """Return the questions of a file's records, each given with its place.

    They are read together, as only the whole file shows whether "2" is an index or a choice's text.
    """
    offers = [_offer(fields, where) for fields, where in records]
    readings = [
        _readings(fields, labels, choices, where)
        for (fields, where), (labels, choices, _) in zip(records, offers, strict=True)
    ]
    shared = [kind for kind in ("label", "index", "text") if all(kind in r for r in readings if r)]
    questions = []
    for (fields, where), (labels, choices, is_arc), found in zip(
        records, offers, readings, strict=True
    ):
        if found and shared == ["index", "text"] and found["index"] != found["text"]:
            raise MlxqError(
                f"The answer {found['index']} in {where} may be a choice's text, or its index "
                "from 0. Give the answers as letters."
            )
        right = next((found[kind] for kind in (*shared, *found) if kind in found), None)
        asked = _asked(fields, where)
        if "endings" in fields:
            prompt, choices = _hellaswag(fields, asked), tuple(map(_without_marks, choices))
        else:
            prompt = f"Question: {asked}\nAnswer:" if is_arc else _mmlu(fields, asked, choices)
        by_label = not is_arc and "endings" not in fields
        questions.append(MultipleChoice(where, asked, prompt, labels, choices, by_label, right))
    return questions


def _mmlu(fields: Mapping[str, Any], asked: str, choices: Sequence[str]) -> str:
    listing = "".join(f"\n{letter}. {text}" for letter, text in zip(LETTERS, choices, strict=False))
    subject = str(fields.get("subject", "")).replace("_", " ").strip()
    opening = f"The following are multiple choice questions (with answers) about {subject}.\n\n"
    return f"{opening if subject else ''}{asked}{listing}\nAnswer:"


def _hellaswag(fields: Mapping[str, Any], asked: str) -> str:
    if "ctx_a" in fields:
        asked = f"{fields['ctx_a']} {str(fields.get('ctx_b', '')).capitalize()}"
    topic = f"{fields['activity_label']}: " if "activity_label" in fields else ""
    return _without_marks(topic + asked)


def _without_marks(text: str) -> str:
    """Drop the marks, such as [step], of HellaSwag's passages from wikiHow."""
    return re.sub(r"\[[^\[\]\n]*\]", "", text.strip().replace(" [title]", ". ")).replace("  ", " ")


def _asked(fields: Mapping[str, Any], where: str) -> str:
    value = next((fields[key] for key in _ASKING if key in fields), None)
    value = given_fields(value).get("stem", value)
    if not isinstance(value, str):
        raise MlxqError(f'{where} has choices, and no "question" that is a text.')
    passage = fields.get("context") or fields.get("passage")
    return f"{str(passage).strip()}\n\n{value.strip()}" if passage else value.strip()


def _columns(fields: Mapping[str, Any]) -> list[Any]:
    named = {m[1].upper(): value for key, value in fields.items() if (m := _COLUMN.fullmatch(key))}
    if not named.keys() >= {"A", "B"}:
        return []
    return [named.get(letter, "") for letter in LETTERS[: LETTERS.index(max(named)) + 1]]


def _offer(fields: Mapping[str, Any], where: str) -> tuple[tuple[str, ...], tuple[str, ...], bool]:
    """Return a record's labels and choices, and whether it has them in ARC's layout."""
    fields = given_fields(fields.get("question")) | dict(fields)
    value = next((_as_list(fields[key]) for key in _OFFERING if key in fields), _columns(fields))
    if isinstance(value, list) and value and all(isinstance(each, dict) for each in value):
        value = {key: [given_fields(each).get(key) for each in value] for key in ("label", "text")}
    labels, is_arc = None, "text" in given_fields(value)
    if is_arc:
        labels, value = given_fields(value).get("label"), given_fields(value)["text"]
    elif isinstance(value, dict) and "".join(value).upper() == LETTERS[: len(value)]:
        value = list(value.values())
    if not (
        isinstance(value, list)
        and 2 <= len(value) <= len(LETTERS)
        and all(isinstance(each, str | int | float) and str(each).strip() for each in value)
    ):
        raise MlxqError(
            f"The choices in {where} must be a list of 2 to {len(LETTERS)} texts, none of them "
            f"empty, and not {str(value)[:_SHOWN]!r}."
        )
    if not (isinstance(labels, list) and len(labels) == len(value) and None not in labels):
        labels = list(LETTERS[: len(value)])
    return tuple(map(str, labels)), tuple(str(each).strip() for each in value), is_arc


def _as_list(value: Any) -> Any:
    """Read a table's cell that holds a list as JSON, or as Python or NumPy prints one."""
    value = parsed_if_json(value)
    if isinstance(value, str) and re.fullmatch(r"\[[\s,]*\]", _QUOTED.sub("", value).strip()):
        with suppress(SyntaxError, ValueError):
            return [ast.literal_eval(text) for text in _QUOTED.findall(value)]
    return value


def _readings(
    fields: Mapping[str, Any], labels: Sequence[str], choices: Sequence[str], where: str
) -> dict[str, int]:
    """Return the choice that a record's answer names, if read as a label, an index or a text."""
    value = next((fields[key] for key in _ANSWERING if key in fields), None)
    if value is None:
        return {}
    text, found = str(value).strip(), {}
    if (label := text.strip("().").upper()) in (upper := [each.upper() for each in labels]):
        found["label"] = upper.index(label)
        if label.isdecimal():  # some of ARC's own labels are 1 to 4
            return found
    if (index := re.fullmatch(r"([0-9]{1,2})(\.0*)?", text)) and int(index[1]) < len(choices):
        found["index"] = int(index[1])
    if text in choices and not (isinstance(value, int) and found):
        found["text"] = choices.index(text)
    if not found:
        raise MlxqError(
            f"The answer {text[:_SHOWN]!r} in {where} names none of its {len(choices)} choices. "
            f"Give a label from {labels[0]} to {labels[-1]}, an index from 0 to "
            f"{len(choices) - 1}, or a choice's text."
        )
    return found
