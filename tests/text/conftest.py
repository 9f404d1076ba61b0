import json

import pytest
import tiny_checkpoints
from tokenizers import Tokenizer, processors

from mlxq.text.tokenizer import load_folder_tokenizer

TEMPLATE = (
    "{{ bos_token }}{% for m in messages %}"
    "{% if m.role == 'tool' %}{{ raise_exception('no tools') }}{% endif %}"
    "[{{ m.role }}]{{ m.content }}{% endfor %}"
)


@pytest.fixture(scope="session")
def tokenizer(tmp_path_factory):
    """One token to a byte, with no BOS and no template."""
    folder = tmp_path_factory.mktemp("plain")
    tiny_checkpoints.write_tokenizer(folder)
    return load_folder_tokenizer(folder, {})


@pytest.fixture(scope="session")
def chat_tokenizer(tmp_path_factory):
    """The same, with token 256 as a BOS, and a template."""
    folder = tmp_path_factory.mktemp("chat")
    tiny_checkpoints.write_tokenizer(folder)
    bos, path = "<|endoftext|>", str(folder / "tokenizer.json")
    backend = Tokenizer.from_file(path)
    backend.post_processor = processors.TemplateProcessing(f"{bos} $A", special_tokens=[(bos, 256)])
    backend.save(path)
    config = {"tokenizer_class": "PreTrainedTokenizerFast", "bos_token": bos}
    (folder / "tokenizer_config.json").write_text(json.dumps(config | {"chat_template": TEMPLATE}))
    return load_folder_tokenizer(folder, {})
