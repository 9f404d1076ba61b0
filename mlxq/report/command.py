"""The command that made a folder, as its report has it. A report is untrusted, so it is parsed."""

import os
import re
import shlex
from collections.abc import Collection
from dataclasses import dataclass, replace
from glob import escape
from pathlib import Path

from mlxq.files.mlx_folder import REPORT_FILE

Flag = tuple[str, str | None]  # a switch has no value

FILE_FLAGS = ("--calibration", "--adapter", "--base", "--tokenizer", "--config")
SOURCE = "SOURCE"  # stands for a source on the user's disk, in what is published
LOCAL_PATH = re.compile(r"(~\w*|\.\.?)?/[\w.]|[A-Za-z]:[\\/]|file://")
_WEIGHT_FILES = (".safetensors", ".pth", ".pt", ".ckpt", ".bin", ".gguf")
_FILE_ENDING = re.compile(r"(?i)\.(safetensors|pth|pt|bin|json)$|(-\d+-of-\d+)?\.gguf$")
_SWITCHES = (
    "--uniform",
    "--stream",
    "--no-quantize",
    "--text-only",
    "--no-adapter",
    "--allow-zeros",
    "--trust-remote-code",
)
_VALUED = (
    *FILE_FLAGS, "--revision", "--bits", "--group-size", "--mode", "--method", "--bpw",
    "--max-size", "--layer", "--dtype", "--calibration-tokens", "--calibration-pictures", "--set",
    "--fit", "--context",
)  # fmt: skip


@dataclass(frozen=True)
class Command:
    source: str
    flags: tuple[Flag, ...] = ()

    @classmethod
    def parse(cls, line: str | None) -> "Command | None":
        """Return None for a line that mlxq would not have written."""
        try:
            program, verb, source, *rest = shlex.split(line or "")
        except ValueError:
            return None
        flags, words = [], iter(rest)
        for flag in words:
            value = None if flag in _SWITCHES else next(words, None)
            if flag not in _SWITCHES and (flag not in _VALUED or value is None):
                return None
            flags.append((flag, value))
        is_ours = (program, verb) == ("mlxq", "convert") and not source.startswith("-")
        return cls(source, tuple(flags)) if is_ours else None

    def __str__(self) -> str:
        words = (word for flag in self.flags for word in flag if word is not None)
        return shlex.join(["mlxq", "convert", self.source, *words])

    def has(self, *names: str) -> bool:
        return any(flag in names for flag, _ in self.flags)

    def values(self, name: str) -> list[str]:
        return [value for flag, value in self.flags if flag == name and value is not None]

    def changed(self, without: Collection[str], *added: Flag) -> "Command":
        return replace(self, flags=(*(f for f in self.flags if f[0] not in without), *added))

    def redacted(self, has_local_source: bool) -> "Command":
        """Return it with a placeholder, such as ADAPTER, for each of the user's files."""

        def shown(flag: str, value: str) -> str:
            key, _, setting = value.partition("=")
            if flag == "--set" and LOCAL_PATH.match(setting.strip('"')):
                return f'{key}=""'
            is_own = flag in FILE_FLAGS and not is_hub_id(flag, value)
            return flag.removeprefix("--").upper() if is_own else value

        flags = tuple((flag, value and shown(flag, value)) for flag, value in self.flags)
        return Command(SOURCE if has_local_source else self.source, flags)

    def near(self, folder: Path) -> "Command":
        """Return it with the path of each file that it names and that `find_near` finds."""

        def found(name: str) -> str:
            return str(find_near(name, folder) or name)

        flags = (
            (f, found(value) if value and f in FILE_FLAGS else value) for f, value in self.flags
        )
        return Command(found(self.source), tuple(flags))


def model_name(source_name: str, has_adapter: bool) -> str:
    """Return the start of an output folder's name, as `gpt2` of `gpt2-4bit`."""
    name = _FILE_ENDING.sub("", source_name.rpartition("/")[2])
    return f"{name}-finetune" if has_adapter else name


def is_hub_id(flag: str, value: str) -> bool:
    """Return whether a report's flag names a repo. A local path is cut to its last part there."""
    return flag in ("--base", "--tokenizer") and bool(re.fullmatch(r"\w[\w.-]*/[\w.-]+", value))


def find_near(name: str, folder: Path) -> Path | None:
    """Look for `name` in the working directory, beside `folder`, and beside its family's folder.

    A report is made to be published, so it keeps only the last part of a local path.
    """
    if name in ("", ".", "..") or "/" in name:
        return None
    near = (Path(), *folder.absolute().parents[:2])
    places = [place / name for place in near]
    if name.lower().endswith(_WEIGHT_FILES):  # these lie in a folder of their own
        found = {path.resolve(): path for p in near[1::-1] for path in p.glob(f"*/{escape(name)}")}
        sources = [path for path in found.values() if not path.with_name(REPORT_FILE).exists()]
        places += sources if len(sources) == 1 else []
    return next((path for path in places if os.path.exists(path)), None)  # noqa: PTH110
