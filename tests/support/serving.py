"""A server in a thread, on a free loopback port, and tiny models that call tools."""

import contextlib
import json
import threading

import openai
import tokenizers
from tiny_checkpoints import EOS
from tiny_runners import TURN_END, add_chat_template, reciting_folder

import mlxq
from mlxq.runtime.messages import TemplateInputs
from mlxq.runtime.options import GenerationOptions
from mlxq.server.server import Server

CITY = {"type": "object", "properties": {"city": {"type": "string"}}}
TOOLS = [{"type": "function", "function": {"name": "weather", "parameters": CITY}}]
CALL = '{"name": "weather", "arguments": {"city": "Zürich"}}'
# A question ends in "?", after which the model calls; the right call and result end in "!".
TOOL_TEMPLATE = (
    "{{ tools | tojson if tools }}{% for m in messages %}<|extra_1|>{{ m.content }}"
    "{% for tool_call in m.tool_calls %}<tool_call>{{ tool_call.name }}{% endfor %}<|extra_2|>"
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
def serving(folder, origins=(), template_options=None):
    """Yield OpenAI's client, with the loaded `model` and the server's `log` as attributes."""
    model, log = mlxq.load(folder), Log()
    defaults, inputs = GenerationOptions(max_tokens=12), TemplateInputs((), template_options or {})
    with Server("127.0.0.1", 0) as server, server.answering(model, defaults, inputs, origins, log):
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        try:
            with client_of(server.url) as client:
                client.model, client.log = model, log.lines
                yield client
        finally:
            server.shutdown()


def client_of(url):
    direct = openai.DefaultHttpxClient(trust_env=False)  # past any proxy
    return openai.OpenAI(base_url=url, api_key="-", max_retries=0, timeout=120, http_client=direct)


def user(content):
    return [{"role": "user", "content": content}]


def ask(client, messages, **fields):
    messages = user(messages) if isinstance(messages, str) else messages
    return client.chat.completions.create(model=client.model.name, messages=messages, **fields)


def text_of(answer):
    if isinstance(answer, openai.Stream):
        return "".join(choice.delta.content or "" for chunk in answer for choice in chunk.choices)
    return answer.choices[0].message.content or ""
