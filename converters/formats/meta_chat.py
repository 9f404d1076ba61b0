"""Chat templates for Meta's checkpoints, which do not say whether they are tuned for chat."""

import re
from collections.abc import Mapping

from mlxq.converters.source_files import Source

_LLAMA_2 = """\
{%- set system = messages[0]['content'] if messages[0]['role'] == 'system' else none -%}
{%- for message in messages if message['role'] != 'system' -%}
  {%- if message['role'] == 'user' -%}
    {{- bos_token + '[INST] ' -}}
    {%- if loop.first and system -%}{{- '<<SYS>>\\n' + system + '\\n<</SYS>>\\n\\n' -}}{%- endif -%}
    {{- message['content'] | trim + ' [/INST]' -}}
  {%- else -%}
    {{- ' ' + message['content'] | trim + ' ' + eos_token -}}
  {%- endif -%}
{%- endfor -%}
"""
_LLAMA_3 = """\
{{- bos_token -}}
{%- for message in messages -%}
  {{- '<|start_header_id|>' + message['role'] + '<|end_header_id|>\\n\\n' -}}
  {{- message['content'] | trim + '<|eot_id|>' -}}
{%- endfor -%}
{%- if add_generation_prompt -%}
  {{- '<|start_header_id|>assistant<|end_header_id|>\\n\\n' -}}
{%- endif -%}
"""
_FILE = "chat_template.jinja"


def chat_template(source: Source, tokenizer: Mapping[str, bytes]) -> dict[str, bytes]:
    """The template's file, if the folder's name says chat or instruct as Meta's names do."""
    folder = source.folder.absolute()
    name = folder.parent.name if folder.name == "original" else folder.name
    if not re.search(r"\b(chat|instruct)\b", name.replace("_", " "), re.IGNORECASE):
        return {}
    if _FILE in tokenizer or b"chat_template" in tokenizer["tokenizer_config.json"]:
        return {}
    if b'"<|eot_id|>"' in tokenizer["tokenizer.json"]:
        generation, template = 3, _LLAMA_3
    elif b'"<s>"' in tokenizer["tokenizer.json"]:
        generation, template = 2, _LLAMA_2
    else:
        return {}
    source.listener.note(f"Chat template: Llama {generation}'s, going by the name {name}.")
    return {_FILE: template.encode()}
