"""Run torch's own linear layers and norms on our CPU kernels.

A projection stays a plain `nn.Linear` and goes through its own call, so hooks, LoRA, pruning and quantisation find what
they expect. Only the function that it calls is replaced.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from zoo.ops.dispatch.choice import is_traced
from zoo.ops.linear.api import linear
from zoo.ops.norm.api import norm

MIN_NUMBERS = 2**14  # in the input. Below it, torch's smaller overhead wins
MODULES = (nn.Linear, nn.LayerNorm, nn.RMSNorm)


def fast_call(module: nn.Module, x: Tensor, backend: str) -> Tensor:
    """Return `module(x)`. A linear layer or a norm runs on the CPU kernels where those are faster.

    Any other module is called as it is, since it may call itself again, as a checkpoint does.
    """
    if torch.compiler.is_compiling() or type(x) is not Tensor or x.numel() < MIN_NUMBERS or not x.is_cpu:
        return module(x)
    if is_traced(x) or backend not in ("auto", "numba") or not isinstance(module, MODULES):
        return module(x)
    with _OnKernels():
        return module(x)


def _layer_norm(
    input: Tensor,
    normalized_shape: Sequence[int],
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
) -> Tensor:
    if weight is None or not _fits_the_kernel(input, weight):
        return F.layer_norm(input, normalized_shape, weight, bias, eps)
    return norm(input, weight, bias, is_centred=True, eps=eps)


def _rms_norm(
    input: Tensor, normalized_shape: Sequence[int], weight: Tensor | None = None, eps: float | None = None
) -> Tensor:
    if eps is None or weight is None or not _fits_the_kernel(input, weight):
        return F.rms_norm(input, list(normalized_shape), weight, eps)
    return norm(input, weight, eps=eps)


def _fits_the_kernel(input: Tensor, weight: Tensor) -> bool:
    return weight.shape == input.shape[-1:] and input.dtype == weight.dtype == torch.float32


REPLACEMENTS: dict[Callable[..., Any], Callable[..., Any]] = {
    F.linear: linear,
    F.layer_norm: _layer_norm,
    F.rms_norm: _rms_norm,
}


class _OnKernels(TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        replacement = func if torch.compiler.is_compiling() else REPLACEMENTS.get(func, func)
        return replacement(*args, **(kwargs or {}))
