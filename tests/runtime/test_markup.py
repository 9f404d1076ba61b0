"""Reasoning and calls. The right reading is the message that the template wrote as that text."""

import functools
import json
import random

import jsonschema
import numpy as np
import pytest
from family_templates import END, GRANITE, TEMPLATES, template, tokenizer_of

from mlxq.errors import MlxqError
from mlxq.runtime.markup.constraint import Constraints
from mlxq.runtime.markup.detection import Markup
from mlxq.runtime.markup.events import Answer, Arguments, Reasoning, Text
from mlxq.runtime.markup.grammar import Shape
from mlxq.runtime.markup.reader import Stage
from mlxq.runtime.text_stream import Detokenizer

STRING, HELLO = {"type": "string"}, {"role": "user", "content": "Hello"}
PROPERTIES = {
    "text": STRING,
    "post-code": {"type": ["string", "null"]},
    "days": {"anyOf": [{"type": "integer"}, {"type": "null"}]},
    "metric": {"type": ["boolean", "null"]},
    "either": {"type": ["number", "string"]},
    "mode": {"$ref": "#/$defs/Mode"},
    "rows": {"type": "array", "items": {"properties": {"a": STRING, "b": {"type": "number"}}}},
}
PARAMETERS = {
    "type": "object",
    "properties": PROPERTIES,
    "$defs": {"Mode": {"enum": ["1", "None"]}},
}
NAME = "maps:weather.now"
TOOLS = [
    {"type": "function", "function": {"name": NAME, "parameters": PARAMETERS}},
    {"type": "function", "function": {"name": "stop"}},
]
HARD_ARGUMENTS = [
    {"post-code": "10115", "days": 5, "metric": False, "mode": "1"},
    {"post-code": None, "days": None, "mode": "None", "text": "null"},
    {"text": '\n  two "lines" \\d\t😀\n\n', "rows": [{"a": "7", "b": -1.5}, {"a": "x,y}"}]},
    {"text": "a</parameter>\n</function> </arg_value> </tool_call> </think> </invoke>b", "days": 1},
    {"text": "", "either": "1.50"},
    {"either": 15, "unlisted": "1,2"},
]
FAMILY = pytest.mark.parametrize("family", TEMPLATES)


@functools.cache
def markup_of(family):
    tokenizer = tokenizer_of(TEMPLATES.get(family, family))
    return tokenizer, Markup(tokenizer)


def written(family, content="", reasoning="Hm, so.", calls=()):
    """The text that the template writes for an answer, as the model would."""
    tokenizer, markup = markup_of(family)
    made = [{"id": "call_1", "function": {"name": n, "arguments": a}} for n, a in calls]
    answer = {"role": "assistant", "content": content, "reasoning_content": reasoning}
    chat = markup.history([HELLO, answer | {"tool_calls": made}])
    prompt = tokenizer.render_chat([HELLO], TOOLS, True)
    return tokenizer.render_chat(chat, TOOLS).removeprefix(prompt).removesuffix(END)


def events_of(family, text, is_complete=True, stage=Stage.FRESH):
    """The events of each token in turn. In a list of texts, a mark that is cut in two is spelt."""
    tokenizer, markup = markup_of(family)
    pieces = [text] if isinstance(text, str) else text
    tokens = [token for piece in pieces for token in tokenizer.encode(piece)]
    reader, detokenizer = markup.reader((), stage, TOOLS), Detokenizer(tokenizer)
    events = [reader.add(token, detokenizer.add(token)) for token in tokens]
    return [*events, reader.finish(detokenizer.finish(), is_complete)]


def read(*given, **named):
    answer = Answer()
    for events in events_of(*given, **named):
        for event in events:
            answer.add(event)
    calls = [(call.name, json.loads(arguments)) for call, arguments in answer.calls]
    # As JSON, since False == 0 in Python.
    return answer.joined(Reasoning), answer.joined(Text), json.dumps(calls)


@FAMILY
def test_an_answer_is_read_as_the_template_wrote_it(family):
    assert read(family, written(family, "Four  \n")) == ("Hm, so.", "Four  \n", "[]")
    assert read(family, written(family, " {Four}", "")) == ("", " {Four}", "[]")
    for arguments in HARD_ARGUMENTS:
        calls = [(NAME, arguments), ("stop", {})][: 1 if family == "llama_3" else 2]
        assert read(family, written(family, calls=calls)) == ("Hm, so.", "", json.dumps(calls))


@FAMILY
def test_arguments_stream_as_they_are_written(family):
    events = events_of(family, written(family, calls=[(NAME, {"text": "word " * 20})]))
    assert sum(any(isinstance(each, Arguments) for each in step) for step in events) > 80


@FAMILY
def test_a_call_that_is_cut_anywhere_is_whole_or_comes_as_text(family):
    tokenizer, _ = markup_of(family)
    calls = [(NAME, {"days": 12, "text": "abc"})]
    tokens = tokenizer.encode(written(family, reasoning="", calls=calls))
    for length in range(1, len(tokens)):
        _, words, found = read(family, text := tokenizer.decode(tokens[:length]), is_complete=False)
        kept = text.partition("<|channel|>commentary json<|message|>")[0]
        assert found == json.dumps(calls) or (found == "[]" and words in (text, kept))


@pytest.mark.parametrize(
    ("text", "reasoning", "words"),
    [
        (
            ["<think>No <tool_call> is needed.\n</think>\n\nFour."],
            "No <tool_call> is needed.",
            "Four.",
        ),
        (["<think>a</thi", "nk>b</think>Use <tool", "_call>."], "a</think>b", "Use <tool_call>."),
        (["<thi", "nk>Four"], "", "<think>Four"),
        (["The tag <think> opens it."], "", "The tag <think> opens it."),
        (["Use <tool_call> for it."], "", "Use <tool_call> for it."),
    ],
)
def test_a_mark_that_is_spoken_of_is_text(text, reasoning, words):
    assert read("qwen_xml", text) == (reasoning, words, "[]")


def test_a_call_in_reasoning_that_never_ends_is_made():
    call = written("qwen_xml", reasoning="", calls=[("stop", {})])
    assert read("qwen_xml", f"Hm\n{call}", stage=Stage.REASONING) == ("Hm", "", '[["stop", {}]]')


@pytest.mark.parametrize("family", ["qwen_xml", "glm", "minimax_2", "deepseek_4", "qwen_json"])
def test_a_file_may_show_a_whole_call(family):
    shown = written(family, reasoning="", calls=[(NAME, {"days": 1, "mode": "1"})])
    for text in (shown, "Start with <parameter=a> or <arg_key>a</arg_key><arg_value>."):
        calls = [(NAME, {"text": text, "days": 2})]
        assert read(family, written(family, calls=calls))[2] == json.dumps(calls)


@pytest.mark.parametrize(
    "body",
    [
        '{"arguments": {"days": 1}, "name": "stop"}',
        '{"name": "stop", "arguments": "{\\"days\\": 1}"}',
        "{'name': 'stop', 'parameters': {'days': 1,}}",
        '{"name": "stop", "arguments": {"days": 1}',
    ],
)
def test_a_call_that_strays_from_its_form_is_read(body):
    assert read("qwen_json", f"So.\n<tool_call>{body}") == ("", "So.", '[["stop", {"days": 1}]]')


def test_json_that_names_no_tool_is_llamas_answer():
    for text in ('{"name": "Ada", "parameters": {}}', '{"name": "stop"}'):
        assert read("llama_3", text) == ("", text, "[]")


def test_calls_that_the_template_leaves_out_are_read_and_written():
    text = written(GRANITE, calls=[(NAME, {"days": 2})]).partition("assistant ")[2]
    assert text == '<|tool_call|>[{"name": "maps:weather.now", "arguments": {"days": 2}}]'
    for spelt in (text, text.replace("|", ""), text.removeprefix("<|tool_call|>")):
        assert read(GRANITE, spelt) == ("", "", json.dumps([(NAME, {"days": 2})]))


def test_an_unknown_form_is_read_only_by_the_tokenizers_own_response_template():
    unknown = template("RUN {{ f.name }} WITH {{ f.arguments | tojson }} OVER")
    assert Markup(tokenizer_of(unknown)).calls is None
    call = {"function": {"name": "{name}", "arguments": "{content}"}}
    calls = {"open_pattern": r"RUN (?P<name>\S+) WITH", "close": "OVER", "content": "json"}
    markup_of(unknown)[0].backend.response_template = {
        "start_anchor": "<|turn|>",
        "fields": {"tool_calls": calls | {"repeats": True, "transform": call}, "content": {}},
    }
    assert read(unknown, 'So RUN stop WITH {"a": 1} OVER') == ("", "So ", '[["stop", {"a": 1}]]')
    for text in ('So RUN stop WITH {"a" 1} OVER and on', 'So RUN stop WITH {"a'):
        assert read(unknown, text) == ("", text, "[]")
    cut = events_of(unknown, "So RUN stop WITH {", is_complete=False)
    assert "".join(event.text for events in cut for event in events) == "So RUN stop WITH {"


def test_turns_are_put_as_a_strict_template_takes_them():
    roles = ["system", "system", "user", "assistant", "system", "user"]
    chat = [{"role": role, "content": str(n)} for n, role in enumerate(roles)]
    strict = (
        "{% for m in messages %}{{ m.content }}"
        "{{ raise_exception('Late') if m.role == 'system' and not loop.first }}"
        "{{ raise_exception('Twice') if not loop.first and m.role == loop.previtem.role }}"
        "{% endfor %}"
    )

    def turns(family):
        return [(turn["role"][0], turn["content"]) for turn in markup_of(family)[1].history(chat)]

    start = [("s", "0\n\n1"), ("u", "2"), ("a", "3")]
    assert turns(strict) == [*start, ("u", "4\n\n5")]
    assert turns("qwen_json") == [*start, ("s", "4"), ("u", "5")]


BOUNDED = {
    "type": "object",
    "properties": {
        "note": {"type": "string", "maxLength": 4},
        "code": {"type": "string", "pattern": "^[A-Z]{2}$"},
        "days": {"type": "integer", "minimum": 1, "maximum": 9},
        "unit": {"$ref": "#/$defs/Unit"},
        "flags": {"type": "array", "items": {"type": "boolean"}, "maxItems": 2},
    },
    "required": ["code", "unit"],
    "$defs": {"Unit": {"enum": ["C", "F"]}},
}


def wander(family, shape, seed, start=""):
    """What a model that picks any allowed token writes after `start`."""
    (tokenizer, markup), chance = markup_of(family), random.Random(seed)
    constraint = Constraints(tokenizer, markup, len(tokenizer)).compile(shape, Stage.FRESH)
    tokens, script = [], tokenizer.encode(start)
    openers = tokenizer.encode(markup.reasoning.opening)[:1] * (family != "gpt_oss")
    while not tokens or tokens[-1] not in tokenizer.stop_ids:
        allowed = np.flatnonzero(constraint.allowed()[: len(tokenizer)]).tolist()
        choices = [token for token in allowed if token not in openers] or allowed
        tokens.append(script.pop(0) if script else chance.choice(choices))
        assert tokens[-1] in allowed and len(tokens) < 3000
        constraint.advance(tokens[-1])
    return tokenizer.decode(tokens[:-1])


@FAMILY
def test_a_schema_or_a_tool_is_forced_after_reasoning(family):
    thought = written(family, "@").partition("@")[0].removesuffix("<|channel|>final<|message|>")
    tool = {"name": "set", "parameters": BOUNDED, "strict": True}
    reasoning, words, calls = read(family, wander(family, Shape(BOUNDED), 0, thought))
    jsonschema.validate(json.loads(words), BOUNDED)
    assert (reasoning, calls) == ("Hm, so.", "[]")
    for seed in range(3):
        text = wander(family, Shape(None, [tool], is_single=seed == 0), seed, thought)
        tokenizer, markup = markup_of(family)
        reader = markup.reader((), Stage.FRESH, [{"function": tool}])
        answer = markup.read_whole(reader, tokenizer.encode(text))
        assert answer.calls and not answer.joined(Text) and (seed or len(answer.calls) == 1)
        for call, arguments in answer.calls:
            jsonschema.validate(json.loads(arguments), BOUNDED)
            assert call.name == "set"


@pytest.mark.parametrize("family", ["qwen_xml", "gpt_oss", "gemma_4", "mistral_named"])
def test_a_strict_tool_may_be_called_or_not(family):
    tool = {"name": "set", "parameters": BOUNDED, "strict": True}
    (tokenizer, markup), shape = markup_of(family), Shape(None, [tool], allows_text=True)

    def is_allowed(text):
        constraint = Constraints(tokenizer, markup, len(tokenizer)).compile(shape, Stage.FRESH)
        steps = tokenizer.encode(text + END)
        return all(constraint.allowed()[token] and not constraint.advance(token) for token in steps)

    assert is_allowed(written(family, "Four."))
    assert is_allowed(written(family, calls=[("set", {"code": "AB", "unit": "C"})]))
    assert not is_allowed(written(family, calls=[("set", {"code": "AB", "unit": "K"})]))


@pytest.mark.parametrize(
    ("schema", "cause"),
    [
        ({"type": "text"}, "cannot be compiled"),
        ({"$ref": "https://127.0.0.1/schema.json"}, "cannot be compiled"),
        ({"type": "array", "uniqueItems": True}, "uniqueItems"),
        ({"type": "integer", "minimum": 2, "maximum": 1}, "cannot be compiled"),
        ({"properties": dict.fromkeys(map(str, range(7000)), True)}, "1,000 parts"),
        ({"enum": [str(n) for n in range(50_000)]}, "over the limit"),
    ],
)
def test_a_schema_that_cannot_be_held_is_refused(schema, cause):
    with pytest.raises(MlxqError, match=cause):
        wander("qwen_json", Shape(schema), 0)


def test_an_answer_ends_where_it_hands_over_to_a_tool_and_not_with_its_reasoning():
    kimi = "{% for m in messages %}<|open|>think<|sep|>{{ m.content }}<|close|>{% endfor %}<|call|>"
    tokenizer, markup = markup_of(kimi)
    assert {tokenizer.decode([token]) for token in markup.end_ids} == {END, "<|call|>"}
