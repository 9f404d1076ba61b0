"""Sends PyTorch's matrix products to NumPy's BLAS, which is half as fast again on AMD's CPUs."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.overrides import TorchFunctionMode


class NumPyProducts(TorchFunctionMode):
    """A context manager, for float32 inference."""

    def __torch_function__(
        self,
        function: Callable[..., Any],
        types: Sequence[type],
        args: Sequence[Any] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> Any:
        if function is torch.nn.functional.linear and not kwargs:
            return _product(args[0], args[1].T, *args[2:])
        if function is torch.addmm and not kwargs:
            return _product(args[1], args[2], args[0])
        if function is torch.Tensor.matmul and args[1].ndim == 2:
            return _product(*args)
        return function(*args, **(kwargs or {}))


def _product(x: torch.Tensor, w: torch.Tensor, bias: torch.Tensor | None = None) -> torch.Tensor:
    rows = x.reshape(-1, x.shape[-1]).numpy()
    y = torch.from_numpy(rows @ w.numpy()).reshape(*x.shape[:-1], -1)
    return y if bias is None else y.add_(bias)
