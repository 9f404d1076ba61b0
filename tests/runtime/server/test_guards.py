import json
import os
import re
import shutil
import signal
import socket
import subprocess
import sys
import threading

import anthropic
import mlx.core as mx
import openai
import pytest
from family_templates import template
from serving import TOOLS, anthropic_client, ask, client_of, send, serving, text_of, user
from tiny_runners import add_chat_template, random_folder

import mlxq
from mlxq import limits
from mlxq.cli.serve import RequestLog
from mlxq.runtime.kv_cache import Context
from mlxq.text.tokenizer import Tokenizer

pytestmark = pytest.mark.filterwarnings("ignore:deprecated")  # the client's word on /v1/completions


def refusal(client, *request, **headers):
    response = send(client, *request, **headers).getresponse()
    return response.status, json.load(response)["error"]["message"]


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
    ({"messages": user([{"type": "input_audio"}])}, "neither text nor"),
    (calls(3), "function with a name"),
    (picture("data:image/png;base64,AAAA"), "not a picture"),
    ({"messages": picture("data:")["messages"] * 33}, "32 pictures"),
    ({"max_tokens": 0}, "max_tokens"),
    ({"max_tokens": 10**30}, "max_tokens"),
    ({"temperature": float("nan")}, "temperature"),
    ({"temperature": "hot"}, "temperature"),
    ({"top_logprobs": 10**6}, "top_logprobs"),
    ({"logit_bias": {"320": 1}}, "end at 319"),
    ({"logit_bias": {"-1": 1}}, "end at 319"),
    ({"logit_bias": {"a": 1}}, "logit_bias"),
    ({"logit_bias": {"1": 1e30}}, "logit_bias"),
    ({"stop": [1]}, "stop"),
    ({"stop": ["a"] * 17}, "stop"),
    ({"stream_options": 1}, "stream_options"),
    ({"n": 1000}, "$.n"),
    ({"echo": True}, "does not take echo"),
    ({"response_format": {"type": "yaml"}}, "response format"),
    ({"response_format": {"type": "json_schema", "schema": {"type": 1}}}, "cannot be compiled"),
    ({"tool_choice": "required"}, "no tools"),
    ({"tool_choice": "any"}, "tool_choice must be"),
    ({"tools": TOOLS, "tool_choice": {"type": "function", "name": "f"}}, "not among the tools"),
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
    assert refusal(client, Content_Length="9" * 15)[0] == 413
    assert refusal(client, iter([b" " * 2**20] * 33))[0] == 413
    assert "JSON values" in refusal(client, b"[" + b"[]," * 2**20 + b"0]")[1]
    assert refusal(client, b"", "GET", "/config.json")[0] == refusal(client, {}, "PUT")[0] == 404
    assert text_of(ask(client, "Hi"))


def test_a_client_that_closes_after_one_request_gets_to_read_its_refusal(client):
    body = b" " * (limits.REQUEST_BYTES + 1)
    assert refusal(client, body, Connection="close")[0] == 413


def test_a_log_that_no_one_reads_holds_nothing_up(monkeypatch):
    reading, writing = os.pipe()
    with os.fdopen(writing, "w") as pipe, os.fdopen(reading) as unread:
        monkeypatch.setattr(sys, "stderr", pipe)
        log = RequestLog()
        writer = threading.Thread(target=lambda: [log.note("x" * 99) for _ in range(3000)])
        writer.start()
        writer.join(30)
        assert not writer.is_alive() and unread.readline() == "x" * 99 + "\n"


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


def test_a_long_prompt_is_refused_before_it_is_tokenized_whole(client, monkeypatch):
    sizes, encode = [], Tokenizer.encode
    monkeypatch.setattr(
        Tokenizer, "encode", lambda t, *a, **k: sizes.append(len(a[0])) or encode(t, *a, **k)
    )
    with pytest.raises(openai.BadRequestError) as refused:
        ask(client, "word " * 800_000)
    assert refused.value.code == "context_length_exceeded" and 0 < sum(sizes) < 50_000


def test_a_key_is_asked_of_all_but_the_health_check(endless):
    with serving(endless, key="s3cret") as client:
        assert text_of(ask(client, "a", max_tokens=2)) == "ba"
        assert anthropic_client(client).models.list().data[0].id == client.model.name
        assert send(client, b"", "HEAD", "/health").getresponse().status == 200
        for headers in ({}, {"Authorization": "Bearer s3cre"}, {"x-api-key": "é"}):
            assert refusal(client, {}, **headers)[0] == 401
            assert refusal(client, b"", "GET", "/v1/models?key=s3cret", **headers)[0] == 401
        with pytest.raises(anthropic.AuthenticationError):
            anthropic_client(client.with_options(api_key="no")).messages.create(
                model="m", messages=user("a"), max_tokens=1
            )
    assert "s3cret" not in "".join(client.log)


def test_a_model_whose_calls_cannot_be_read_refuses_tools(tmp_path):
    unknown = template("RUN {{ f.name }} WITH {{ f.arguments | tojson }}")
    with serving(add_chat_template(random_folder(tmp_path / "m"), unknown)) as client:
        assert "cannot read the tool calls" in refusal(client, {"tools": TOOLS})[1]


def test_a_client_that_stalls_is_closed(client, monkeypatch):
    monkeypatch.setattr(limits, "REQUEST_IDLE_SECONDS", 0.05)
    head = b"POST /v1/completions HTTP/1.1\r\nHost: a\r\n"
    for start in (head, head + b"Content-Length: 9\r\n\r\n{"):
        with socket.create_connection(("127.0.0.1", client.base_url.port), 30) as stalled:
            stalled.sendall(start)
            assert stalled.makefile("rb").read()[:12] in (b"", b"HTTP/1.1 408")


def test_a_model_that_fails_gives_an_error_and_the_server_lives_on(client, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(Context, "run", lambda *_: mx.full((1, 1, 320), mx.nan))
        with pytest.raises(openai.InternalServerError, match="not finite"):
            ask(client, "Hi")
        with pytest.raises(openai.APIError, match="not finite"):
            text_of(ask(client, "Hi", stream=True))
    assert text_of(ask(client, "Hi")) == mlxq.generate(client.model, "Hi", max_tokens=12)


def test_the_command_serves_with_no_log_until_it_is_told_to_stop(endless, cli, tmp_path):
    folder = shutil.copytree(endless, tmp_path / "m")
    (folder / "generation_config.json").write_text('{"do_sample": true, "temperature": 90}')
    command = [sys.executable, "-m", "mlxq", "serve", folder, "--port", "0", "-m", "9"]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen(command, **pipes, env=os.environ | {"MLXQ_API_KEY": "k"}) as server:
        try:
            url = server.stdout.readline().strip()
            port = re.fullmatch(r"http://127\.0\.0\.1:(\d+)/v1", url)[1]
            assert f"Back end: {mlxq.load(endless).backend}" in server.stderr.readline()
            server.stderr.close()
            client = client_of(url, "k")
            assert text_of(ask(client, "a", temperature=0)) == "babababab"
            assert text_of(ask(client, "a", seed=0)) != "babababab"
            assert refusal(client, {})[0] == 401
            assert f"Port {port} is in use" in cli("serve", endless, "--port", port).err
            greedy = {"model": "m", "stream": True, "extra_body": {"temperature": 0}}
            streams = [
                client.chat.completions.create(messages=user("a"), max_tokens=-1, **greedy),
                client.responses.create(input="a", max_output_tokens=10**6, **greedy),
                anthropic_client(client).messages.create(
                    messages=user("a"), max_tokens=10**6, **greedy
                ),
            ]
            server.send_signal(signal.SIGTERM)
            for stream in streams:
                with pytest.raises((openai.APIError, anthropic.APIError), match="is stopping"):
                    list(stream)
            assert server.wait(60) == 0
        finally:
            server.kill()


def test_another_host_than_loopback_needs_a_key(cli, tmp_path, monkeypatch):
    monkeypatch.setattr(socket, "create_server", None)  # it must be refused before it listens
    result = cli("serve", tmp_path, "--host", "0.0.0.0", "--port", 0)
    assert result.status == 1 and "Set a key, with --api-key" in result.err
    assert "one word" in cli("serve", tmp_path, "--api-key", "").err
    assert "--port must be" in cli("serve", tmp_path, "--port", 70000).err
