"""Small chat templates, each with the marks and the layout of a published family."""

# ruff: noqa: E501

import re

import tokenizers
from transformers import PreTrainedTokenizerFast

from mlxq.text.tokenizer import Tokenizer

END = "<|done|>"
TEXT = "{{ v if v is string else v | tojson }}"
ARGUMENTS = "{{ f.arguments | tojson }}"
ENVELOPE = "{{ f | tojson }}"
THINK = "<think>\n{{ m.reasoning_content }}\n</think>\n\n"
_MARK = re.compile(
    r'<\|[\w"]+\|?>|<\w+\|>|</?(?:think|tool_call|minimax:tool_call|arg_key|arg_value)>'
    r"|\[/?[A-Z_]+\]|<｜tool[^｜]+｜>|｜DSML｜|\]<\]minimax\[>\["
)


def each_argument(text):
    return "{% for k, v in f.arguments.items() %}" + text + "{% endfor %}"


def template(call, before="", between="", after="", thought=THINK, answer="", turn="<|turn|>"):
    return (
        "{{ tools | tojson if tools }}{% for m in messages %}{% if m.role != 'assistant' %}"
        "<|role|>{{ m.role }} {{ m.content }}{% else %}" + turn + "{% if m.reasoning_content %}"
        + thought + "{% endif %}{% if m.tool_calls %}" + before + "{% for c in m.tool_calls %}"
        "{% set f = c.function %}{% if not loop.first %}{{ '" + between + "' }}{% endif %}" + call
        + "{% endfor %}" + after + "{% else %}" + answer + "{{ m.content }}{% endif %}{% endif %}"
        + END + "{% endfor %}{{ '" + turn + "' if add_generation_prompt }}"
    )  # fmt: skip


_GEMMA_VALUE = (
    "{% macro value(v) %}{% if v is string %}<|\"|>{{ v }}<|\"|>{% elif v is mapping %}{{ '{' }}"
    "{% for k in v %}{{ ',' if not loop.first }}{{ k }}:{{ value(v[k]) }}{% endfor %}}"
    "{% elif v is sequence %}[{% for x in v %}{{ ',' if not loop.first }}{{ value(x) }}{% endfor %}]"
    "{% else %}{{ v | tojson }}{% endif %}{% endmacro %}"
)
_NESTED_VALUE = (
    "{% macro value(v) %}{% if v is string %}{{ v }}{% elif v is mapping %}{% for k in v %}"
    "@<{{ k }}>{{ value(v[k]) }}@</{{ k }}>{% endfor %}{% elif v is sequence %}{% for x in v %}"
    "@<item>{{ value(x) }}@</item>{% endfor %}{% else %}{{ v | tojson }}{% endif %}{% endmacro %}"
)
_NINE = "{{ raise_exception('An id has nine characters.') if c.id | length != 9 }}"
_MISTRAL = {"thought": "[THINK]{{ m.reasoning_content }}[/THINK]"}
_DEEPSEEK = {"before": "<｜tool▁calls▁begin｜>", "after": "<｜tool▁calls▁end｜>"}

TEMPLATES = {
    "qwen_json": template(f"<tool_call>\n{ENVELOPE}\n</tool_call>", between="\n"),
    "qwen_xml": template(
        "<tool_call>\n<function={{ f.name }}>\n"
        + each_argument("<parameter={{ k }}>\n{{ v if v is not sequence or v is string else v | tojson }}\n</parameter>\n")
        + "</function>\n</tool_call>",
        between="\n",
    ),
    "gemma_4": _GEMMA_VALUE + template(
        "<|tool_call>call:{{ f.name }}{{ value(f.arguments) }}<tool_call|>",
        thought="<|channel>thought\n{{ m.reasoning_content }}\n<channel|>",
    ),
    "gpt_oss": template(
        " to=functions.{{ f.name }}<|channel|>commentary json<|message|>" + ARGUMENTS,
        between="<|end|><|start|>assistant",
        thought="<|channel|>analysis<|message|>{{ m.reasoning_content }}<|end|><|start|>assistant",
        answer="<|channel|>final<|message|>",
        turn="<|start|>assistant",
    ),
    "mistral_listed": template(_NINE + "{{ dict(f, id=c.id) | tojson }}", "[TOOL_CALLS][", ", ", "]", **_MISTRAL),
    "mistral_ids": template(_NINE + "[TOOL_CALLS]{{ f.name }}[CALL_ID]{{ c.id }}[ARGS]" + ARGUMENTS, **_MISTRAL),
    "mistral_named": template("[TOOL_CALLS]{{ f.name }}[ARGS]" + ARGUMENTS, **_MISTRAL),
    "glm": template(
        "<tool_call>{{ f.name }}"
        + each_argument("<arg_key>{{ k }}</arg_key><arg_value>" + TEXT + "</arg_value>")
        + "</tool_call>"
    ),
    "llama_3": template("{{ {'name': f.name, 'parameters': f.arguments} | tojson }}", between="; "),
    "deepseek_3": template(
        "<｜tool▁call▁begin｜>function<｜tool▁sep｜>{{ f.name + '\n```json\n' + f.arguments }}\n```<｜tool▁call▁end｜>",
        between="\n",
        **_DEEPSEEK,
    ),
    "deepseek_3_1": template(
        "<｜tool▁call▁begin｜>{{ f.name }}<｜tool▁sep｜>" + ARGUMENTS + "<｜tool▁call▁end｜>", **_DEEPSEEK
    ),
    "deepseek_4": template(
        '<｜DSML｜invoke name="{{ f.name }}">\n'
        + each_argument('<｜DSML｜parameter name="{{ k }}" string="{{ (v is string) | tojson }}">' + TEXT + "</｜DSML｜parameter>\n")
        + "</｜DSML｜invoke>\n",
        before="<｜DSML｜tool_calls>\n",
        after="</｜DSML｜tool_calls>",
    ),
    "kimi": template(
        "<|tool_call_begin|>{{ c.id }}<|tool_call_argument_begin|>" + ARGUMENTS + "<|tool_call_end|>",
        before="<|tool_calls_section_begin|>",
        after="<|tool_calls_section_end|>",
    ),
    "minimax_2": template(
        '<invoke name="{{ f.name }}">\n'
        + each_argument('<parameter name="{{ k }}">' + TEXT + "</parameter>\n")
        + "</invoke>\n",
        before="<minimax:tool_call>\n",
        after="</minimax:tool_call>",
    ),
    "minimax_3": (
        _NESTED_VALUE
        + template('@<invoke name="{{ f.name }}">{{ value(f.arguments) }}@</invoke>\n', "@<tool_call>\n", after="@</tool_call>")
    ).replace("@", "]<]minimax[>["),
    "lfm": template(
        "{{ f.name }}(" + each_argument("{{ ', ' if not loop.first }}{{ k }}={{ v | tojson }}") + ")",
        "<|tool_call_start|>[", ", ", "]<|tool_call_end|>",
    ),
}  # fmt: skip
# It asks for calls, and leaves them out of a chat's history.
GRANITE = (
    "{{ 'Answer with <|tool_call|> and a list. ' + tools | tojson if tools }}{% for m in messages %}"
    "<|role|>{{ m.role }} {{ m.content }}"
    + END
    + "{% endfor %}{{ '<|role|>' if add_generation_prompt }}"
)


def tokenizer_of(chat_template, marks=_MARK):
    """Bytes, and a special token for each mark in the template."""
    alphabet = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    inner = tokenizers.Tokenizer(tokenizers.models.BPE({c: n for n, c in enumerate(alphabet)}, []))
    inner.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    inner.decoder = tokenizers.decoders.ByteLevel()
    inner.add_special_tokens([END, *sorted(set(marks.findall(chat_template)))])
    backend = PreTrainedTokenizerFast(
        tokenizer_object=inner, eos_token=END, bos_token=END, chat_template=chat_template
    )
    return Tokenizer(backend, frozenset([backend.eos_token_id]), "the model")
