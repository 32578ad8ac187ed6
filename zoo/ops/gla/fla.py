"""`chunk_gla` by the GPU kernels of flash-linear-attention, the optional package `fla-core`."""

import warnings
from collections.abc import Callable
from functools import cache
from importlib.util import find_spec
from typing import Any

import torch
from torch import Tensor

STATE_SIZES = (16, 32, 64, 128, 256)
MAX_HEADS = 65_535  # in a batch: they lie along an axis of the launch grid that CUDA limits


def is_supported(query: Tensor, value: Tensor) -> bool:
    """Its kernels would round float32 to TF32 and break a compiled graph, and its results overflow float16."""
    if not value.is_cuda or value.dtype != torch.bfloat16 or torch.compiler.is_compiling():
        return False
    if not 0 < value.shape[0] * value.shape[1] <= MAX_HEADS or torch.cuda.get_device_capability(value.device) < (8, 0):
        return False  # an older GPU has no bfloat16 products
    return query.shape[-1] in STATE_SIZES and value.shape[-1] >= 16 and _kernel() is not None


def scan(query: Tensor, key: Tensor, value: Tensor, log_decay: Tensor) -> Tensor:
    kernel = _kernel()
    assert kernel is not None
    shape = (*value.shape[:-1], query.shape[-1])
    q, k, g = (tensor.expand(shape).transpose(1, 2) for tensor in (query, key, log_decay))  # (B, L, G, N)
    y, _ = kernel(q.to(value.dtype), k.to(value.dtype), value.transpose(1, 2), g.float(), scale=1.0)
    return y.transpose(1, 2).float()


@cache
def _kernel() -> Callable[..., Any] | None:
    if find_spec("fla") is None:
        return None
    try:
        from fla.ops.gla import chunk_gla
    except Exception as error:  # it reaches deep into Triton, and a mismatch can raise anything
        warnings.warn(f"fla-core is installed but does not load ({error}), so it is not used.", stacklevel=1)
        return None
    return chunk_gla
