"""Where an assistant's turn, and its tool call, start under templates of several kinds."""

import json

import pytest
import tiny_checkpoints

from mlxq.text.assistant_turns import turns_to_score
from mlxq.text.tokenizer import load_folder_tokenizer
from mlxq.text.user_file import read_user_file

CALLS = (
    "{% for c in m.tool_calls or [] %}<call>{{ c.function.name }}"
    "{% for k, v in c.function.arguments | items %} {{ k }}={{ v }}{% endfor %}{% endfor %}"
)
THINKS = "{% if m.reasoning_content %}<think>{{ m.reasoning_content }}</think>{% endif %}"
CHANNEL = "{{ '(aside)' if m.tool_calls else '(final)' }}"
CALL = {"type": "function", "function": {"name": "weather", "arguments": '{"city": "Oslo"}'}}
CHAT = [
    {"role": "user", "content": "Cold?"},
    {"role": "assistant", "content": "Wait.", "reasoning_content": "Ask.", "tool_calls": [CALL]},
]


def found(tmp_path, listener, turn):
    tiny_checkpoints.write_tokenizer(tmp_path)
    template = "{% for m in messages %}[{{ m.role }}]" + turn + "<end>{% endfor %}"
    (tmp_path / "chat_template.jinja").write_text(template)
    (file := tmp_path / "chats.jsonl").write_text(json.dumps({"messages": CHAT}))
    tokenizer = load_folder_tokenizer(tmp_path, {})
    return turns_to_score(tokenizer, read_user_file(file, 999, listener), 999, 999)


@pytest.mark.parametrize(
    ("turn", "answer", "call"),
    [
        (THINKS + "{{ m.content }}" + CALLS, "<think>Ask.", "<call>weather city=Oslo<end>"),
        (CHANNEL + "{{ m.content }}" + CALLS, "aside)Wait.", "weather city=Oslo<end>"),
        ("{{ m.content }}", "Wait.", '[{"type": "function"'),
    ],
)
def test_a_call_starts_after_the_words_and_the_reasoning(tmp_path, listener, turn, answer, call):
    (one,) = found(tmp_path, listener, turn).turns
    assert bytes(one.ids[one.start :]).decode().startswith(answer)
    assert bytes(one.ids[one.call_start :]).decode().startswith(call)


def test_a_turn_that_the_template_refuses_is_counted_and_not_scored(tmp_path, listener):
    turn = "{{ raise_exception('no') if m.tool_calls else m.content }}"
    turns = found(tmp_path, listener, turn)
    assert (turns.turns, turns.refused) == ([], 1)
