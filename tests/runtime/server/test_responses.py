import json
from typing import Literal

import openai
import pydantic
import pytest
from serving import TOOLS, user

import mlxq
from mlxq import limits

WEATHER = [{"type": "function", **TOOLS[0]["function"], "strict": False}]
THINKS = {"extra_body": {"chat_template_kwargs": {"enable_thinking": True}}}


def respond(client, streams, **fields):
    if not streams:
        return client.responses.create(model="m", **fields)
    with client.responses.stream(model="m", **fields) as stream:
        events = list(stream)
    assert [each.sequence_number for each in events] == list(range(len(events)))
    response = events[-1].response
    done = [each.item.id for each in events if each.type == "response.output_item.done"]
    assert done == [item.id for item in response.output]
    deltas = (each.delta for each in events if each.type == "response.output_text.delta")
    assert "".join(deltas) == response.output_text
    return response


@pytest.mark.parametrize("streams", [False, True])
def test_a_tool_loop_with_reasoning_by_items_by_references_or_by_id(caller, streams):
    first = respond(caller, streams, input="Is it warm", tools=WEATHER, **THINKS)
    thought, words, call = first.output
    assert (thought.content[0].text, words.content[0].text) == ("Hm", "?")
    assert (call.name, json.loads(call.arguments)) == ("weather", {"city": "Zürich"})
    assert first.usage.output_tokens_details.reasoning_tokens == 2
    result = {"type": "function_call_output", "call_id": call.call_id, "output": "sun"}
    references = [{"type": "item_reference", "id": item.id} for item in first.output]
    seconds = [
        respond(caller, streams, tools=WEATHER, **fields)
        for fields in (
            {"input": [*user("Is it warm"), *(item.model_dump() for item in first.output), result]},
            {"input": [*user("Is it warm"), *references, result]},
            {"input": [result], "previous_response_id": first.id},
        )
    ]
    assert {(each.status, each.output_text) for each in seconds} == {("completed", "Ok<")}
    assert len({each.usage.input_tokens for each in seconds}) == 1


@pytest.mark.parametrize("streams", [False, True])
def test_instructions_and_a_cut_answer(client, streams):
    response = respond(client, streams, input="Hi", instructions="Be brief.", max_output_tokens=9)
    text = mlxq.generate(client.model, "Hi", system_prompt="Be brief.", max_tokens=9)
    assert (response.output_text, response.incomplete_details.reason) == (text, "max_output_tokens")


def test_parse_gets_its_type(client):
    class Sky(pydantic.BaseModel):
        wind: Literal["north", "south"]

    parsed = client.responses.parse(model="m", input="Hi", text_format=Sky, max_output_tokens=40)
    assert isinstance(parsed.output_parsed, Sky)


def test_only_recent_stored_responses_are_kept(client, monkeypatch):
    monkeypatch.setattr(limits, "STORED_RESPONSE_BYTES", 2000)
    old, *_ = (respond(client, False, input="Hi") for _ in range(4))
    for gone in (old, respond(client, False, input="Hi", store=False)):
        with pytest.raises(openai.NotFoundError, match="no longer has"):
            respond(client, False, input="And", previous_response_id=gone.id)


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"input": []}, "no messages"),
        ({"input": [{"type": "computer_call"}]}, "is no message"),
        ({"input": user([{"type": "input_file", "file_id": "1"}])}, "neither text"),
        ({"input": user([{"type": "input_image", "image_url": "a.png"}])}, "data: URL"),
        ({"input": "Hi", "tools": [{"type": "web_search"}]}, "only functions"),
        ({"input": "Hi", "background": True}, "background"),
        ({"input": "Hi", "include": ["message.output_text.logprobs"]}, "no logprobs"),
    ],
)
def test_a_bad_request_gets_400(client, fields, cause):
    with pytest.raises(openai.BadRequestError, match=cause):
        respond(client, False, **fields)
