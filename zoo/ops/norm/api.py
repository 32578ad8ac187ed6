"""Normalise over the last axis, with a weight, and optionally a bias and a gate."""

import torch
import torch.nn.functional as F
from torch import Tensor

from zoo.ops.dispatch.backends import late, numba_backend, torch_backend
from zoo.ops.dispatch.choice import run
from zoo.ops.dispatch.op import Op
from zoo.ops.precision import common_dtype

MIN_NUMBERS = 2**12  # below it, torch's smaller overhead wins


def norm(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    gate: Tensor | None = None,
    is_centred: bool = False,
    eps: float,
    backend: str = "auto",
) -> Tensor:
    """Return `(RMSNorm(x) * weight + bias) * SiLU(gate)`. It is a LayerNorm if it `is_centred`."""
    if backend == "auto" and not torch.compiler.is_compiling() and x.is_cpu and x.numel() < MIN_NUMBERS:
        return _by_torch(x, weight, bias, gate, is_centred=is_centred, eps=eps)
    return run(NORM, backend, x=x, weight=weight, bias=bias, gate=gate, is_centred=is_centred, eps=eps)[0]


def _by_torch(
    x: Tensor, weight: Tensor, bias: Tensor | None, gate: Tensor | None, *, is_centred: bool, eps: float
) -> Tensor:
    weight = weight if weight.dtype == x.dtype else weight.to(x.dtype)
    y = (
        torch.layer_norm(x, weight.shape, weight, None, eps)
        if is_centred
        else torch.rms_norm(x, weight.shape, weight, eps)
    )
    y = y if bias is None else y + bias.to(x.dtype)
    return y if gate is None else y * F.silu(gate)


NORM = Op(
    "norm",
    inputs=("x", "weight", "bias", "gate"),
    reference=_by_torch,
    backends=(numba_backend(late("zoo.ops.norm.cpu:NORM")), torch_backend(_by_torch)),
    empty_outputs=lambda call: (call["x"].new_empty(call["x"].shape, dtype=common_dtype(call["x"], call["gate"])),),
    is_traceable=True,
)
