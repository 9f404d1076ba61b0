"""Which config keys each model class is taken to ignore. A change here changes what is refused.

The verdicts are read from the source of mlx-lm and transformers, so a new release of either can
move them. Check each difference against that source, and then run this file to write them anew.
"""

import json
import pkgutil
from pathlib import Path

import mlx_lm.models
from mlx_lm.utils import MODEL_REMAPPING

from mlxq.converters.architectures.config_translation import keys_of
from mlxq.converters.architectures.transformers_config import language_config_class, resolve
from mlxq.errors import MlxqError
from mlxq.models.mlx_lm_bridge import model_classes

PINNED = Path(__file__).with_name("key_verdicts.json")


def verdict(model_type):
    config = {"model_type": model_type}
    if (config_class := language_config_class(config)) is None:
        return None  # transformers does not have it, so there is nothing to compare
    try:
        arguments_class = model_classes(config)[1]
    except MlxqError:
        return None
    declared, read = keys_of(arguments_class, {"model_type": config_class.model_type})
    resolved = resolve(config_class, {})
    used = set(filter(resolved.affects_result, resolved.values))
    verdicts = {
        "declared by mlx-lm, not read": declared - read,
        "read only by transformers": {k for k in used if resolved.names_of(k).isdisjoint(read)},
        "read by neither": set(resolved.values) - used - read,
    }
    return {label: " ".join(sorted(keys)) for label, keys in verdicts.items() if keys}


def verdicts():
    modules = (module.name for module in pkgutil.iter_modules(mlx_lm.models.__path__))
    found = {name: verdict(name) for name in sorted({*modules, *MODEL_REMAPPING})}
    return {name: keys for name, keys in found.items() if keys is not None}


def test_the_verdict_on_every_model_type_is_the_pinned_one():
    assert verdicts() == json.loads(PINNED.read_text())


if __name__ == "__main__":
    PINNED.write_text(json.dumps(verdicts(), indent=1) + "\n")
