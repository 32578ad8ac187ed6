"""Run a linear layer on our CPU kernel where that beats torch's BLAS."""

from functools import cache

import torch
import torch.nn.functional as F
from torch import Tensor

from zoo.ops.dispatch.backends import late, numba_backend, torch_backend
from zoo.ops.dispatch.choice import run
from zoo.ops.dispatch.op import Op
from zoo.ops.precision import is_autocast
from zoo.utils.profiling import processor_name

# Copying the weight and launching pay only for enough rows, with enough products or, in a thin layer, enough numbers.
MIN_ROWS, MIN_PRODUCTS, MIN_NUMBERS = 96, 2**23, 2**18


def linear(input: Tensor, weight: Tensor, bias: Tensor | None = None, *, backend: str = "auto") -> Tensor:
    """Compute `F.linear`, with the same arguments."""
    rows = input.numel() // max(input.shape[-1], 1)
    is_float32 = input.dtype == weight.dtype == torch.float32 and not is_autocast(input.device)
    fits = weight.ndim == 2 and input.shape[-1] == weight.shape[1] and (bias is None or bias.shape == weight.shape[:1])
    is_large = rows >= MIN_ROWS and (rows * weight.numel() >= MIN_PRODUCTS or rows * sum(weight.shape) >= MIN_NUMBERS)
    if not (is_float32 and fits and is_large and _beats_blas()):
        return F.linear(input, weight, bias)
    return run(LINEAR, backend, x=input, weight=weight, bias=bias)[0]


@cache
def _beats_blas() -> bool:
    """Tell whether torch's BLAS leaves AVX-512 unused, as MKL does on AMD's processors."""
    has_avx512 = torch.backends.cpu.get_cpu_capability() == "AVX512"
    return has_avx512 and torch.backends.mkl.is_available() and "AMD" in processor_name()


LINEAR = Op(
    "linear",
    inputs=("x", "weight", "bias"),
    reference=F.linear,
    backends=(numba_backend(late("zoo.ops.linear.cpu:LINEAR")), torch_backend(F.linear)),
    empty_outputs=lambda call: (call["x"].new_empty(*call["x"].shape[:-1], len(call["weight"])),),
    is_traceable=True,
)
