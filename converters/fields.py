"""Checked values from the JSON that describes a checkpoint."""

import json
import shlex
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

import msgspec

from mlxq import limits
from mlxq.converters.source_files import Source
from mlxq.errors import MlxqError
from mlxq.formatting.lists import listed


@dataclass(frozen=True)
class Fields:
    """A JSON object of `file`. A null counts as absent; without a default that is an error."""

    values: Mapping[str, Any]
    file: Path

    def count(self, key: str, default: int | None = None, most: int = limits.CONFIG_NUMBER) -> int:
        kind = Annotated[int, msgspec.Meta(gt=0, le=most)]
        return int(self._get(key, default, kind, f"a whole number from 1 to {most:,}"))

    def number(self, key: str, default: float | None = None) -> float:
        kind = Annotated[float, msgspec.Meta(gt=0, lt=1e30)]
        return float(self._get(key, default, kind, "a positive number"))

    def flag(self, key: str, default: bool) -> bool:
        return bool(self._get(key, default, bool, "true or false"))

    def text(self, key: str, default: str | None = None) -> str:
        kind = Annotated[str, msgspec.Meta(pattern=r"^[^\ud800-\udfff]*\Z")]
        return str(self._get(key, default, kind, "text"))

    def inner(self, key: str, default: dict[str, Any] | None = None) -> "Fields":
        return Fields(self._get(key, default, dict, "an object"), self.file)

    def each(self, key: str, default: list[Any] | None = None) -> list["Fields"]:
        items = self._get(key, default, list[dict[Any, Any]], "a list of objects")
        if len(items) > limits.TENSOR_COUNT:
            raise MlxqError(f"{self.file} is over the limit of {limits.TENSOR_COUNT:,} tensors.")
        return [Fields(item, self.file) for item in items]

    def has(self, key: str) -> bool:
        return self.values.get(key) is not None

    def _get(self, key: str, default: Any, kind: Any, wanted: str) -> Any:
        if (value := self.values[key] if self.has(key) else default) is None:
            raise MlxqError(f"{self.file} lacks {key}.")
        try:
            return msgspec.convert(value, kind)
        except (msgspec.ValidationError, OverflowError, UnicodeError):
            found = json.dumps(value, default=lambda _: "...", skipkeys=True)[:60]
            raise MlxqError(f"{self.file}: {key} must be {wanted}, not {found}.") from None


def refuse_config(source: Source) -> None:
    if source.options.config:
        raise MlxqError(f"{source.path} holds its own settings. Leave out --config.")


def refuse_unknown_keys(file: Path, keys: Sequence[str]) -> None:
    """Refuse settings in a model's own file that mlxq cannot honour."""
    if keys:
        flags = shlex.join(word for key in keys[:8] for word in ("--set", f"{key[:80]}=null"))
        raise MlxqError(
            f"{file} sets {listed(keys)}, which mlxq does not know, so the result may be another "
            f"model. If that changes nothing, add {flags}."
        )


def refuse_to_guess(file: Path, usual: Mapping[str, Any], other_way: str = "") -> None:
    """Refuse a model whose files lack settings that it needs, and offer their `usual` values."""
    if usual:
        texts = {k: v if isinstance(v, str) else json.dumps(v) for k, v in usual.items()}
        flags = " ".join(f"--set {key}={text}" for key, text in texts.items())
        raise MlxqError(
            f"{file} does not state {listed(usual)}, and a wrong guess would give another model. "
            f"Add the model's own values, which are most often these: {flags}{other_way}"
        )


def refuse_other_settings(source: Source, known: Collection[str]) -> None:
    """Refuse a --set that nothing reads, as the user would believe that it took effect."""
    for key, value in source.options.settings.items():
        if key.partition(".")[0] not in known and value is not None:
            choices = ", ".join(sorted(known)) or "none"
            raise MlxqError(f"--set {key} is not a setting of this format. It has: {choices}.")
