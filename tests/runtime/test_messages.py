"""Messages, tools and template options, from Python and the commands; and the kept cache."""

import io
import json
import string
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
from hybrid_folders import hybrid_folder
from prompt_toolkit.application import create_app_session
from prompt_toolkit.input import create_pipe_input
from prompt_toolkit.output import DummyOutput
from serving import CALL, TOOLS, calling_folder, user
from tiny_checkpoints import quantized, save
from tiny_runners import CHAT_TEMPLATE, add_chat_template, random_folder
from transformers import AutoTokenizer

import mlxq
from mlxq.cli import chat
from mlxq.runtime.conversation import Conversation
from mlxq.runtime.kv_cache import Context
from mlxq.runtime.messages import TemplateInputs
from mlxq.runtime.options import GenerationOptions
from mlxq.runtime.prompts import prompt_about

CALLING = f"<tool_call>{CALL}</tool_call>"
# Like Qwen's, it opens an answer with a mark that it leaves out of the history.
THINKING_TEMPLATE = CHAT_TEMPLATE.replace("assistant\n", "assistant\n<think>\n")


@pytest.fixture(scope="module")
def caller(tmp_path_factory):
    return calling_folder(tmp_path_factory.mktemp("caller") / "m")


@pytest.fixture
def tools_file(tmp_path):
    (path := tmp_path / "tools.json").write_text(json.dumps(TOOLS), "utf-8-sig")
    return path


@pytest.fixture
def prefilled(monkeypatch):
    counts, prefill = [], Context.prefill
    monkeypatch.setattr(
        Context, "prefill", lambda c, ids: counts.append(len(ids)) or prefill(c, ids)
    )
    return counts


def test_messages_tools_and_options_are_rendered_as_by_transformers(caller):
    call = {"type": "function", "function": json.loads(CALL)}
    plain = [*user("One two"), {"role": "assistant", "content": "", "tool_calls": [call]}]
    plain += [{"role": "tool", "content": "sun"}]
    as_text = {"function": {"name": "weather", "arguments": '{"city": "Zürich"}'}}
    parts = [{"type": "text", "text": "One "}, {"type": "text", "text": "two"}]
    given = [
        *user(parts),
        {"role": "assistant", "content": None, "tool_calls": [as_text]},
        plain[2],
    ]
    inputs, stock = TemplateInputs(TOOLS, {"enable_thinking": True}), AutoTokenizer.from_pretrained
    for count in (1, 3):
        expected = stock(caller).apply_chat_template(
            plain[:count], TOOLS, add_generation_prompt=True, enable_thinking=True
        )
        prompt = prompt_about(mlxq.load(caller), given[:count], (), None, False, inputs)
        assert prompt.ids == expected["input_ids"]


def test_the_commands_take_template_options_and_tools(cli, caller, tools_file, monkeypatch):
    def prompt_tokens(result):
        return int(result.err.split()[1])

    thinking = ("--chat-template-config", '{"enable_thinking": true}')
    assert cli("generate", caller, "-p", "Hi", "-m", 2, *thinking).out == "Hm\n"
    bare, offered = (cli("generate", caller, "-p", "Hi", *f) for f in ((), ("--tools", tools_file)))
    assert prompt_tokens(offered) - prompt_tokens(bare) == len(json.dumps(TOOLS))
    monkeypatch.setattr(sys, "stdin", io.StringIO("Hi\n/help\n/tool sun\n"))
    result = cli("chat", caller, "--tools", tools_file, *thinking)
    assert result.out == f"Hm</think>?{CALLING}\nOk<\n" and "/reset " in result.err


def test_an_option_that_the_template_does_not_use_gets_a_warning(cli, caller):
    result = cli(
        "generate", caller, "-p", "Hi", "--chat-template-config", '{"enable_thinkng": false}'
    )
    assert result.status == 0
    assert "does not use 'enable_thinkng'" in result.err


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (("--chat-template-config", "{a: 1}"), "--chat-template-config is not valid JSON"),
        (("--chat-template-config", "[]"), "must be an object"),
        (("--chat-template-config", '{"tools": []}'), "not an option"),
        (("--chat-template-config", '{"enable_thinking": true}', "--raw"), "--raw skips it"),
        (("--prefill-response", "a", "--raw"), "--raw skips it"),
        (("--tools", "no-such.json"), "no-such.json cannot be read"),
    ],
)
def test_bad_template_flags(cli, caller, flags, cause):
    result = cli("generate", caller, "-p", "Hi", *flags)
    assert result.status == 1 and cause in result.err


def test_a_started_answer_goes_on(cli, tmp_path):
    save(folder := tmp_path / "m", quantized())
    add_chat_template(folder)
    assert cli("generate", folder, "-p", "Hi", "--prefill-response", "a", "-m", 2).out == "bc\n"
    started = [*user("Hi"), {"role": "assistant", "content": "k"}]
    assert mlxq.generate(mlxq.load(folder), started, max_tokens=2) == "lm"


def test_a_stream_gives_generates_text_and_refuses_before_it_is_read(caller):
    model = mlxq.load(caller)
    assert list(mlxq.stream(model, user("Hi"), tools=TOOLS)) == [
        "<tool_call>",
        CALL,
        "</tool_call>",
    ]
    assert mlxq.generate(model, user("Hi"), tools=[TOOLS[0]["function"]]) == CALLING
    for wrong in ({"tools": "weather"}, {"temp": -1}, {"system_prompt": "Two"}, {"cache": {}}):
        with pytest.raises(mlxq.MlxqError):
            mlxq.stream(model, [{"role": "developer", "content": "One"}, *user("Hi")], **wrong)


@pytest.mark.parametrize("drafts", [False, True])
def test_streams_may_be_read_in_turn_by_any_threads(device, tmp_path, drafts):
    folder = hybrid_folder(tmp_path / "m", "qwen3_5_moe")
    model, cache = mlxq.load(folder, draft=folder if drafts else None), mlxq.PromptCache()
    streams = {text: mlxq.stream(model, text, max_tokens=8, cache=cache) for text in ("One", "Two")}
    read = dict.fromkeys(streams, "")
    for _ in range(9):
        for text, stream in streams.items():
            with ThreadPoolExecutor(1) as thread:
                read[text] += thread.submit(next, stream, "").result()
    assert read == {text: mlxq.generate(model, text, max_tokens=8) for text in streams}


@pytest.mark.parametrize(
    ("path", "kind"), [("cpu", "llama"), ("cpu", "gemma3_text"), ("gpu", "qwen3_5_moe")]
)
def test_a_kept_cache_runs_only_what_is_new(request, tmp_path, prefilled, path, kind):
    request.getfixturevalue(path)
    make = random_folder if kind == "gemma3_text" else hybrid_folder
    model = mlxq.load(add_chat_template(make(tmp_path / "m", kind), THINKING_TEMPLATE))
    messages, cache = [{"role": "system", "content": "Be brief. " * 10}], mlxq.PromptCache()
    for turn in range(3):
        messages += user(f"Question {turn}")
        fresh = mlxq.generate(model, messages, max_tokens=6)
        for _ in range(2):  # as when an answer is asked for again
            prefilled.clear()
            with ThreadPoolExecutor(1) as thread:
                again = thread.submit(mlxq.generate, model, messages, max_tokens=6, cache=cache)
            assert again.result() == fresh
            assert turn == 0 or sum(prefilled) < 80
        messages += [{"role": "assistant", "content": fresh}]
    with pytest.raises(mlxq.MlxqError, match="another model's"):
        mlxq.generate(mlxq.load(model.path), "Hi", cache=cache)


def test_a_cache_holds_few_chats_and_little_memory(caller, monkeypatch):
    model, cache = mlxq.load(caller), mlxq.PromptCache()
    for letter in string.ascii_lowercase[:20]:
        mlxq.generate(model, letter * 20, cache=cache)
    assert len(cache._idle) == 17
    monkeypatch.setattr("mlxq.runtime.prompt_cache.working_set", lambda: 8)
    cache = mlxq.PromptCache()
    for text in ("Hi", "Other"):
        mlxq.generate(model, text, cache=cache)
    assert len(cache._idle) == 1


def test_a_schema_holds_the_commands_and_python_to_json_alone(cli, caller, tmp_path, monkeypatch):
    schema = {"type": "object", "properties": {"a": {"const": [1]}}, "required": ["a"]}
    (file := tmp_path / "schema.json").write_text(json.dumps(schema), "utf-8-sig")
    thinking = ("--chat-template-config", '{"enable_thinking": true}')
    result = cli("generate", caller, "-p", "Hi", "--json-schema", file, *thinking, "--json")
    answer, model = json.loads(result.out), mlxq.load(caller)
    assert answer["text"] == '{"a": [1]}'
    assert model.tokenizer.decode(answer["tokens"]).startswith("Hm</think>")
    monkeypatch.setattr(sys, "stdin", io.StringIO("Hi\nAgain\n"))
    assert cli("chat", caller, "--json-schema", file, *thinking).out == '{"a": [1]}\n' * 2
    assert mlxq.generate(model, "Hi", raw=True, json_schema=schema) == '{"a": [1]}'
    with pytest.raises(mlxq.MlxqError, match="cannot be compiled"):
        mlxq.stream(model, "Hi", json_schema={"type": "text"})


def test_chat_starts_from_the_models_own_sampling(cli, tmp_path, monkeypatch):
    def said(stated, *flags):
        (folder / "generation_config.json").write_text(json.dumps(stated))
        monkeypatch.setattr(sys, "stdin", io.StringIO("Hi\n"))
        return cli("chat", folder, "-m", 8, "--seed", 1, *flags)

    folder = add_chat_template(random_folder(tmp_path / "m"))
    own = {"do_sample": True, "temperature": 2, "top_k": 9}
    assert said(own).out == said({}, "--temp", 2, "--top-k", 9).out != said({}).out
    assert said(own, "--temp", 0).out == said(own | {"do_sample": False}).out == said({}).out
    assert "top_p = 7, which is not valid" in said({"top_p": 7}).err


def test_a_long_chat_keeps_a_result_with_its_call(caller, listener):
    conversation = Conversation(mlxq.load(caller), GenerationOptions(), None, listener)
    for _ in range(4):
        "".join(conversation.ask("x" * 100).pieces())
        assert "".join(conversation.ask("sun", role="tool").pieces()) == "Ok<"
        assert conversation._turns[0][0].role == "user"
    assert "oldest turns" in listener.warnings[0]


def test_at_a_terminal_a_pasted_block_is_one_turn(cli, caller, monkeypatch):
    asked, ask = [], Conversation.ask
    monkeypatch.setattr(Conversation, "ask", lambda c, *a: asked.append(a[0]) or ask(c, *a))
    monkeypatch.setattr(chat, "_at_terminal", lambda: True)
    monkeypatch.setattr(type(sys.stdin), "isatty", lambda _: True)
    paste, alt_enter, ctrl_c, ctrl_d = "\x1b[200~  a\r\r/quit\r\x1b[201~", "\x1b\r", "\x03", "\x04"
    with create_pipe_input() as keys, create_app_session(keys, DummyOutput()):
        keys.send_text(f"{paste}\rb{alt_enter}c\rdropped{ctrl_c}/rest\r/tool x\r d \r{ctrl_d}")
        result = cli("chat", caller)
    assert (result.status, asked) == (0, ["  a\n\n/quit", "b\nc", "d"])
    assert "error: /rest is not a command" in result.err and "with --tools" in result.err


def test_a_result_in_chat_follows_a_parsed_call_or_is_refused(tmp_path, listener):
    def chat_about(name, call):
        """As Gemma's, the template shows a result only after its call."""
        template = (
            file := calling_folder(tmp_path / name, call) / "chat_template.jinja"
        ).read_text()
        shown = (
            "m.role != 'tool' or m.tool_call_id == (loop.previtem.tool_calls or [{'id': 0}])[0].id"
        )
        file.write_text(template.replace("{{ m.content }}", f"{{{{ m.content if {shown} }}}}"))
        inputs = TemplateInputs(TOOLS)
        talk = Conversation(mlxq.load(file.parent), GenerationOptions(), None, listener, inputs)
        list(talk.ask("Hi").pieces())
        return talk

    assert "".join(chat_about("good", CALL).ask("sun", role="tool").pieces()) == "Ok<"
    with pytest.raises(mlxq.MlxqError, match="no tool call that mlxq can read"):
        chat_about("bad", "{oops").ask("sun", role="tool")
