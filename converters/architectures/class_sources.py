"""Which config keys a model class reads, told from its source text.

transformers' classes cannot be imported without PyTorch, and mlx-lm's declare some keys that they
never use, so both are judged by their text. A test pins the verdict for every model type.
"""

import dataclasses
import inspect
import re
import sys
from collections.abc import Iterable
from functools import cache
from pathlib import Path
from typing import Any

_SIBLING = re.compile(r"^from \.(\w+) import|^from \. import (.+)", re.MULTILINE)
_USE = re.compile(r"""\.(\w+)|["'](\w+)["']""")


def declared_keys(arguments_class: Any) -> set[str]:
    """The keys that an mlx-lm ModelArgs takes."""
    return {field.name for field in dataclasses.fields(arguments_class)}


def text_config_keys(arguments_class: Any) -> set[str]:
    """The keys that a multimodal ModelArgs may hand on to its language model."""
    classes = (
        value
        for module in _modules(arguments_class.__module__)
        for value in vars(sys.modules[module]).values()
        if inspect.isclass(value) and dataclasses.is_dataclass(value)
    )
    return set().union(*map(declared_keys, classes))


def builds_on(arguments_class: Any, other_class: Any) -> bool:
    """Whether the file of one ModelArgs imports that of the other."""
    return other_class.__module__ in _modules(arguments_class.__module__)[1:]


def used_by_mlx(arguments_class: Any) -> set[str]:
    """Every attribute and quoted word in the class's file and in the model files that it uses."""
    modules = _modules(arguments_class.__module__)
    return set().union(*(_words(Path(inspect.getfile(sys.modules[name]))) for name in modules))


def used_by_classes(classes: Iterable[type]) -> set[str]:
    """Every attribute and quoted word in the files that define these."""
    return set().union(*(_words(Path(inspect.getfile(each))) for each in set(classes)))


def used_by_transformers(config_class: type) -> set[str]:
    """Every attribute and quoted word in the network that belongs to a config class."""
    folder = Path(inspect.getfile(config_class)).parent
    # A few have only a config, and run on Llama's network.
    files = [*folder.glob("modeling_*.py")] or [folder.with_name("llama") / "modeling_llama.py"]
    return set().union(*map(_words, files))


@cache
def _words(file: Path) -> set[str]:
    return {attribute or word for attribute, word in _USE.findall(file.read_text("utf-8"))}


@cache
def _modules(name: str) -> tuple[str, ...]:
    """A model's module, and the other models' modules that it imports."""
    package, found = name.rpartition(".")[0], [name]
    for module in found:
        text = Path(inspect.getfile(sys.modules[module])).read_text("utf-8")
        names = (n for one, many in _SIBLING.findall(text) for n in (one or many).split(", "))
        siblings = {f"{package}.{n}" for n in names} - set(found)
        found += sorted(s for s in siblings if hasattr(sys.modules.get(s), "Model"))
    return tuple(found)
