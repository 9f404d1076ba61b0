"""One conversion as the user asked for it."""

import json
import re
import shlex
from dataclasses import dataclass
from pathlib import Path

from mlxq.conversion.recipe import Recipe
from mlxq.converters.checkpoint import Origin, SourceOptions
from mlxq.quantize.formats import AFFINE, WeightFormat


@dataclass(frozen=True)
class Request:
    source: str
    output: Path | None
    recipe: Recipe
    options: SourceOptions
    force: bool = False

    def output_for(self, origin: Origin, usual: WeightFormat) -> Path:
        """Return the output folder. The default is like `gpt2-4bit`, in this directory."""
        recipe = self.recipe
        name = re.sub(
            r"(?i)\.(safetensors|pth|pt|bin|json)$|(-\d+-of-\d+)?\.gguf$",
            "",
            origin.name.rpartition("/")[2],
        )
        size = f"{recipe.bpw:g}bpw" if recipe.bpw else "mixed" if recipe.max_size else None
        width = f"{usual.bits}bit" if usual.mode == AFFINE else usual.mode
        kind = size or (width if recipe.quantize else "mlx")
        return self.output or Path(f"{name}-{kind}")

    def inputs(self, origin: Origin) -> list[Path]:
        """The files and folders that the output must not replace."""
        options = self.options
        named = (self.source, options.config, options.tokenizer, options.adapter, options.base)
        paths = [Path(name) for name in (*named, self.recipe.calibration) if name]
        return [*origin.weight_files, *(path for path in paths if path.exists())]

    def command(self, origin: Origin, keeps_formats: bool) -> str:
        """The command line that does this, with each local path cut to its last part."""
        recipe, options = self.recipe, self.options
        bits = recipe.bits if keeps_formats or recipe.mode else recipe.format.bits
        pictures = recipe.calibration_pictures
        flags: list[tuple[str, object]] = [
            ("--revision", options.revision),
            ("--bits", recipe.quantize and not recipe.has_budget and bits),
            ("--group-size", recipe.group_size),
            ("--mode", recipe.mode),
            ("--method", recipe.quantize and recipe.method.name),
            ("--bpw", recipe.bpw),
            ("--max-size", recipe.max_size),
            *(("--layer", f"{glob}={bits or 'float'}") for glob, bits in recipe.layers.items()),
            ("--no-quantize", not recipe.quantize),
            ("--dtype", recipe.dtype),
            ("--calibration", _without_folders(recipe.calibration)),
            ("--calibration-tokens", recipe.calibration_tokens),
            ("--calibration-pictures", None if pictures is None else str(pictures)),
            ("--text-only", options.text_only),
            ("--adapter", _without_folders(options.adapter)),
            ("--base", _without_folders(options.base)),
            ("--tokenizer", _without_folders(options.tokenizer)),
            ("--config", _without_folders(options.config)),
            *(("--set", f"{key}={json.dumps(value)}") for key, value in options.settings.items()),
            ("--trust-remote-code", options.trust_remote_code),
        ]
        words = ["mlxq", "convert", origin.name]
        for flag, value in flags:
            if value:
                words += [flag] if value is True else [flag, str(value)]
        return shlex.join(words)


def _without_folders(name: Path | str | None) -> str | None:
    """Return a local path's last part, or a Hub id whole."""
    if name is None:
        return None
    return Path(name).absolute().name if Path(name).exists() else str(name)
