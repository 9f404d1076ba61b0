import json
from typing import Literal

import jsonschema
import mlx.core as mx
import openai
import pydantic
import pytest
from mlx_lm.utils import load_model
from serving import CALL, TOOLS, ask, calling_folder, send, serving, text_of, user
from tiny_families import USUAL_GPT, write_olmo, write_plain_gpt

import mlxq

pytestmark = pytest.mark.filterwarnings("ignore:deprecated")  # the client's word on /v1/completions


@pytest.mark.parametrize("streams", [False, True])
def test_a_tool_call_round_trips(caller, streams):
    def answer(messages):
        if not streams:
            return ask(caller, messages, tools=TOOLS).choices[0]
        with caller.chat.completions.stream(model="m", messages=messages, tools=TOOLS) as stream:
            return stream.get_final_completion().choices[0]

    first = answer(messages := user("Is it warm"))
    (call,) = first.message.tool_calls
    assert (first.finish_reason, first.message.content) == ("tool_calls", None)
    assert call.function.name == "weather"
    assert json.loads(call.function.arguments) == {"city": "Zürich"}
    result = {"role": "tool", "tool_call_id": call.id, "content": "sun"}
    second = answer([*messages, first.message.model_dump(), result])
    assert (second.finish_reason, second.message.content) == ("stop", "Ok<")


def test_a_call_is_text_if_no_tool_is_offered_or_it_is_cut_short(caller):
    for fields in ({}, {"tools": TOOLS, "tool_choice": "none"}):
        assert text_of(ask(caller, "Hi", **fields)) == f"<tool_call>{CALL}</tool_call>"
    assert ask(caller, "Hi", tools=TOOLS, max_tokens=1).choices[0].finish_reason == "length"


@pytest.mark.parametrize("call", ['{"name": "weather", "argu', '"weather"', '{"arguments": {}}'])
def test_a_malformed_call_comes_as_text(tmp_path, call):
    with serving(calling_folder(tmp_path / "m", call)) as client:
        (choice,) = ask(client, "Hi", tools=TOOLS).choices
        written = f"<tool_call>{call}</tool_call>"
        assert (choice.finish_reason, choice.message.content) == ("stop", written)
        assert text_of(ask(client, "Hi", tools=TOOLS, stream=True)) == written


def test_reasoning_comes_apart_and_a_request_overrides_the_servers_options(tmp_path):
    with serving(calling_folder(tmp_path / "m"), (), {"enable_thinking": True}) as client:
        message = ask(client, "Hi", max_tokens=4).choices[0].message
        assert (message.reasoning, message.content) == ("Hm", "?")
        off = {"chat_template_kwargs": {"enable_thinking": False}}
        assert text_of(ask(client, "<think>", extra_body=off)).startswith("<tool_call>")
        # A completion has no field for it.
        completion = client.completions.create(model="m", prompt="<think>", max_tokens=3)
        assert completion.choices[0].text == "Hm</think>"


def test_usage_counts_tokens_and_a_next_turn_reuses_them(caller):
    first = ask(caller, messages := user("A question of some length"))
    assert first.usage.completion_tokens == 3
    for side_request in ("Give it a title", "Name its tags"):
        ask(caller, side_request)
    messages += [{"role": "assistant", "content": text_of(first)}, *user("And then")]
    *_, last = ask(caller, messages, stream=True, stream_options={"include_usage": True})
    assert last.usage.prompt_tokens_details.cached_tokens == first.usage.prompt_tokens - 1
    assert last.usage.total_tokens == last.usage.prompt_tokens + 3


def test_logprobs_are_those_of_stock_mlx_lm(client):
    answer = client.completions.create(
        model="m", prompt="Hi", max_tokens=1, logprobs=3, logit_bias={"65": 100}
    )
    stock = load_model(client.model.path)[0]
    logits = stock(mx.array([client.model.tokenizer.encode("Hi")]))[0, -1]
    wanted = (logits - mx.logsumexp(logits)).tolist()
    assert answer.choices[0].text == "A"
    assert answer.choices[0].logprobs.token_logprobs == pytest.approx([wanted[65]], abs=0.02)
    rows = ask(client, "Hi", logprobs=True, top_logprobs=20, max_tokens=3).choices[0].logprobs
    for row in rows.content:
        top = [each.logprob for each in row.top_logprobs]
        assert len(top) == 20 and top == sorted(top, reverse=True) and top[0] == row.logprob
    assert len(rows.content) == 3


def test_penalties_count_the_answers_own_tokens(client):
    def text(**penalty):
        biases = {"65": 100, "66": 100}
        return text_of(ask(client, "AAAA", logit_bias=biases, max_tokens=40, **penalty))

    def imbalance(text):
        return abs(text.count("A") - text.count("B"))

    assert imbalance(text(frequency_penalty=2)) <= 3 and imbalance(text(frequency_penalty=-2)) > 30


def test_a_stop_string_and_the_context_end_a_text(caller):
    (choice,) = ask(caller, "Hi", stop=["ther"]).choices
    assert (choice.finish_reason, choice.message.content) == ("stop", '<tool_call>{"name": "wea')
    answer = ask(caller, "x" * 250, max_tokens=10**6, logit_bias={"65": 100})
    assert (answer.choices[0].finish_reason, answer.usage.total_tokens) == ("length", 257)
    with pytest.raises(openai.BadRequestError) as refused:
        ask(caller, "x" * 300)
    assert refused.value.code == "context_length_exceeded"


@pytest.mark.parametrize(
    ("write", "settings"),
    [(write_olmo, {}), (write_plain_gpt, {"num_attention_heads": 2, **USUAL_GPT})],
)
def test_our_own_networks_serve_text(tmp_path, listener, write, settings):
    (tmp_path / "source").mkdir()
    write(tmp_path / "source")
    folder = mlxq.convert(
        tmp_path / "source", tmp_path / "m", method="rtn", settings=settings, listener=listener
    )
    with serving(folder) as client:
        text = mlxq.generate(client.model, "the cat", max_tokens=12)
        assert client.completions.create(model="m", prompt="the cat").choices[0].text == text != ""
        both = client.completions.create(model="m", prompt=["the cat", "a"]).choices
        assert [each.text for each in both] == [
            text,
            mlxq.generate(client.model, "a", max_tokens=12),
        ]
        with pytest.raises(openai.BadRequestError, match="needs a chat template"):
            ask(client, user("a") * 2)


class Sky(pydantic.BaseModel):
    is_clear: bool
    wind: Literal["north", "süd"]


def test_parse_gets_its_type_from_a_model_of_random_weights(client):
    sampling = {"model": "m", "messages": user("Hi"), "max_tokens": 80, "temperature": 1}
    answer = client.chat.completions.parse(response_format=Sky, n=3, seed=0, **sampling)
    assert [type(choice.message.parsed) for choice in answer.choices] == [Sky] * 3
    closing = {"logit_bias": {str(ord("}")): 100}, "response_format": {"type": "json_object"}}
    assert text_of(client.chat.completions.create(**sampling, **closing)) == "{}"


def test_a_named_tool_is_called_though_the_model_would_call_another(caller):
    hour = {"type": "object", "properties": {"h": {"enum": [1, 2]}}, "required": ["h"]}
    tools = [{"type": "function", "function": {"name": "t", "parameters": hour}}]
    named = {"type": "function", "function": {"name": "t"}}
    (choice,) = ask(caller, "Hi", tools=tools, tool_choice=named, max_tokens=60).choices
    (call,) = choice.message.tool_calls
    assert (choice.finish_reason, call.function.name) == ("tool_calls", "t")
    jsonschema.validate(json.loads(call.function.arguments), hour)


def test_choices_differ_and_the_first_is_the_seeds_own(client):
    sampling = {"temperature": 1, "seed": 5}
    answer = ask(client, "Hi", n=10, **sampling)
    texts = [choice.message.content for choice in answer.choices]
    assert len(set(texts)) == 10 and texts[0] == text_of(ask(client, "Hi", **sampling))
    streamed = [""] * 10
    for chunk in ask(client, "Hi", n=10, stream=True, **sampling):
        streamed[chunk.choices[0].index] += chunk.choices[0].delta.content or ""
    assert streamed == texts
    assert answer.usage.prompt_tokens == ask(client, "Hi").usage.prompt_tokens


def test_echo_scores_a_prompt_as_lm_evaluation_harness_reads_it(client):
    prompts = [list(range(30, 230)), [5, 6, 7]]
    asked = {"model": "m", "prompt": prompts, "echo": True, "logprobs": 1, "temperature": 0}
    stock, raw = load_model(client.model.path)[0], client.completions.with_raw_response
    # The last scores are dropped as the answer's, even if the answer ends at once.
    ends = {"logit_bias": {str(min(client.model.tokenizer.stop_ids)): 100}}
    for fields in ({}, ends):
        choices = json.loads(raw.create(**asked, max_tokens=1, **fields).text)["choices"]
        for ids, choice in zip(prompts, choices, strict=True):
            logits = stock(mx.array([ids]))[0, :-1]
            wanted = logits - mx.logsumexp(logits, axis=-1, keepdims=True)
            scores, tops = (choice["logprobs"][k][:-1] for k in ("token_logprobs", "top_logprobs"))
            own = wanted[mx.arange(len(ids) - 1), mx.array(ids[1:])].tolist()
            assert scores[0] is None and scores[1:] == pytest.approx(own, abs=0.03)
            best = [max(top.values()) for top in tops[1:]]
            assert best == pytest.approx(wanted.max(axis=-1).tolist(), abs=0.03)
    assert (
        client.completions.create(model="m", prompt="Hi", echo=True, max_tokens=0).choices[0].text
        == "Hi"
    )


def test_streamed_logprobs_are_the_whole_answers(client):
    whole = ask(client, "Hi", logprobs=True).choices[0].logprobs.content
    chunks = [chunk.choices[0].logprobs for chunk in ask(client, "Hi", logprobs=True, stream=True)]
    assert [row for each in chunks if each for row in each.content] == whole


def call(arguments):
    made = {"id": "1", "type": "function", "function": {"name": "weather", "arguments": arguments}}
    return [{"role": "assistant", "tool_calls": [made]}, {"role": "tool", "tool_call_id": "1"}]


@pytest.mark.parametrize(
    "messages",
    [
        [{"role": "system", "content": "A"}, {"role": "developer", "content": "B"}, *user("Hi")],
        [*user("Hi"), {"role": "assistant", "content": None}, *user("")],
        user("Half an emoji: \ud83d"),
        [*user("Hi"), *call('{"city": "Zür')],
        [*user("Hi"), *call('{"city": "\\ud83d"}')],
    ],
)
def test_ordinary_requests_pass_in_chunks(caller, messages):
    data = json.dumps({"messages": messages, "tools": TOOLS, "max_tokens": 1}).encode()
    assert send(caller, iter([data[:9], data[9:]])).getresponse().status == 200
