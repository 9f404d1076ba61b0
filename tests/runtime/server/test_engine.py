"""Batches, the prefix cache, and the line that requests wait in."""

import itertools
import json
import select
import shutil
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
from hybrid_folders import hybrid_folder
from serving import ask, send, serving, text_of, user
from tiny_checkpoints import update_json
from tiny_runners import add_chat_template, our_tokens, random_folder

import mlxq
from mlxq import limits
from mlxq.runtime.batch import Batch
from mlxq.runtime.kv_cache import Context
from mlxq.server import cache_memory

pytestmark = pytest.mark.filterwarnings("ignore:deprecated")  # the client's word on /v1/completions

_LONG_ROPE = {"type": "longrope", "short_factor": [1.0] * 16, "long_factor": [4.0] * 16}
KINDS = {
    "llama": lambda folder: random_folder(folder, num_hidden_layers=2),
    "sliding": lambda folder: random_folder(folder, "gemma3_text", num_hidden_layers=2),
    "hybrid": lambda folder: hybrid_folder(folder, "qwen3_5_moe"),
    "long_rope": lambda folder: random_folder(
        folder,
        "phi3",
        num_hidden_layers=2,
        original_max_position_embeddings=14,
        rope_scaling=_LONG_ROPE,
    ),
}


@pytest.fixture
def batches(monkeypatch):
    """The size of each step that was run for several texts."""
    sizes, step = [], Batch.step
    monkeypatch.setattr(
        Batch, "step", lambda b, group, t: sizes.append(len(group)) or step(b, group, t)
    )
    return sizes


def until(holds):
    deadline = time.monotonic() + 60
    while not holds():
        assert time.monotonic() < deadline
        time.sleep(0.005)


def load_of(client):
    health = json.load(send(client, b"", "GET", "/health").getresponse())
    return health["running"], health["waiting"]


@pytest.mark.parametrize("kind", KINDS)
def test_texts_that_join_and_leave_a_batch_get_their_own_tokens(device, tmp_path, batches, kind):
    prompts = [list(range(40 + n, 41 + 4 * n)) for n in range(8)]
    with serving(KINDS[kind](tmp_path / "m")) as client:
        ending = {str(token): -100 for token in client.model.tokenizer.stop_ids}
        for ours, theirs in (({}, {}), ({"temp": 1, "seed": 3}, {"temperature": 1, "seed": 3})):
            batches.clear()
            answer = client.completions.create(model="m", prompt=prompts, logprobs=0, **theirs)
            assert max(batches) >= 4
            for prompt, choice in zip(prompts, answer.choices, strict=True):
                alone = our_tokens(client.model, prompt, max_tokens=12, **ours)
                alone = itertools.takewhile(lambda token: str(token) not in ending, alone)
                assert choice.logprobs.tokens == [*map(client.server._service.spelling, alone)]


def test_eight_clients_get_generates_text_whole_and_streamed(device, tmp_path):
    questions = [f"{number} is my number. " * (number % 3 + 1) for number in range(8)]
    folder = add_chat_template(KINDS["sliding"](tmp_path / "m"))
    with serving(folder, draft=folder if device == "cpu" else None) as client:
        alone = [mlxq.generate(client.model, q, max_tokens=6 + n) for n, q in enumerate(questions)]

        def answer(n):
            return text_of(ask(client, questions[n], stream=n % 2 == 0, max_tokens=6 + n))

        with ThreadPoolExecutor(8) as threads:
            assert list(threads.map(answer, range(8))) == alone
        sampled = {"temperature": 1, "seed": 1}
        assert text_of(ask(client, "Hi", **sampled)) == text_of(
            ask(client, "Hi", logprobs=True, **sampled)
        )


def test_merged_caches_are_padded_no_further_than_they_may(gpu, tmp_path):
    model = mlxq.load(KINDS["llama"](tmp_path / "m"))
    contexts = [model.new_context() for _ in range(4)]
    for context, length in zip(contexts, (3, 50, 5, 48), strict=True):
        context.prefill([1] * length)
    groups = Batch(model, most_padding=10).groups(contexts)
    assert [[len(each.tokens) for each in group] for group in groups] == [[3, 5], [48, 50]]


@pytest.mark.parametrize(
    ("path", "kind"), [("cpu", "llama"), ("cpu", "sliding"), ("gpu", "hybrid")]
)
def test_chats_share_a_system_prompt_and_keep_their_own_caches(request, tmp_path, path, kind):
    request.getfixturevalue(path)
    system = {"role": "system", "content": "Be brief. " * 8}
    chats = [[system, *user(f"{name} asks a question of some length.")] for name in ("Ada", "Bo")]
    with serving(add_chat_template(KINDS[kind](tmp_path / "m"))) as client:
        for turn, (number, chat) in itertools.product(range(2), enumerate(chats)):
            last = len(client.model.tokenizer.encode_chat(chat[:2]))
            answer = ask(client, chat, max_tokens=4)
            assert text_of(answer) == mlxq.generate(client.model, chat, max_tokens=4)
            cached = answer.usage.prompt_tokens_details.cached_tokens
            assert cached >= (last - 17 if turn else 80 * number)
            chat += [{"role": "assistant", "content": "So."}, *user("And then?")]


def test_a_long_prompt_or_answer_holds_nobody_up(endless, monkeypatch):
    lengths, prefill = [], Context.prefill
    monkeypatch.setattr(
        Context, "prefill", lambda c, t: lengths.append(len(c.tokens)) or prefill(c, t)
    )
    with serving(endless) as client:
        talker = send(client, {"messages": user("a"), "max_tokens": -1})
        reader = send(client, {"messages": user("ba" * 200_000)})
        until(lambda: max(lengths) > 0)
        assert text_of(ask(client, "ba", max_tokens=3)) == "bab"
        assert load_of(client) in ((2, 0), (3, 0)) and max(lengths) < 399_000
        talker.close()
        reader.close()
        until(lambda: load_of(client) == (0, 0))


def test_a_text_that_slides_reserves_only_its_context(endless, tmp_path, monkeypatch):
    monkeypatch.setattr(cache_memory, "working_set", lambda: 2**26)
    folder = shutil.copytree(endless, tmp_path / "m")
    update_json(folder / "config.json", max_position_embeddings=16, mlxq_context_overflow="slide")
    with serving(folder) as client:
        talker = send(client, {"messages": user("a"), "max_tokens": -1})
        until(lambda: load_of(client) == (1, 0))
        assert text_of(ask(client, "ba", max_tokens=3, timeout=20)) == "bab"
        talker.close()


@pytest.mark.parametrize("streams", [False, True])
def test_what_does_not_fit_waits_until_a_client_leaves(endless, monkeypatch, streams):
    monkeypatch.setattr(limits, "REQUESTS_AT_ONCE", 2)
    monkeypatch.setattr(cache_memory, "working_set", lambda: 2**26)
    with serving(endless) as client:
        assert 1000 < client.models.list().data[0].max_model_len < 2**20
        running = send(client, {"messages": user("a"), "max_tokens": -1, "stream": streams})
        until(lambda: load_of(client) == (1, 0))
        waiting = send(client, {"messages": user("a")})
        until(lambda: load_of(client) == (1, 1))
        assert send(client, {"messages": user("a")}).getresponse().status == 429
        assert not select.select([waiting.sock], [], [], 0)[0]
        running.close()
        assert waiting.getresponse().status == 200
