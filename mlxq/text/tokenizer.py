"""A model's tokenizer, chat template and stop tokens, loaded as stock mlx-lm would load them."""

import contextlib
import functools
import importlib
import json
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from mlxq.errors import MlxqError
from mlxq.files.mlx_folder import (
    CONFIG,
    GENERATION_CONFIG,
    files_in,
    is_tokenizer_file,
    is_vocabulary_file,
)
from mlxq.files.scratch import scratch_folder
from mlxq.files.textfiles import plain_utf8, read_bytes

Message = Mapping[str, Any]  # "role" and "content", and perhaps "tool_calls"

_SWITCH = dict.fromkeys(("true", "yes", "on", "1"), True)
_SWITCH |= dict.fromkeys(("false", "no", "off", "0"), False)
_SETTINGS = "tokenizer_config.json"
_TEMPLATE = "chat_template.jinja"
_CODE = re.compile(r"[^/\\]*\.py")


@dataclass(frozen=True)
class Tokenizer:
    backend: Any  # transformers' own tokenizer
    stop_ids: frozenset[int]  # every token that ends a text or a turn
    name: str  # where it came from, for messages

    def __len__(self) -> int:
        return len(self.backend)

    def encode(self, text: str, special_tokens: bool = True) -> list[int]:
        """The ids of `text`, after the BOS if the model has one and `special_tokens` is set."""
        try:
            return list(self.backend.encode(text, add_special_tokens=special_tokens, verbose=False))
        except Exception as error:  # a bare one, from a small alphabet with no unknown token
            raise MlxqError(f"The tokenizer of {self.name} cannot encode this: {error}.") from error

    def dropped_characters(self, text: str) -> list[str]:
        """Those of `text` that get no token, as in a small alphabet with no unknown token."""
        # A space may have no token of its own, and still be kept in the word that follows it.
        visible = (c for c in dict.fromkeys(text) if c.isprintable() and c != " ")
        return [character for character in visible if self._encoded_alone(character) == []]

    def _encoded_alone(self, character: str) -> list[int] | None:
        with contextlib.suppress(MlxqError):
            return self.encode(character, special_tokens=False)
        return None

    def decode(self, ids: Sequence[int]) -> str:
        return str(self._decode(list(ids)))

    @functools.cached_property
    def _decode(self) -> Callable[[list[int]], str]:
        """Return the quickest decoder. transformers' wrapper costs more than the work."""
        inner = getattr(self.backend, "backend_tokenizer", None)
        if inner is not None and type(self.backend).__module__.startswith("transformers."):
            return functools.partial(inner.decode, skip_special_tokens=False)
        return functools.partial(self.backend.decode, clean_up_tokenization_spaces=False)

    @property
    def has_chat_template(self) -> bool:
        return bool(self.backend.chat_template or self._template_module)

    def render_chat(
        self,
        messages: Sequence[Message],
        tools: Sequence[Any] | None = None,
        add_generation_prompt: bool = False,
        options: Mapping[str, Any] | None = None,  # the template's own, such as enable_thinking
    ) -> str:
        """A conversation as the model's template writes it, BOS included."""
        options = template_settings(options or {})
        turns = list(map(_in_parts, messages)) if self._needs_parts else messages
        return self._render(turns, tools, add_generation_prompt, options)

    @functools.cached_property
    def _needs_parts(self) -> bool:
        """Whether the template drops a plain string, as those of some vision models do."""

        def shows(message: Message) -> bool:
            with contextlib.suppress(MlxqError):
                return "Hello" in self._render([message], None, False, {})
            return False

        greeting = {"role": "user", "content": "Hello"}
        return not shows(greeting) and shows(_in_parts(greeting))

    def _render(
        self,
        messages: Sequence[Message],
        tools: Sequence[Any] | None,
        add_generation_prompt: bool,
        options: Mapping[str, Any],
    ) -> str:
        try:
            render = functools.partial(self.backend.apply_chat_template, tokenize=False)
            if self._template_module:
                module = importlib.import_module(f"mlx_lm.chat_templates.{self._template_module}")
                render = module.apply_chat_template
            extras = {**options, **({"tools": list(tools)} if tools else {})}
            turns = [dict(message) for message in messages]
            return str(render(turns, add_generation_prompt=add_generation_prompt, **extras))
        except Exception as error:  # a template may raise anything
            raise MlxqError(f"The chat template of {self.name} failed: {error}") from error

    def encode_chat(
        self,
        messages: Sequence[Message],
        tools: Sequence[Any] | None = None,
        options: Mapping[str, Any] | None = None,
    ) -> list[int]:
        """The ids of a conversation, up to where the next answer starts or the last one goes on."""
        goes_on = messages[-1]["role"] == "assistant"
        options = {**(options or {}), **({"continue_final_message": True} if goes_on else {})}
        text = self.render_chat(messages, tools, not goes_on, options)
        return self.encode(text, special_tokens=False)  # the template writes the BOS itself

    @functools.cached_property
    def opening_ids(self) -> list[int]:
        """What `encode` puts before a text: the BOS, or nothing."""
        if not (plain := self._encoded_alone("a")):
            return [token for token in self.encode("")[:1] if token == self.backend.bos_token_id]
        whole = self.encode("a")
        starts = (at for at in range(len(whole)) if whole[at : at + len(plain)] == plain)
        return whole[: next(starts, 0)]

    @functools.cached_property
    def turn_end_ids(self) -> frozenset[int]:
        """The special token with which the template closes an answer. Configs often omit it."""
        answer = "An answer."
        turns = [{"role": "user", "content": "Hello"}, {"role": "assistant", "content": answer}]
        try:
            _, found, closing = self.render_chat(turns).rpartition(answer)
        except MlxqError:
            return frozenset()
        ids = self.encode(closing.strip(), special_tokens=False) if found else []
        first = next((token for token in ids if self.decode([token]).strip()), None)
        return frozenset({first} & self.backend.added_tokens_decoder.keys())

    def ordinary_pieces(self) -> dict[str, int]:
        """The vocabulary without its added tokens."""
        added = self.backend.added_tokens_decoder
        return {piece: id_ for piece, id_ in self.backend.get_vocab().items() if id_ not in added}

    @property
    def _template_module(self) -> str | None:
        """Return the name of the template that mlx-lm keeps as Python, if it names one."""
        return self.backend.init_kwargs.get("chat_template_type") or None


def template_settings(settings: Mapping[str, Any]) -> dict[str, Any]:
    """Return settings with each switch as a bool. To a template, the text "false" is true."""

    def typed(name: str, value: Any) -> Any:
        text = str(value).strip().lower()
        if name.startswith("enable_") and value is not None and text not in _SWITCH:
            raise MlxqError(f"The template setting {name} takes true or false, not {value!r:.40}.")
        is_switch = name.startswith("enable_") or name == "thinking" or text in ("true", "false")
        return _SWITCH.get(text, value) if is_switch else value

    return {name: typed(name, value) for name, value in settings.items()}


def _in_parts(message: Message) -> Message:
    return {**message, "content": [{"type": "text", "text": message["content"]}]}


def is_read_by_tokenizer(name: str, trust_remote_code: bool) -> bool:
    is_trusted_code = trust_remote_code and bool(_CODE.fullmatch(name))
    return is_tokenizer_file(name) or name == GENERATION_CONFIG or is_trusted_code


def load_folder_tokenizer(
    folder: Path, config: Mapping[str, Any], trust_remote_code: bool = False
) -> Tokenizer:
    files = {
        name: read_bytes(path)
        for name, path in files_in(folder).items()
        if is_read_by_tokenizer(name, trust_remote_code)
    }
    return load_tokenizer(files, config, trust_remote_code, name=str(folder))


def load_tokenizer(
    files: Mapping[str, bytes],
    config: Mapping[str, Any],
    trust_remote_code: bool = False,
    name: str = "the model",
) -> Tokenizer:
    """The tokenizer in `files` (by file name; others are ignored). `name` is for messages."""
    if not any(map(is_vocabulary_file, files)):
        raise MlxqError(
            f"There is no tokenizer in {name}: no tokenizer.json, tokenizer.model or vocab.json."
        )
    clean = {
        file: plain_utf8(data, Path(name, file))
        for file, data in files.items()
        if is_read_by_tokenizer(file, trust_remote_code)
    }
    if "tokenizer.json" in clean and _SETTINGS in clean:
        clean[_SETTINGS] = _without_needless_code(clean[_SETTINGS])
    backend = _load_backend(clean | lone_template(clean), config, trust_remote_code, name)
    stop_ids = {backend.eos_token_id, *stated_stop_ids(config, clean, Path(name, CONFIG))}
    return Tokenizer(backend, frozenset(stop_ids - {None}), name)


def lone_template(files: Mapping[str, bytes]) -> dict[str, bytes]:
    """Return the template of chat_template.json as a file that tokenizers read, if none has it."""
    own, legacy = (json.loads(files.get(name, "{}")) for name in (_SETTINGS, "chat_template.json"))
    template = legacy.get("chat_template")
    if _TEMPLATE in files or own.get("chat_template") or not isinstance(template, str):
        return {}
    return {_TEMPLATE: template.encode(errors="replace")}


def _without_needless_code(settings: bytes) -> bytes:
    """Drop the tokenizer class that AI2's OLMo names, which adds nothing to its tokenizer.json."""
    stated = json.loads(settings)
    if stated.get("tokenizer_class") not in ("OLMoTokenizer", "OLMoTokenizerFast"):
        return settings
    stated.pop("auto_map", None)
    return json.dumps(stated | {"tokenizer_class": "PreTrainedTokenizerFast"}).encode()


def _load_backend(
    files: Mapping[str, bytes], config: Mapping[str, Any], trust_remote_code: bool, name: str
) -> Any:
    from transformers import AutoTokenizer

    # Only the keys that choose a tokenizer class: transformers validates any others that it sees.
    chosen_by = ("model_type", "model_name", "tokenizer_class", "transformers_version")
    choice = json.dumps({key: config[key] for key in chosen_by if key in config})
    with scratch_folder({**files, CONFIG: choice.encode()}) as folder:
        try:
            backend = AutoTokenizer.from_pretrained(
                folder, trust_remote_code=trust_remote_code, local_files_only=True
            )
        except Exception as error:  # the Rust tokenizers raise a bare Exception
            raise MlxqError(_why_not_loaded(str(error).replace(str(folder), name), name)) from error
    if len(backend) <= len(backend.added_tokens_decoder):
        raise MlxqError(f"The tokenizer of {name} has no vocabulary: one of its files is missing.")
    return backend


def _why_not_loaded(cause: str, name: str) -> str:
    if "trust_remote_code" in cause:
        return (
            f"The tokenizer of {name} is Python code that came with the model. "
            "Read it, and pass --trust-remote-code to run it."
        )
    return f"The tokenizer of {name} cannot be loaded: {' '.join(cause.split())[:300]}"


def stated_stop_ids(
    config: Mapping[str, Any], files: Mapping[str, bytes], config_file: Path
) -> list[int]:
    """Return a model's end tokens. It lists them in up to three places, often some in each."""
    generation = json.loads(files.get(GENERATION_CONFIG, "{}"))
    places = [
        (config_file, config),
        (config_file, config.get("text_config")),
        (config_file.with_name(GENERATION_CONFIG), generation),
    ]
    found: list[int] = []
    for file, section in places:
        value = section.get("eos_token_id") if isinstance(section, dict) else None
        ids = [] if value is None else value if isinstance(value, list) else [value]
        if not all(type(token) is int for token in ids):
            raise MlxqError(f"{file}: eos_token_id must be a token's id or a list of ids.")
        found += ids
    return list(dict.fromkeys(found))
