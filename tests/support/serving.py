"""A server in a thread, on a free loopback port, and tiny models that call tools."""

import contextlib
import http.client
import json
import threading

import anthropic
import openai
import tokenizers
from tiny_checkpoints import EOS
from tiny_runners import TURN_END, add_chat_template, reciting_folder

import mlxq
from mlxq.runtime.messages import TemplateInputs
from mlxq.runtime.options import GenerationOptions
from mlxq.server.server import Server, listen

CITY = {"type": "object", "properties": {"city": {"type": "string"}}}
TOOLS = [{"type": "function", "function": {"name": "weather", "parameters": CITY}}]
CALL = '{"name": "weather", "arguments": {"city": "Zürich"}}'
# A question ends in "?", after which the model calls; the right call and result end in "!".
TOOL_TEMPLATE = (
    "{{ tools | tojson if tools }}{% for m in messages %}<|extra_1|>{{ m.content }}"
    "{% for tool_call in m.tool_calls %}<tool_call>{{ tool_call.function | tojson }}"
    "</tool_call>{% endfor %}<|extra_2|>"
    "{% endfor %}{% if add_generation_prompt %}{% if messages[-1].role != 'tool' %}"
    "{{ '<think>' if enable_thinking else '?' }}"
    "{% elif messages[-1].content == 'sun' and (not messages[-2].tool_calls or "
    "messages[-2].tool_calls[0].function.arguments.city == 'Zürich') %}!{% endif %}{% endif %}"
)


def calling_folder(folder, call=CALL):
    """Thinks "Hm" if it may, calls the weather tool, and answers its result with "Ok<"."""
    words = ["<think>", "</think>", "<tool_call>", call, "</tool_call>"]
    think, thought, *calling = ids = range(EOS + 10, EOS + 10 + len(words))
    # Each path ends in a token that stops the text, so what follows that token is never seen.
    paths = [think, *b"Hm", thought, *b"?", *calling, TURN_END, *b"!Ok<", EOS]
    reciting_folder(folder, paths)
    stored = json.loads((folder / "tokenizer.json").read_text())
    for token in stored["added_tokens"]:
        if token["id"] in ids:
            token["content"] = words[token["id"] - ids[0]]
    tokenizers.Tokenizer.from_str(json.dumps(stored)).save(str(folder / "tokenizer.json"))
    return add_chat_template(folder, TOOL_TEMPLATE)


class Log(mlxq.Listener):
    def __init__(self):
        self.lines = []
        self.warn = self.note = self.lines.append


@contextlib.contextmanager
def serving(folder, origins=(), template_options=None, key=None, **loading):
    """Yield OpenAI's client, with the `model`, the `server` and its `log` as attributes."""
    model, log = mlxq.load(folder, **loading), Log()
    defaults, inputs = GenerationOptions(max_tokens=12), TemplateInputs((), template_options or {})
    with listen("127.0.0.1", 0, key) as port:
        server = Server(port, model, defaults, inputs, origins, key, log)
        (thread := threading.Thread(target=server.run)).start()
        try:
            with client_of(server.url, key or "-") as client:
                client.model, client.server, client.log = model, server, log.lines
                yield client
        finally:
            server.stop()
            thread.join()


# Strict validation holds each response and event to the client's own types.
_CLIENT = {"max_retries": 0, "timeout": 120, "_strict_response_validation": True}


def client_of(url, key="-"):
    direct = openai.DefaultHttpxClient(trust_env=False)  # past any proxy
    return openai.OpenAI(base_url=url, api_key=key, http_client=direct, **_CLIENT)


def anthropic_client(client):
    url, direct = (
        str(client.base_url).removesuffix("/v1/"),
        anthropic.DefaultHttpxClient(trust_env=False),
    )
    return anthropic.Anthropic(base_url=url, api_key=client.api_key, http_client=direct, **_CLIENT)


def user(content):
    return [{"role": "user", "content": content}]


def ask(client, messages, **fields):
    messages = user(messages) if isinstance(messages, str) else messages
    return client.chat.completions.create(model="default_model", messages=messages, **fields)


def text_of(answer):
    if isinstance(answer, openai.Stream):
        return "".join(choice.delta.content or "" for chunk in answer for choice in chunk.choices)
    return answer.choices[0].message.content or ""


def send(client, body=b"", method="POST", path="/v1/chat/completions", **headers):
    connection = http.client.HTTPConnection(client.base_url.host, client.base_url.port, timeout=60)
    if isinstance(body, dict):
        body = json.dumps({"messages": user("Hi"), **body}).encode()
    connection.request(method, path, body, {k.replace("_", "-"): v for k, v in headers.items()})
    return connection
