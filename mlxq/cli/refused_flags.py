"""Flags of mlx-lm that a command lacks are refused with what to use instead.

A command's module lists them in `REFUSED`, each with a sentence of advice. And where a flag that
takes one value is given several, the user hears which of them counts.
"""

from collections import Counter
from collections.abc import Mapping
from typing import Any

from typer import TyperException
from typer.core import TyperCommand

from mlxq.cli.console import say
from mlxq.cli.help_groups import GroupedHelp
from mlxq.errors import MlxqError


def refusing(advice: Mapping[str, str]) -> type[TyperCommand]:
    """Return a class of command that answers each flag in `advice` with its sentence."""

    class Refusing(GroupedHelp):
        def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
            flags = [word.partition("=")[0] for word in args]
            try:
                _warn_of_repeats(self, ctx, args)
                return super().parse_args(ctx, args)
            except TyperException:  # only now, as such a word may be another flag's value
                if flag := next(filter(advice.__contains__, flags), None):
                    raise MlxqError(f"mlxq {self.name} has no {flag}. {advice[flag]}") from None
                raise

    return Refusing


def _warn_of_repeats(command: TyperCommand, ctx: Any, args: list[str]) -> None:
    values, _, given = command.make_parser(ctx).parse_args(list(args))
    for flag, count in Counter(given).items():
        if count > 1 and isinstance(last := values.get(flag.name or ""), str):
            family = " For several widths, write --bits 4,6,8." if flag.name == "bits" else ""
            name = max(flag.opts[:2], key=lambda name: name.startswith("--"))
            say(f"warning: {name} is given {count} times, and only {last} counts.{family}")
