"""Chat templates for Meta's and Mistral's checkpoints, which hold none."""

import re
from collections.abc import Mapping

from mlxq.converters.source_files import Source
from mlxq.converters.tokenizers import tekken
from mlxq.files.textfiles import read_bytes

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
# Before Mistral had tokens for it, the system's text went in front of the last question.
_MISTRAL = """\
{{- bos_token -}}
{%- set system = messages | selectattr('role', '==', 'system') | map(attribute='content') -%}
{%- set system = system | join('\\n\\n') -%}
{%- set last = (messages | selectattr('role', '==', 'user') | list)[-1] -%}
{%- for message in messages -%}
  {%- if message['role'] == 'system' -%}
    {%- if marks_system -%}
      {{- '[SYSTEM_PROMPT]' + message['content'] + '[/SYSTEM_PROMPT]' -}}
    {%- endif -%}
  {%- elif message['role'] == 'user' -%}
    {{- '[INST]' -}}
    {%- if system and not marks_system and message is sameas last -%}
      {{- system + '\\n\\n' -}}
    {%- endif -%}
    {{- message['content'] + '[/INST]' -}}
  {%- else -%}
    {{- message['content'] + eos_token -}}
  {%- endif -%}
{%- endfor -%}
"""
_TUNED = re.compile(r"\b(chat|instruct|reasoning|devstral|magistral|codestral)\b", re.IGNORECASE)
_FILE = "chat_template.jinja"


def chat_template(source: Source, tokenizer: Mapping[str, bytes]) -> dict[str, bytes]:
    """The template's file, if the folder's name says chat or instruct as Meta's names do."""
    folder = source.folder.absolute()
    name = source.hub_id or (folder.parent.name if folder.name == "original" else folder.name)
    if not _TUNED.search(name.replace("_", " ")):
        return {}
    if (
        any("chat_template" in name for name in tokenizer)
        or b"chat_template" in tokenizer["tokenizer_config.json"]
    ):
        return {}
    if b'"<|eot_id|>"' in tokenizer["tokenizer.json"]:
        family, template = "Llama 3", _LLAMA_3
    elif b'"[INST]"' in tokenizer["tokenizer.json"]:
        marks = b'"[SYSTEM_PROMPT]"' in tokenizer["tokenizer.json"] and not _is_early(source)
        family, template = "Mistral", f"{{%- set marks_system = {marks} -%}}\n{_MISTRAL}"
    elif b'"<s>"' in tokenizer["tokenizer.json"]:
        family, template = "Llama 2", _LLAMA_2
    else:
        return {}
    source.listener.note(f"Chat template: {family}'s, going by the name {name}.")
    return {_FILE: template.encode()}


def _is_early(source: Source) -> bool:
    """Return whether its tekken.json is of version 3, which has the system's tokens unused."""
    path = source.tokenizer or source.folder
    path = path / tekken.FILE if path.is_dir() else path
    return path.is_file() and bool(re.search(rb'"version":\s*"v3"', read_bytes(path)))
