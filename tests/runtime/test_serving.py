import http.client
import json
import re
import select
import signal
import socket
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import mlx.core as mx
import openai
import pytest
from hybrid_folders import hybrid_folder
from mlx_lm.utils import load_model
from serving import CALL, TOOLS, ask, calling_folder, client_of, serving, text_of, user
from tiny_families import USUAL_GPT, write_olmo, write_plain_gpt
from tiny_runners import add_chat_template, random_folder, reciting_folder

import mlxq
from mlxq import limits
from mlxq.runtime.kv_cache import Context

pytestmark = pytest.mark.filterwarnings("ignore:deprecated")  # the client's word on /v1/completions


@pytest.fixture(scope="module")
def client(tmp_path_factory):
    folder = add_chat_template(random_folder(tmp_path_factory.mktemp("served") / "m"))
    with serving(folder, origins=["http://localhost:3000"]) as client:
        yield client


@pytest.fixture(scope="module")
def caller(tmp_path_factory):
    with serving(calling_folder(tmp_path_factory.mktemp("caller") / "m")) as client:
        yield client


@pytest.fixture(scope="module")
def endless(tmp_path_factory):
    """Follows "a" with "bab…" for a million tokens."""
    folder = reciting_folder(tmp_path_factory.mktemp("endless") / "m", b"aba")
    config = json.loads((folder / "config.json").read_text()) | {"max_position_embeddings": 2**20}
    (folder / "config.json").write_text(json.dumps(config))
    return folder


def send(client, body=b"", method="POST", path="/v1/chat/completions", **headers):
    connection = http.client.HTTPConnection(client.base_url.host, client.base_url.port, timeout=60)
    if isinstance(body, dict):
        body = json.dumps({"messages": user("Hi"), **body}).encode()
    connection.request(method, path, body, {k.replace("_", "-"): v for k, v in headers.items()})
    return connection


def refusal(client, *request, **headers):
    response = send(client, *request, **headers).getresponse()
    return response.status, json.load(response)["error"]["message"]


def test_the_client_gets_generates_text_whole_and_streamed(device, tmp_path):
    with serving(add_chat_template(hybrid_folder(tmp_path / "m", "qwen3_5_moe"))) as client:
        for ours, theirs in (({}, {}), ({"temp": 1, "seed": 3}, {"temperature": 1, "seed": 3})):
            text = mlxq.generate(client.model, "Hello", max_tokens=12, **ours)
            assert text == text_of(ask(client, "Hello", **theirs)) != ""
            assert text == text_of(ask(client, "Hello", stream=True, **theirs))


def test_eight_clients_at_once_get_their_own_answers(client):
    questions = [f"{number} is my number. " * (number + 1) for number in range(8)]
    alone = [mlxq.generate(client.model, each, max_tokens=12) for each in questions]
    together = threading.Barrier(8)

    def answer(number):
        together.wait()
        return text_of(ask(client, questions[number], stream=number % 2 == 0))

    with ThreadPoolExecutor(8) as threads:
        assert list(threads.map(answer, range(8))) == alone
    assert len(set(alone)) == 8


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
        assert (choice.finish_reason, choice.message.content) == ("stop", call)
        assert text_of(ask(client, "Hi", tools=TOOLS, stream=True)) == call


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


def picture(url):
    return {"messages": user([{"type": "image_url", "image_url": {"url": url}}])}


def calls(value):
    return {"messages": [{"role": "assistant", "tool_calls": value}, *user("Hi")]}


BAD = [
    (b"", "JSON object"),
    (b"{", "not valid JSON"),
    (b"[]", "JSON object"),
    (b'{"a": "\xff"}', "not UTF-8"),
    (b"[" * 100_000, "nested deeper"),
    (b'{"seed": ' + b"1" * 5000 + b"}", "not valid JSON"),
    (b"{}", "no messages"),
    ({"messages": []}, "no messages"),
    ({"messages": "Hi"}, "$.messages"),
    ({"messages": ["Hi"]}, "must have a role"),
    ({"messages": [{"role": ["user"]}]}, "must have a role"),
    ({"messages": user(3)}, "string or a list"),
    ({"messages": user("\ud800")}, "not UTF-8"),
    ({"messages": user([{"type": "input_audio"}])}, "neither text nor"),
    (calls(3), "function with a name"),
    (calls([{"function": {"name": "f", "arguments": "{"}}]), "not valid JSON"),
    (picture("data:image/png;base64,AAAA"), "not a picture"),
    ({"messages": picture("data:")["messages"] * 33}, "32 pictures"),
    ({"max_tokens": 0}, "max_tokens"),
    ({"max_tokens": 10**30}, "max_tokens"),
    ({"temperature": float("nan")}, "temperature"),
    ({"temperature": "hot"}, "temperature"),
    ({"top_logprobs": 10**6}, "top_logprobs"),
    ({"logprobs": True, "stream": True}, "whole answer"),
    ({"logit_bias": {"320": 1}}, "end at 319"),
    ({"logit_bias": {"-1": 1}}, "end at 319"),
    ({"logit_bias": {"a": 1}}, "logit_bias"),
    ({"logit_bias": {"1": 1e30}}, "logit_bias"),
    ({"stop": [1]}, "stop"),
    ({"stop": ["a"] * 17}, "stop"),
    ({"stream_options": 1}, "stream_options"),
    ({"n": 2}, "does not take n"),
    ({"response_format": {"type": "json_object"}}, "response_format"),
    ({"tools": TOOLS, "tool_choice": "required"}, "tool_choice"),
    ({"tools": [{}]}, "Tool 1"),
    ({"tools": TOOLS}, "no place for tools"),
    ({"chat_template_kwargs": {"chat_template": "{{ 1 }}"}}, "not an option"),
    ({"chat_template_kwargs": {"tokenize": True}}, "not an option"),
    ({"chat_template_kwargs": {"images": ["a.png"]}}, "not an option"),
    ({"chat_template_kwargs": []}, "chat_template_kwargs"),
]


@pytest.mark.parametrize(("body", "words"), BAD, ids=range(len(BAD)))
def test_a_bad_request_gets_400_and_the_server_lives_on(client, body, words):
    status, message = refusal(client, body)
    assert status == 400 and words in message
    assert ask(client, "Hi", max_tokens=1).usage.completion_tokens == 1


def test_an_oversized_request_gets_413(client):
    for size in (limits.REQUEST_TEXT_BYTES, limits.REQUEST_BYTES):
        with pytest.raises(openai.APIStatusError, match="over the limit") as refused:
            ask(client, "x" * size)
        assert refused.value.status_code == 413
    assert refusal(client, Content_Length="9" * 5000)[0] == 413
    assert refusal(client, Content_Length="-1")[0] == 411
    assert refusal(client, b"", "GET", "/config.json")[0] == refusal(client, {}, "PUT")[0] == 404
    assert text_of(ask(client, "Hi"))


def test_nothing_that_a_request_names_is_loaded_or_fetched(client, caller, tmp_path):
    other = caller.model.name
    assert [model.id for model in client.models.list()] == [client.model.name]
    assert client.models.retrieve(client.model.name).id == client.model.name
    assert refusal(client, {"model": other})[0] == 404
    assert refusal(client, {"adapters": other})[0] == 400
    assert refusal(client, {"draft_model": other})[0] == 400
    with socket.create_server(("127.0.0.1", 0)) as listener:
        url = f"http://127.0.0.1:{listener.getsockname()[1]}/a.png"
        for name in (url, str(tmp_path / "a.png"), (tmp_path / "a.png").as_uri()):
            assert refusal(client, picture(name)) == (
                400,
                "A picture must be a data: URL. The server opens no file or address.",
            )
        listener.setblocking(False)
        with pytest.raises(BlockingIOError):
            listener.accept()


def test_only_pages_of_an_allowed_origin_are_answered(client):
    for method in ("POST", "OPTIONS"):
        assert refusal(client, {}, method, Origin="http://localhost:4000")[0] == 403
        response = send(client, {}, method, Origin="http://localhost:3000").getresponse()
        assert response.status < 300
        assert response.headers["Access-Control-Allow-Origin"] == "http://localhost:3000"


@pytest.mark.parametrize("streams", [False, True])
def test_a_client_that_leaves_frees_the_model(endless, monkeypatch, streams):
    started, run = threading.Event(), Context.run
    monkeypatch.setattr(Context, "run", lambda *a: started.set() or run(*a))
    monkeypatch.setattr(limits, "REQUESTS_AT_ONCE", 2)
    with serving(endless) as client:
        request = {"messages": user("a"), "max_tokens": -1, "stream": streams}
        running = send(client, request)
        assert started.wait(60)
        others = [send(client, {"messages": user("a")}) for _ in range(2)]
        # One of the two takes the last place in the line, and the other is refused at once.
        (refused,) = select.select([each.sock for each in others], [], [], 60)[0]
        running.close()
        statuses = {each.sock is refused: each.getresponse().status for each in others}
        assert statuses == {True: 429, False: 200}


def test_a_model_that_fails_gives_an_error_and_the_server_lives_on(client, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(Context, "run", lambda *_: mx.full((1, 1, 320), mx.nan))
        with pytest.raises(openai.InternalServerError, match="not finite"):
            ask(client, "Hi")
        with pytest.raises(openai.APIError, match="not finite"):
            text_of(ask(client, "Hi", stream=True))
    assert text_of(ask(client, "Hi")) == mlxq.generate(client.model, "Hi", max_tokens=12)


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
        assert "needs a chat template" in refusal(client, {"messages": user("a") * 2})[1]


def test_the_command_serves_until_ctrl_c(endless, cli):
    command = [sys.executable, "-m", "mlxq", "serve", endless, "--port", "0", "-m", "3"]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    # A shell's background job inherits an ignored SIGINT.
    heeds = {"preexec_fn": lambda: signal.signal(signal.SIGINT, signal.SIG_DFL)}
    with subprocess.Popen(command, **pipes, **heeds) as server:
        try:
            url = server.stdout.readline().strip()
            port = re.fullmatch(r"http://127\.0\.0\.1:(\d+)/v1", url)[1]
            complete = client_of(url).completions.create
            assert complete(model="m", prompt="a").choices[0].text == "bab"
            assert f"Port {port} is in use" in cli("serve", endless, "--port", port).err
            stream = complete(model="m", prompt="a", max_tokens=-1, stream=True)
            next(stream)
            server.send_signal(signal.SIGINT)
            with pytest.raises(openai.APIError, match="The server is stopping"):
                list(stream)
            err = server.communicate(timeout=60)[1]
        finally:
            server.kill()
    assert server.returncode == 0 and "Traceback" not in err and "warning" not in err
    assert f"Back end: {mlxq.load(endless).backend}" in err


def test_another_host_than_loopback_gets_a_warning(cli, tmp_path):
    result = cli("serve", tmp_path, "--host", "0.0.0.0", "--port", 0)  # it ends for lack of a model
    assert result.status == 1 and result.err.startswith("warning: Anyone who can reach 0.0.0.0")
    assert "--port must be" in cli("serve", tmp_path, "--port", 70000).err
