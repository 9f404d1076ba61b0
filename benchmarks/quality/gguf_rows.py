"""llama.cpp's rows in the quality benchmark: each GGUF against llama.cpp's own float16 run."""

import functools
from collections import Counter
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import gguf
import llama_cpp
import numpy as np
import torch

from benchmarks import judge, llama_cpp_peer
from benchmarks.quality.rows import Figures, Row
from mlxq.cpu.threads import thread_count


class LlamaCppPeer:
    """Keeps what the rows share in `folder`: float16 weights, their predictions, the importance."""

    def __init__(self, source: Path, folder: Path) -> None:
        self._source, self._folder = source, folder
        folder.mkdir(parents=True, exist_ok=True)
        llama_cpp._logger.set_verbose(False)

    def make(self, row: Row, windows: np.ndarray, output: Path) -> None:
        importance = self._kept("importance", lambda: _importance(self._source, windows))
        squares = {name: tensor.numpy() for name, tensor in importance.items()}
        output.mkdir()
        llama_cpp_peer.quantize(self._floats, _file(output), row.gguf_type, row.pure, squares)

    def score(self, folder: Path, source: judge.Reference) -> Figures:
        """On the same windows as `source`. The size leaves out the tokenizer, as MLX's does."""

        def predictions() -> torch.Tensor:
            return torch.stack([x.log_softmax(-1) for x in _logits(self._floats, source.windows)])

        own = judge.Reference(source.windows, self._kept("float16", predictions), source.parameters)
        size = sum(tensor.n_bytes for tensor in _tensors(_file(folder)))
        figures = own.compare(_logits(_file(folder), own.windows))
        return Figures(8 * size / own.parameters, *figures, own.perplexity)

    def types_in(self, folder: Path) -> str:
        """The types that the matrices really got: k-quants need a width that 256 divides."""
        types = {t.name: t.tensor_type.name for t in _tensors(_file(folder)) if len(t.shape) == 2}
        embedding = types.pop("token_embd.weight")
        counts = [f"{count} × {kind}" for kind, count in Counter(types.values()).most_common()]
        return f"{', '.join(counts)}; embedding {embedding}"

    @functools.cached_property
    def _floats(self) -> Path:
        file = self._folder / "float16.gguf"
        if not file.exists():
            llama_cpp_peer.write_float16(self._source, file.with_suffix(".partial"))
            file.with_suffix(".partial").replace(file)
        return file

    def _kept(self, name: str, compute: Callable[[], Any]) -> Any:
        file = self._folder / f"{name}.pt"
        if not file.exists():
            torch.save(compute(), file.with_suffix(".partial"))
            file.with_suffix(".partial").replace(file)
        return torch.load(file, mmap=True)


def _importance(source: Path, windows: np.ndarray) -> dict[str, torch.Tensor]:
    """What llama-imatrix collects: the mean squared input of each matrix in the blocks."""
    model = judge.load_source(str(source)).base_model
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, len(model.layers))
    squares: dict[str, torch.Tensor] = {}

    def add(name: str, layer: torch.nn.Module, inputs: tuple[torch.Tensor]) -> None:
        squares[name] = squares.get(name, 0) + inputs[0].square().sum((0, 1)) / windows.size

    for path, layer in model.named_modules(prefix="model"):
        if isinstance(layer, torch.nn.Linear):
            layer.register_forward_pre_hook(
                functools.partial(add, f"{names.get_name(path)}.weight")
            )
    for batch in torch.from_numpy(windows).long().split(4):
        model(batch, use_cache=False)
    return squares


def _logits(file: Path, windows: torch.Tensor) -> Iterator[torch.Tensor]:
    length = windows.shape[1]
    model = llama_cpp.Llama(
        str(file), n_ctx=length, n_threads_batch=thread_count(), logits_all=True, verbose=False
    )
    for ids in windows.tolist():
        model.reset()
        model.eval(ids)
        yield torch.from_numpy(model.scores[:length])


def _file(folder: Path) -> Path:
    return folder / "model.gguf"


@functools.lru_cache(maxsize=1)
def _tensors(file: Path) -> list[gguf.ReaderTensor]:
    return gguf.GGUFReader(file).tensors
