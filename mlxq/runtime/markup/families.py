"""Each family's marks. A model gets the first whose syntax reads what its chat template writes."""

from dataclasses import replace

from mlxq.runtime.markup.syntax import (
    CallSyntax,
    Envelope,
    Family,
    Literal,
    ReasoningSyntax,
    Tagged,
)

_HARMONY_TURN = "<|start|>assistant"

REASONING = (
    ReasoningSyntax(  # gpt-oss
        "<|channel|>analysis<|message|>",
        "<|end|>",
        resumption=_HARMONY_TURN,
        answer_opening="<|channel|>final<|message|>",
        ignored=("<|end|>", "<|channel|>$any<|message|>"),
        repeats=True,
    ),
    ReasoningSyntax(  # Muse
        " to=self<|message|>",
        "<|eom|>",
        resumption=_HARMONY_TURN,
        answer_opening=" to=user<|message|>",
        ignored=("<|eom|>",),
        repeats=True,
    ),
    ReasoningSyntax("<|channel>thought\n", "<channel|>", repeats=True),  # Gemma 4
    ReasoningSyntax(  # Kimi K3
        "<|open|>think<|sep|>",
        "<|close|>think<|sep|>",
        answer_opening="<|open|>response<|sep|>",
        answer_closing="<|close|>response<|sep|>",
        ignored=("<|close|>message<|sep|>",),
    ),
    ReasoningSyntax(  # Cohere
        "<|START_THINKING|>",
        "<|END_THINKING|>",
        ignored=("<|START_RESPONSE|>", "<|END_RESPONSE|>", "<|START_TEXT|>", "<|END_TEXT|>"),
    ),
    ReasoningSyntax("[THINK]", "[/THINK]"),  # Mistral
    ReasoningSyntax("<mm:think>", "</mm:think>"),  # MiniMax M3
    ReasoningSyntax("<seed:think>", "</seed:think>"),
    ReasoningSyntax("<longcat_think>", "</longcat_think>"),
    ReasoningSyntax("<|think:start|>", "<|think:end|>"),
    ReasoningSyntax("<think>", "</think>"),
)
# With these a model hands over to its tools. Configs often omit them from their end tokens.
CALL_ENDS = ("<|call|>", "<|tool_response>", "<|observation|>", "<|eom_id|>")


def _listed(opening: str, closing: str = "", envelope: Envelope | None = None) -> CallSyntax:
    """Return the syntax of calls in a JSON list."""
    return CallSyntax(envelope or Envelope(), f"{opening}[", separator=", ", closing=f"]{closing}")


_QWEN_JSON = CallSyntax(Envelope(), head="<tool_call>\n", tail="\n</tool_call>", separator="\n")
_QWEN_XML = CallSyntax(
    Tagged("<parameter=$key>", "</parameter>\n", "</function>", padding=("\n", "\n")),
    head="<tool_call>\n<function=$name>\n",
    tail="\n</tool_call>",
    separator="\n",
)
_SEED = replace(
    _QWEN_XML, arguments=Tagged("<parameter=$key>", "</parameter>\n", "</function>")
).renamed("tool_call", "seed:tool_call")
_GLM = CallSyntax(
    Tagged("<arg_key>$key</arg_key><arg_value>", "</arg_value>", "</tool_call>"),
    head="<tool_call>$name",
)
_GLM_IN_LINES = CallSyntax(
    Tagged("<arg_key>$key</arg_key>\n<arg_value>", "</arg_value>\n", "</tool_call>"),
    head="<tool_call>$name\n",
    separator="\n",
)
_GEMMA_4 = CallSyntax(
    Literal(separator=",", quote='<|"|>', has_bare_keys=True),
    head="<|tool_call>call:$name",
    tail="<tool_call|>",
)
_FUNCTION_GEMMA = CallSyntax(
    Literal(separator=",", quote="<escape>", has_bare_keys=True),
    head="<start_function_call>call:$name",
    tail="<end_function_call>",
)
_HARMONY = tuple(
    CallSyntax(Literal(), head=f"{header}<|message|>", is_single=True)
    for header in (
        "<|channel|>commentary to=functions.$name <|constrain|>json",
        " to=functions.$name<|channel|>commentary json",
        "<|channel|>${any}to=functions.$name$any",
        " to=functions.$name<|channel|>$any",
    )
)
_MISTRAL = (
    _listed("[TOOL_CALLS]"),
    CallSyntax(Literal(), head="[TOOL_CALLS]$name[CALL_ID]$id[ARGS]"),
    CallSyntax(Literal(), head="[TOOL_CALLS]$name[ARGS]"),
)
# Granite 3's smaller models often spell the mark another way, or leave it out.
_GRANITE_3 = (
    _listed("<|tool_call|>"),
    _listed("<tool_call>"),
    replace(_listed(""), is_marked=False),
)
_LLAMA_3 = (
    CallSyntax(Envelope(arguments_key="parameters"), is_single=True, is_marked=False),
    CallSyntax(Envelope(arguments_key="parameters"), opening="<|python_tag|>", separator="; "),
)
_FUNCTION_TAG = CallSyntax(Literal(), head="<function=$name>", tail="</function>")
_PYTHON = CallSyntax(
    Literal("(", ")", "=", has_bare_keys=True),
    opening="<|tool_call_start|>[",
    head="$name",
    separator=", ",
    closing="]<|tool_call_end|>",
)
_DEEPSEEK_3_1 = CallSyntax(
    Literal(),
    opening="<｜tool▁calls▁begin｜>",
    head="<｜tool▁call▁begin｜>$name<｜tool▁sep｜>",
    tail="<｜tool▁call▁end｜>",
    closing="<｜tool▁calls▁end｜>",
)
_DEEPSEEK_3 = replace(
    _DEEPSEEK_3_1,
    head="<｜tool▁call▁begin｜>function<｜tool▁sep｜>$name\n```json\n",
    tail="\n```<｜tool▁call▁end｜>",
    separator="\n",
)
_DEEPSEEK_3_2 = CallSyntax(
    Tagged(
        '<｜DSML｜parameter name="$key" string="$is_string">',
        "</｜DSML｜parameter>\n",
        "</｜DSML｜invoke>\n",
    ),
    opening="<｜DSML｜function_calls>\n",
    head='<｜DSML｜invoke name="$name">\n',
    closing="</｜DSML｜function_calls>",
)
_KIMI_2 = CallSyntax(
    Literal(),
    opening="<|tool_calls_section_begin|>",
    head="<|tool_call_begin|>functions.$name:$index<|tool_call_argument_begin|>",
    tail="<|tool_call_end|>",
    closing="<|tool_calls_section_end|>",
)
_KIMI_3 = CallSyntax(
    Tagged(
        '<|open|>argument key="$key" type="$type"<|sep|>',
        "<|close|>argument<|sep|>",
        "<|close|>call<|sep|>",
    ),
    opening="<|open|>tools<|sep|>",
    head='<|open|>call tool="$name" index="$index"<|sep|>',
    closing="<|close|>tools<|sep|>",
)
_MINIMAX_1 = CallSyntax(Envelope(), "<tool_calls>\n", separator="\n", closing="\n</tool_calls>")
_MINIMAX_2 = CallSyntax(
    Tagged('<parameter name="$key">', "</parameter>\n", "</invoke>\n"),
    opening="<minimax:tool_call>\n",
    head='<invoke name="$name">\n',
    closing="</minimax:tool_call>",
)
_MINIMAX_3 = CallSyntax(
    Tagged("<$key>", "</$key>", "</invoke>\n", nests=True),
    opening="<tool_call>\n",
    head='<invoke name="$name">',
    closing="</tool_call>",
).renamed("<", "]<]minimax[>[<")
_MUSE = CallSyntax(
    Tagged('<atem:parameter name="$key">', "</atem:parameter>\n", "</atem:invoke>\n"),
    head=' to=$name<|message|><atem:function_calls>\n<atem:invoke name="$name">\n',
    closing="</atem:function_calls>",
    is_single=True,
)
_MINICPM = CallSyntax(
    Tagged('<param name="$key">', "</param>", "</function>", padding=("<![CDATA[", "]]>")),
    head='<function name="$name">',
    separator="\n",
)
_COHERE = _listed("<|START_ACTION|>", "<|END_ACTION|>", Envelope("tool_name", "parameters"))
_APERTUS = CallSyntax(Literal(), "<|tools_prefix|>[", '{"$name": ', "}", ", ", "]<|tools_suffix|>")

FAMILIES = (
    Family((_QWEN_JSON,)),
    Family((_QWEN_XML,)),
    Family((_SEED,)),
    Family((_GLM, _GLM_IN_LINES)),
    Family((_GLM_IN_LINES.renamed("arg_", "longcat_arg_").renamed("tool_", "longcat_tool_"),)),
    Family((_GEMMA_4,)),
    Family((_FUNCTION_GEMMA,)),
    Family(_HARMONY),
    Family(_MISTRAL, call_id="$id"),
    Family(_GRANITE_3),
    Family(_LLAMA_3),
    Family((_FUNCTION_TAG,)),
    Family((_PYTHON,)),
    Family((replace(_PYTHON, opening="[", closing="]", is_marked=False),)),  # Llama 4
    Family((_DEEPSEEK_3_1, _DEEPSEEK_3)),
    Family((_DEEPSEEK_3_2,)),
    Family((_DEEPSEEK_3_2.renamed("function_calls", "tool_calls"),)),
    Family((_KIMI_2,), call_id="functions.$name:$index"),
    Family((_KIMI_3,)),
    Family((_MINIMAX_1,)),
    Family((_MINIMAX_2,)),
    Family((_MINIMAX_3,)),
    Family((_MUSE,)),
    Family((_MINICPM,)),
    Family((_COHERE,)),
    Family((_APERTUS,)),
    Family((_listed("<TOOLCALL>", "</TOOLCALL>"),)),  # Nemotron
    Family((_listed("<tool_calls>", "</tool_calls>"),)),  # Apriel
)
