"""A config as transformers understands it: with its defaults, renamed keys and derived values."""

import copy
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from transformers import CONFIG_MAPPING
from transformers.utils import logging

from mlxq.converters.architectures.class_sources import used_by_transformers
from mlxq.patches import ProcessWide

# They say how to run or load the model, not what it computes; some start work when set.
_NOT_SHOWN = {
    "num_labels", "id2label", "label2id", "problem_type", "dtype", "torch_dtype", "auto_map",
    "quantization", "quantization_config", "attn_implementation", "_attn_implementation",
    "output_attentions", "bos_token_id", "eos_token_id", "pad_token_id",
}  # fmt: skip


@dataclass(frozen=True)
class Resolved:
    config_class: Any
    values: Mapping[str, Any]  # under each of their names

    def names_of(self, key: str) -> set[str]:
        """`key` and the other names that transformers has for the same setting."""
        aliases = self.config_class.attribute_map
        main = aliases.get(key, key)
        return {key, main, *(alias for alias, name in aliases.items() if name == main)}

    def declares(self, key: str) -> bool:
        return any(name in self.config_class.__dataclass_fields__ for name in self.names_of(key))

    def affects_result(self, key: str) -> bool:
        """Whether the class declares `key` and its network reads it."""
        if not self.declares(key):
            return False
        return not self.names_of(key).isdisjoint(used_by_transformers(self.config_class))


def language_config_class(config: Mapping[str, Any]) -> Any:
    """transformers' class for the language model's part of `config`; None if it has none."""
    section = config.get("text_config")
    if config["model_type"] not in CONFIG_MAPPING:
        return None
    outer = CONFIG_MAPPING[config["model_type"]]
    if "text_config" not in outer.sub_configs:
        return outer
    inner = section.get("model_type") if isinstance(section, dict) else None
    if isinstance(inner, str) and inner != config["model_type"]:
        return CONFIG_MAPPING[inner] if inner in CONFIG_MAPPING else None  # noqa: SIM401 (lazy)
    stated = outer.sub_configs["text_config"]
    return stated if hasattr(stated, "attribute_map") else None


def resolve(config_class: Any, section: Mapping[str, Any]) -> Resolved:
    """Return the config as transformers reads it, or raise whatever transformers does."""
    shown = {key: copy.deepcopy(value) for key, value in section.items() if key not in _NOT_SHOWN}
    with _without_logs:
        config = config_class(**shown)
    values = {k: v for k, v in config.to_dict().items() if k not in _NOT_SHOWN}
    aliases = {a: values[name] for a, name in config.attribute_map.items() if name in values}
    return Resolved(config_class, values | aliases)


@ProcessWide
def _without_logs() -> Iterator[None]:
    level = logging.get_verbosity()
    logging.set_verbosity(logging.CRITICAL)
    yield
    logging.set_verbosity(level)
