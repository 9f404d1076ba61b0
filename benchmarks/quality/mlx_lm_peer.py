"""Run one of mlx-lm's own quantizers, with its defaults, as a peer in the quality benchmark.

    python benchmarks/quality/mlx_lm_peer.py gptq|awq SOURCE OUTPUT WINDOWS.npy

They fit on the given windows of tokens, in place of the text that they would download. They run in
float32, as BLAS has no bfloat16, and the result is saved in the source's type, as usual.
"""

import ctypes
import ctypes.util
import importlib
import sys
from typing import Any
from unittest import mock


def load_openblas() -> None:
    """MLX's Linux wheel has a reference BLAS. One that is loaded first takes its place."""
    if sys.platform != "linux":
        return
    library = ctypes.util.find_library("openblas")
    if library is None:
        raise SystemExit("mlx-lm's GPTQ and AWQ need OpenBLAS: apt-get install libopenblas0")
    ctypes.CDLL(library, ctypes.RTLD_GLOBAL)


def quantize(method: str, source: str, output: str, windows: str) -> None:
    import mlx.core as mx
    import mlx_lm.utils

    from mlxq.cpu.fast_ops import fast_ops

    peer = importlib.import_module(f"mlx_lm.quant.{method}")
    model, tokenizer, config = mlx_lm.utils.load(source, return_config=True)
    stored_type = model.model.embed_tokens.weight.dtype
    model.set_dtype(mx.float32)
    mx.set_cache_limit(2**30)  # fresh buffers cost more than the arithmetic

    def save(*arguments: Any) -> None:
        model.set_dtype(stored_type)
        mlx_lm.utils.save(*arguments)

    with (
        mock.patch.object(sys, "argv", [method, "--model", source, "--mlx-path", output]),
        mock.patch.object(peer, "load", return_value=(model, tokenizer, config)),
        mock.patch.object(peer, "load_data", return_value=mx.load(windows)),
        mock.patch.object(peer, "save", save),
        fast_ops(),
    ):
        peer.main()


if __name__ == "__main__":
    if len(sys.argv) != 5:
        raise SystemExit(__doc__)
    load_openblas()
    quantize(*sys.argv[1:])
