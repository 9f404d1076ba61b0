"""`mlxq serve` as its clients see it over HTTP, beside llama.cpp's batches in process.

A rate is tokens over the whole time, with the prompts but for the start that they share.
"""

import contextlib
import http.client
import json
import statistics
import subprocess
import tempfile
import time
from collections import defaultdict
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from benchmarks.llama_cpp_peer.timing import LlamaCppBatches
from benchmarks.work import Figures, Work, python
from mlxq.cpu.threads import thread_count
from mlxq.files.textfiles import read_json_object
from mlxq.runtime.kv_cache import shared_length
from mlxq.text.tokenizer import load_folder_tokenizer

TOKENS, ROUNDS = 128, 3
TOPICS = ("bees", "tides", "glass", "Rome", "chess", "bread", "comets", "maps")
CHAT = "/v1/chat/completions"


@dataclass(frozen=True)
class Served:
    port: int

    def ask(self, path: str, body: dict[str, Any]) -> Any:
        connection = http.client.HTTPConnection("127.0.0.1", self.port, timeout=300)
        with contextlib.closing(connection):
            connection.request("POST", path, json.dumps(body))
            response = connection.getresponse()
            text = response.read().decode()
        if response.status != 200:
            raise RuntimeError(f"{path} gave {response.status}: {text}")
        if body.get("stream"):
            return [json.loads(line[6:]) for line in text.split("\n") if line.startswith("data: {")]
        return json.loads(text)


@contextlib.contextmanager
def serve(model: Path) -> Iterator[Served]:
    command = python("mlxq", "serve", model, "--port", 0, "--no-lookup")  # llama.cpp guesses none
    with (
        tempfile.TemporaryFile() as log,
        subprocess.Popen(command, stdout=subprocess.PIPE, stderr=log) as child,
    ):
        try:
            if not (port := urlsplit(child.stdout.readline().decode().strip()).port):
                log.seek(0)
                raise RuntimeError(log.read().decode())
            yield Served(port)
        finally:
            child.terminate()


def chat(question: str, **fields: Any) -> dict[str, Any]:
    return {"messages": [{"role": "user", "content": question}], **fields}


def question_of(topic: str) -> str:
    return f"Write a long essay about {topic}."


def time_clients(served: Served, count: int) -> float:

    def answer(topic: str) -> int:
        fields = {"max_tokens": TOKENS, "temperature": 0, "stream_options": {"include_usage": True}}
        *_, last = served.ask(CHAT, chat(question_of(topic), stream=True, **fields))
        return last["usage"]["completion_tokens"]

    # Other chats push these out of the prefix cache, so each round reads its prompts.
    for number in range(16):
        served.ask("/v1/completions", {"prompt": chr(97 + number) * 2 + " x y", "max_tokens": 1})
    served.ask(CHAT, chat("Hi", max_tokens=1))
    start = time.perf_counter()
    with ThreadPoolExecutor(count) as threads:
        tokens = sum(threads.map(answer, TOPICS[:count]))
    return tokens / (time.perf_counter() - start)


def measure(work: Work, model: str) -> Figures:
    folder, rates = work.path(model, "default"), defaultdict(list)
    peer = LlamaCppBatches(work.path(model, "Q4_0.gguf"), thread_count(), len(TOPICS))
    tokenizer = load_folder_tokenizer(folder, read_json_object(folder / "config.json"))
    prompts = [tokenizer.encode_chat(chat(question_of(topic))["messages"]) for topic in TOPICS]
    shared = min(shared_length(prompts[0], each) for each in prompts)
    prompts = [each[shared:] for each in prompts]
    with serve(folder) as served:
        for count in (1, len(TOPICS)) * ROUNDS:
            rates[f"mlxq {count}"].append(time_clients(served, count))
            rates[f"llama.cpp {count}"].append(peer.rate(prompts[:count], TOKENS))
    return {name: statistics.median(each) for name, each in rates.items()}
