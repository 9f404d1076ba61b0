"""Checked values from the JSON that describes a checkpoint."""

import json
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from mlxq import limits
from mlxq.converters.source_files import Source
from mlxq.errors import MlxqError


@dataclass(frozen=True)
class Fields:
    """A JSON object of `file`. A null counts as absent; without a default that is an error."""

    values: Mapping[str, Any]
    file: Path

    def count(self, key: str, default: int | None = None, most: int = limits.CONFIG_NUMBER) -> int:
        value = self._get(key, default)
        if type(value) is not int or not 0 < value <= most:
            raise self._wrong(key, f"a whole number from 1 to {most:,}")
        return value

    def number(self, key: str, default: float | None = None) -> float:
        value = self._get(key, default)
        if type(value) not in (int, float) or not 0 < value < 1e30:
            raise self._wrong(key, "a positive number")
        return float(value)

    def flag(self, key: str, default: bool) -> bool:
        value = self._get(key, default)
        if not isinstance(value, bool):
            raise self._wrong(key, "true or false")
        return value

    def text(self, key: str, default: str | None = None) -> str:
        value = self._get(key, default)
        if not isinstance(value, str) or any("\ud800" <= c <= "\udfff" for c in value):
            raise self._wrong(key, "text")
        return value

    def inner(self, key: str, default: dict[str, Any] | None = None) -> "Fields":
        value = self._get(key, default)
        if not isinstance(value, dict):
            raise self._wrong(key, "an object")
        return Fields(value, self.file)

    def each(self, key: str, default: list[Any] | None = None) -> list["Fields"]:
        value = self._get(key, default)
        if not isinstance(value, list) or not all(isinstance(item, dict) for item in value):
            raise self._wrong(key, "a list of objects")
        if len(value) > limits.TENSOR_COUNT:
            raise MlxqError(f"{self.file} is over the limit of {limits.TENSOR_COUNT:,} tensors.")
        return [Fields(item, self.file) for item in value]

    def has(self, key: str) -> bool:
        return self.values.get(key) is not None

    def _get(self, key: str, default: Any) -> Any:
        if not self.has(key) and default is None:
            raise MlxqError(f"{self.file} lacks {key}.")
        return self.values[key] if self.has(key) else default

    def _wrong(self, key: str, wanted: str) -> MlxqError:
        found = json.dumps(self.values.get(key), default=lambda _: "...", skipkeys=True)[:60]
        return MlxqError(f"{self.file}: {key} must be {wanted}, not {found}.")


def refuse_config(source: Source) -> None:
    if source.options.config:
        raise MlxqError(f"{source.path} holds its own settings. Leave out --config.")


def refuse_other_settings(source: Source, known: Collection[str]) -> None:
    """A --set that nothing reads would leave the user believing that it took effect."""
    for key in source.options.settings:
        if key.partition(".")[0] not in known:
            choices = ", ".join(sorted(known)) or "none"
            raise MlxqError(f"--set {key} is not a setting of this format. It has: {choices}.")
