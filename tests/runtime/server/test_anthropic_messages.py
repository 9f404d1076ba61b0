import json

import anthropic
import pytest
from serving import CITY, anthropic_client, user

import mlxq

WEATHER = [{"name": "weather", "input_schema": CITY}]


def message(client, streams, **fields):
    messages, fields = anthropic_client(client).messages, {"model": "m", "max_tokens": 40} | fields
    if not streams:
        return messages.create(**fields)
    with messages.stream(**fields) as stream:
        return stream.get_final_message()


@pytest.mark.parametrize("streams", [False, True])
def test_a_tool_loop_with_thinking(caller, streams):
    asked, thinks = user("Is it warm"), {"type": "enabled", "budget_tokens": 1024}
    first = message(caller, streams, messages=asked, tools=WEATHER, thinking=thinks)
    thought, words, call = first.content
    assert (thought.thinking, words.text, first.stop_reason) == ("Hm", "?", "tool_use")
    assert (call.name, call.input) == ("weather", {"city": "Zürich"})
    result = {"type": "tool_result", "tool_use_id": call.id, "content": "sun"}
    chat = {"messages": [*asked, {"role": "assistant", "content": first.content}, *user([result])]}
    second = message(caller, streams, tools=WEATHER, **chat)
    assert ([block.text for block in second.content], second.stop_reason) == (["Ok<"], "end_turn")
    counted = anthropic_client(caller).messages.count_tokens(model="m", tools=WEATHER, **chat)
    assert (
        0 < second.usage.cache_read_input_tokens == counted.input_tokens - second.usage.input_tokens
    )


@pytest.mark.parametrize("streams", [False, True])
def test_system_blocks_and_the_ways_to_end(client, caller, streams):
    system = [{"type": "text", "text": text} for text in ("One.", "Two.")]
    cut = message(client, streams, messages=user("Hi"), system=system, max_tokens=9)
    text = mlxq.generate(client.model, "Hi", system_prompt="One.\n\nTwo.", max_tokens=9)
    assert (cut.content[0].text, cut.stop_reason, cut.usage.output_tokens) == (
        text,
        "max_tokens",
        9,
    )
    stopped = message(caller, streams, messages=user("Hi"), stop_sequences=["name"])
    assert (stopped.stop_reason, stopped.stop_sequence) == ("stop_sequence", "name")


def test_claude_codes_billing_line_is_left_out_and_no_more(client):
    def count(system):
        messages = anthropic_client(client).messages
        return messages.count_tokens(model="m", system=system, messages=user("Hi")).input_tokens

    texts = ("x-anthropic-billing-header: cch=1;", "Be brief.")
    blocks = [{"type": "text", "text": text} for text in texts]
    assert count(blocks) == count("\n\n".join(texts)) == count("Be brief.")


def test_a_format_and_a_forced_tool_hold(client, caller):
    schema = {"type": "object", "properties": {"a": {"const": 1}}, "required": ["a"]}
    held = {"format": {"type": "json_schema", "schema": schema}}
    (block,) = message(client, False, messages=user("Hi"), output_config=held).content
    assert json.loads(block.text) == {"a": 1}
    forced = {
        "tools": [{"name": "t", "input_schema": schema}],
        "tool_choice": {"type": "tool", "name": "t"},
    }
    (block,) = message(caller, True, messages=user("Hi"), max_tokens=60, **forced).content
    assert (block.name, block.input) == ("t", {"a": 1})


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"messages": [{"role": "tool", "content": "a"}]}, "role"),
        ({"messages": user([{"type": "document", "source": {}}])}, "neither text"),
        (
            {"messages": user([{"type": "image", "source": {"type": "url", "url": "a"}}])},
            "data: URL",
        ),
        ({"messages": user("Hi"), "tools": [{"type": "bash_20250124", "name": "bash"}]}, "custom"),
        ({"messages": user("x" * 2000)}, "prompt is too long"),
    ],
)
def test_a_bad_request_gets_400_in_anthropics_form(client, fields, cause):
    with pytest.raises(anthropic.BadRequestError, match=cause) as refused:
        message(client, False, **fields)
    assert refused.value.body["error"]["type"] == "invalid_request_error"
