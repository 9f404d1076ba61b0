"""An export from start to finish: any model that mlxq reads, into another program's format."""

import filecmp
import shutil
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

from mlxq.converters.architectures.roots import is_tower
from mlxq.converters.architectures.tower_config import without_towers
from mlxq.converters.formats.llama2c_layout import Version, has_header
from mlxq.converters.source import open_checkpoint
from mlxq.device import full_precision
from mlxq.errors import MlxqError
from mlxq.export import huggingface, llama2c
from mlxq.files.mlx_folder import holds_model
from mlxq.files.staging import check_free_space, staged_folder
from mlxq.listener import Listener
from mlxq.network.build import build_network
from mlxq.network.unpadding import unpadded
from mlxq.tensors.checkpoint import Checkpoint, SourceOptions

_VERSIONS = {"llama2c": Version.V0, "llama2c-q8": Version.V2, "llama2c-u8": Version.U8}
FORMATS = ("hf", *_VERSIONS)


@full_precision()
def export(
    model: str, output: Path, format_: str, options: SourceOptions, force: bool, listener: Listener
) -> list[Path]:
    """Returns the files written. A llama2.c `output` is a folder, or a file if it ends in .bin."""
    if format_ not in FORMATS:
        raise MlxqError(f"--format must be one of {', '.join(FORMATS)}, not {format_!r}.")
    checkpoint = open_checkpoint(model, options, listener)
    if not options.text_only and any(map(is_tower, checkpoint.tensors)):
        raise MlxqError(
            f"The towers of {model} cannot be exported. Add --text-only to leave them out."
        )
    checkpoint = replace(checkpoint, config=without_towers(checkpoint.config))
    network = unpadded(build_network(checkpoint, listener))
    writer: huggingface.HuggingFaceWriter | llama2c.Llama2cWriter
    if format_ == "hf":
        writer = huggingface.HuggingFaceWriter(checkpoint, network, listener)
    else:
        writer = llama2c.Llama2cWriter(checkpoint, network, _VERSIONS[format_], listener)

    def fill(target: Path, replaceable: Callable[[Path], bool], force: bool) -> list[str]:
        sources = _sources(checkpoint, options)
        with staged_folder(target, force=force, sources=sources, replaceable=replaceable) as folder:
            check_free_space(folder, writer.size)
            writer.write(folder)
            checkpoint.verify()
            return sorted(path.name for path in folder.iterdir())

    if isinstance(writer, huggingface.HuggingFaceWriter):
        return [output / name for name in fill(output, holds_model, force)]
    if output.suffix.lower() != ".bin" or output.is_dir():
        return [output / name for name in fill(output, llama2c.holds_export, force)]
    _check_file(output, force, _sources(checkpoint, options))
    draft = output.with_name(f".{output.name}.export")
    fill(draft, llama2c.holds_export, force=True)
    try:
        return _move_out(draft / writer.file_name, output)
    finally:
        shutil.rmtree(draft)


def _sources(checkpoint: Checkpoint, options: SourceOptions) -> list[Path]:
    named = (options.config, options.adapter, options.tokenizer and Path(options.tokenizer))
    return [*checkpoint.origin.weight_files, *(path for path in named if path and path.exists())]


def _check_file(output: Path, force: bool, sources: list[Path]) -> None:
    if not output.exists():
        return
    if any(map(output.samefile, sources)):
        raise MlxqError(f"{output} is the source. Choose another output with -o.")
    if not has_header(output):
        raise MlxqError(f"{output} exists and is not a llama2.c model. Choose another with -o.")
    if not force:
        raise MlxqError(f"{output} already holds a model. Add --force to replace it.")


def _move_out(model: Path, output: Path) -> list[Path]:
    """Move the files to `output`. A different tokenizer.bin there stays, as others may use it."""
    written, tokenizer = [output], model.with_name(llama2c.TOKENIZER)
    if tokenizer.exists():
        place = output.with_name(llama2c.TOKENIZER)
        if place == output or (place.exists() and not filecmp.cmp(place, tokenizer, shallow=False)):
            place = output.with_name(f"tokenizer-{output.name}")
        written.append(tokenizer.replace(place))
    model.replace(output)
    return written
