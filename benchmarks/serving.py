"""`mlxq serve` as its clients see it, over HTTP on this machine.

    python -m benchmarks.serving clients MODEL [--gguf FILE] [--release DIR] [--alone 8]
    python -m benchmarks.serving schemas MODEL
    python -m benchmarks.serving soak MODEL [--requests 1000]

`clients` streams eight greedy answers at once, and the first `--alone` of them in turn, and
compares their texts. Its rates are tokens over the whole time, with the prompts but for the start
that they share. llama.cpp runs the same in process, with no HTTP. `--release` is a checkout of
another version of mlxq. `schemas` checks 100 answers at temperature 1 with jsonschema, and times
each beside a free answer that may be as long.
`soak` drops a third of its requests, and reads the server's memory and threads in Linux's /proc.
"""

import argparse
import contextlib
import http.client
import json
import os
import random
import statistics
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

import jsonschema

CLIENTS, TOKENS = 8, 128
TOPICS = ("bees", "tides", "glass", "Rome", "chess", "bread", "comets", "maps")
CHAT = "/v1/chat/completions"


def _object(**properties: Any) -> dict[str, Any]:
    closed = {"required": [*properties], "additionalProperties": False}
    return {"type": "object", "properties": properties, **closed}


def _text(most: int) -> dict[str, Any]:
    return {"type": "string", "maxLength": most}


def _whole(least: int, most: int) -> dict[str, Any]:
    return {"type": "integer", "minimum": least, "maximum": most}


def _list(items: Any, least: int, most: int) -> dict[str, Any]:
    return {"type": "array", "items": items, "minItems": least, "maxItems": most}


SCHEMAS = {
    "a person": _object(name=_text(30), age=_whole(0, 120)),
    "a review's mood": _object(mood={"enum": ["good", "bad", "mixed"]}, sure={"type": "boolean"}),
    "three colours": _list(_text(12), 3, 3),
    "a meeting": _object(
        day={"type": "string", "format": "date"}, room=_whole(1, 40), topic=_text(60)
    ),
    "a product code": _object(code={"type": "string", "pattern": "^[A-Z]{3}-[0-9]{4}$"}),
    "an order": _object(lines=_list(_object(item=_text(20), count=_whole(1, 9)), 1, 3)),
    "a place": _object(city=_text(24), zip={"anyOf": [_whole(1000, 99999), {"type": "null"}]}),
    "a route": _object(start={"$ref": "#/$defs/stop"}, end={"$ref": "#/$defs/stop"})
    | {"$defs": {"stop": _object(name=_text(20), zone=_whole(1, 6))}},
    "a shape": {
        "anyOf": [
            _object(kind={"const": "circle"}, radius=_whole(1, 99)),
            _object(kind={"const": "box"}, sides=_list(_whole(1, 99), 2, 2)),
        ]
    },
    "a summary of a storm": _object(title=_text(40), body=_text(200), tags=_list(_text(10), 0, 3)),
}


@dataclass(frozen=True)
class Served:
    port: int
    pid: int

    def open(self, path: str, body: dict[str, Any] | None) -> http.client.HTTPConnection:
        connection = http.client.HTTPConnection("127.0.0.1", self.port, timeout=300)
        connection.request("POST" if body else "GET", path, body and json.dumps(body))
        return connection

    def ask(self, path: str, body: dict[str, Any] | None = None) -> Any:
        with contextlib.closing(self.open(path, body)) as connection:
            response = connection.getresponse()
            text = response.read().decode()
        if response.status != 200:
            raise SystemExit(f"{path} gave {response.status}: {text}")
        if body and body.get("stream"):
            return [json.loads(line[6:]) for line in text.split("\n") if line.startswith("data: {")]
        return json.loads(text)


@contextlib.contextmanager
def serve(model: Path, checkout: Path = Path()) -> Iterator[Served]:
    command = [sys.executable, "-m", "mlxq", "serve", model.resolve(), "--port", "0"]
    variables = os.environ | {"PYTHONPATH": str(checkout.resolve())}
    with (
        tempfile.TemporaryFile() as log,
        subprocess.Popen(
            command, cwd=checkout, env=variables, stdout=subprocess.PIPE, stderr=log
        ) as child,
    ):
        try:
            if not (port := urlsplit(child.stdout.readline().decode().strip()).port):
                log.seek(0)
                raise SystemExit(log.read().decode())
            yield Served(port, child.pid)
        finally:
            child.terminate()


def chat(question: str, **fields: Any) -> dict[str, Any]:
    return {"messages": [{"role": "user", "content": question}], **fields}


def question_of(topic: str) -> str:
    return f"Write a long essay about {topic}."


def time_clients(served: Served, count: int, at_once: int) -> tuple[float, list[str]]:
    """Return the tokens a second over all the answers, and their texts."""

    def answer(topic: str) -> tuple[str, int]:
        fields = {"max_tokens": TOKENS, "temperature": 0, "stream_options": {"include_usage": True}}
        *chunks, last = served.ask(CHAT, chat(question_of(topic), stream=True, **fields))
        text = "".join(each["choices"][0]["delta"].get("content") or "" for each in chunks)
        return text, last["usage"]["completion_tokens"]

    # Other chats push these out of the prefix cache, so each round reads its prompts.
    for number in range(16):
        served.ask("/v1/completions", {"prompt": chr(97 + number) * 2 + " x y", "max_tokens": 1})
    served.ask(CHAT, chat("Hi", max_tokens=1))
    start = time.perf_counter()
    with ThreadPoolExecutor(at_once) as threads:
        texts, counts = zip(*threads.map(answer, TOPICS[:count]), strict=True)
    return sum(counts) / (time.perf_counter() - start), [*texts]


def clients(model: Path, gguf: Path | None, release: Path | None, alone: int, rounds: int) -> None:
    rates, texts = defaultdict(list), {}
    with contextlib.ExitStack() as stack:
        servers = {"mlxq": stack.enter_context(serve(model))}
        if release:
            servers["the other release"] = stack.enter_context(serve(model, release))
        if gguf:
            from benchmarks.llama_cpp_batches import LlamaCppBatches
            from mlxq.cpu.threads import thread_count
            from mlxq.files.textfiles import read_json_object
            from mlxq.runtime.kv_cache import shared_length
            from mlxq.text.tokenizer import load_folder_tokenizer

            peer = LlamaCppBatches(gguf, thread_count(), CLIENTS)
            tokenizer = load_folder_tokenizer(model, read_json_object(model / "config.json"))
            prompts = [tokenizer.encode_chat(chat(question_of(t))["messages"]) for t in TOPICS]
            shared = min(shared_length(prompts[0], each) for each in prompts)
            prompts = [each[shared:] for each in prompts]
        for _ in range(rounds):
            for count, at_once in ((alone, 1), (CLIENTS, CLIENTS)):
                for name, served in servers.items():
                    if name == "mlxq" or at_once == 1:
                        rate, texts[name, at_once] = time_clients(served, count, at_once)
                        rates[name, at_once].append(rate)
                if gguf:
                    rates["llama.cpp", at_once].append(peer.rate(prompts[:count], at_once, TOKENS))
    for (name, at_once), each in sorted(rates.items()):
        print(f"{name}, {at_once} at once: {statistics.median(each):.1f} tokens/s")
    same = sum(map(str.__eq__, texts["mlxq", 1], texts["mlxq", CLIENTS]))
    print(f"{same} of {alone} clients got the text that they get alone")


def schemas(model: Path) -> None:
    valid, seconds, tokens = 0, defaultdict(float), defaultdict(int)
    with serve(model) as served:

        def timed(kind: str, question: str, **fields: Any) -> Any:
            start = time.perf_counter()
            answer = served.ask(CHAT, chat(question, temperature=1, **fields))
            seconds[kind] += time.perf_counter() - start
            tokens[kind] += answer["usage"]["completion_tokens"]
            return answer

        held = {"type": "json_schema", "json_schema": {"schema": {"type": "boolean"}}}
        timed("the first, which reads the vocabulary", "Hi", response_format=held)
        for subject, schema in SCHEMAS.items():
            held = {"type": "json_schema", "json_schema": {"schema": schema}}
            question = f"Make up {subject}, as JSON."
            served.ask(CHAT, chat(question, max_tokens=1))  # both kinds find it in the cache
            for seed in range(10):
                answer = timed("held", question, response_format=held, seed=seed, max_tokens=512)
                with contextlib.suppress(ValueError, jsonschema.ValidationError):
                    value = json.loads(answer["choices"][0]["message"]["content"])
                    jsonschema.validate(value, schema, format_checker=jsonschema.FormatChecker())
                    valid += 1
                timed("free", question, seed=seed, max_tokens=answer["usage"]["completion_tokens"])
    held_rate, free_rate = (tokens[kind] / seconds[kind] for kind in ("held", "free"))
    print(f"{valid} of {10 * len(SCHEMAS)} are valid")
    print(f"held {held_rate:.0f} tokens/s, free {free_rate:.0f}: {held_rate / free_rate:.2f}")


def soak(model: Path, requests: int) -> None:
    def request(number: int) -> None:
        chance = random.Random(number)
        question = f"{number} " * chance.randint(1, 40)
        asked = chat(question)["messages"]
        held = {
            "type": "json_schema",
            "json_schema": {"schema": chance.choice([*SCHEMAS.values()])},
        }
        is_dropped = number % 3 == 0
        length = 400 if is_dropped else chance.randint(1, 16)
        path, body = chance.choice(
            [
                (CHAT, {"messages": asked, "max_tokens": length, "logprobs": True}),
                (CHAT, {"messages": asked, "max_tokens": length, "response_format": held}),
                ("/v1/completions", {"prompt": question, "max_tokens": length, "n": 2}),
                ("/v1/responses", {"input": question, "max_output_tokens": length}),
                ("/v1/messages", {"messages": asked, "max_tokens": length}),
            ]
        )
        body |= {"stream": chance.random() < 0.5, "temperature": 1, "seed": number}
        if not is_dropped:
            served.ask(path, body)
            return
        with contextlib.closing(served.open(path, body)):
            time.sleep(chance.random() * 0.1)

    with serve(model) as served, ThreadPoolExecutor(CLIENTS) as threads:
        for start in range(0, requests, step := max(requests // 5, 1)):
            list(threads.map(request, range(start, start + step)))
            time.sleep(1)
            health, process = served.ask("/health"), Path("/proc", str(served.pid))
            status = dict(
                line.split(":", 1) for line in (process / "status").read_text().splitlines()
            )
            print(
                f"after {start + step}: {int(status['VmRSS'].split()[0]) / 1024:.1f} MiB, "
                f"{int(status['Threads'])} threads, {len([*(process / 'fd').iterdir()])} files, "
                f"{health['running']} running, {health['waiting']} waiting"
            )
        # All 32 places are free if as many requests at once are all answered.
        with ThreadPoolExecutor(32) as crowd:
            list(crowd.map(lambda _: served.ask(CHAT, chat("Hi", max_tokens=64)), range(32)))
        print("32 requests at once were answered")


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("part", choices=("clients", "schemas", "soak"))
    parser.add_argument("model", type=Path)
    parser.add_argument("--gguf", type=Path)
    parser.add_argument("--release", type=Path)
    parser.add_argument("--alone", type=int, default=CLIENTS, choices=range(1, CLIENTS + 1))
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--requests", type=int, default=1000)
    given = parser.parse_args()
    if given.part == "clients":
        clients(given.model, given.gguf, given.release, given.alone, given.rounds)
    elif given.part == "schemas":
        schemas(given.model)
    else:
        soak(given.model, given.requests)


if __name__ == "__main__":
    main()
