"""One conversion as the user asked for it."""

import json
from dataclasses import dataclass, replace
from pathlib import Path

from mlxq.conversion.recipe import Recipe
from mlxq.errors import MlxqError
from mlxq.quantize.formats import AFFINE, WeightFormat
from mlxq.report.command import FILE_FLAGS, LOCAL_PATH, Command, model_name
from mlxq.tensors.checkpoint import Origin, SourceOptions


@dataclass(frozen=True)
class ConversionRequest:
    source: str
    output: Path | None
    recipe: Recipe
    options: SourceOptions
    force: bool = False
    widths: tuple[int, ...] = ()  # the bits of a family, whose folders go inside `output`

    def __post_init__(self) -> None:
        for bits in self.widths:
            if self.widths.count(bits) > 1:
                raise MlxqError(f"--bits names {bits} twice.")
            replace(self.recipe, bits=bits)  # which checks them
        if self.widths and self.recipe.has_budget:
            raise MlxqError("Several --bits cannot go with --bpw, --max-size or --fit.")

    def members(self) -> list["ConversionRequest"]:
        """Return a request for each folder that is to be written."""
        return [replace(self, recipe=replace(self.recipe, bits=b)) for b in self.widths] or [self]

    def output_for(self, origin: Origin, usual: WeightFormat) -> Path:
        """Return the output folder. The default is like `gpt2-4bit`, in this directory."""
        recipe, name = self.recipe, model_name(origin.name, bool(self.options.adapter))
        size = f"{recipe.bpw:g}bpw" if recipe.bpw else "mixed" if recipe.max_size else None
        if recipe.fit:
            size = "fit-" + "".join(recipe.fit.split())
        width = f"{usual.bits}bit" if usual.mode == AFFINE else usual.mode
        kind = size or (width if recipe.quantize else "mlx")
        if self.widths:
            return (self.output or Path()) / f"{name}-{recipe.bits}bit"
        return self.output or Path(f"{name}-{kind}")

    def inputs(self, origin: Origin) -> list[Path]:
        """The files and folders that the output must not replace."""
        options = self.options
        named = (self.source, options.config, options.tokenizer, options.adapter, options.base)
        paths = [Path(name) for name in (*named, self.recipe.calibration) if name]
        return [*origin.weight_files, *(path for path in paths if path.exists())]

    def command(self, keeps_formats: bool) -> Command:
        """Return the command that writes this folder."""
        recipe, options = self.recipe, self.options
        bits = recipe.bits if keeps_formats or recipe.mode else recipe.format.bits
        pictures = recipe.calibration_pictures
        flags: list[tuple[str, object]] = [
            ("--revision", options.revision),
            ("--bits", recipe.quantize and not recipe.has_budget and bits),
            ("--group-size", recipe.group_size),
            ("--mode", recipe.mode),
            ("--uniform", recipe.uniform),
            ("--method", recipe.quantize and recipe.method.name),
            ("--bpw", recipe.bpw),
            ("--max-size", recipe.max_size),
            ("--fit", recipe.fit),
            ("--context", recipe.context),
            *(("--layer", f"{glob}={bits or 'float'}") for glob, bits in recipe.layers.items()),
            ("--no-quantize", not recipe.quantize),
            ("--dtype", recipe.dtype),
            ("--calibration", recipe.calibration),
            ("--calibration-tokens", recipe.calibration_tokens),
            ("--calibration-pictures", None if pictures is None else str(pictures)),
            ("--stream", recipe.stream),
            ("--text-only", options.text_only),
            ("--adapter", options.adapter),
            ("--no-adapter", options.no_adapter),
            ("--allow-zeros", options.allow_zeros),
            ("--base", options.base),
            ("--tokenizer", options.tokenizer),
            ("--config", options.config),
            *(("--set", f"{key}={json.dumps(value)}") for key, value in options.settings.items()),
            ("--trust-remote-code", options.trust_remote_code),
        ]
        given = ((flag, None if value is True else str(value)) for flag, value in flags if value)
        return Command(self.source, tuple(given))


def published(command: Command, origin: Origin) -> str:
    """Return the command line with each local path cut to its last part."""
    flags = (
        (f, _without_folders(value) if f in FILE_FLAGS else value) for f, value in command.flags
    )
    return str(Command(origin.name, tuple(flags)))


def _without_folders(name: str | None) -> str | None:
    """Return a local path's last part, or a Hub id whole."""
    if name is None:
        return None
    is_local = Path(name).exists() or LOCAL_PATH.match(name)
    return Path(name).absolute().name if is_local else name
