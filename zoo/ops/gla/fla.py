"""Run the scan on the GPU kernels of flash-linear-attention, the optional package `fla-core`."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from zoo.ops.dispatch import hardware
from zoo.ops.dispatch.op import Call

MIN_VERSION = "0.5.2"  # earlier ones give wrong gradients on an H100, or refuse them under every recent Triton
STATE_SIZES = (16, 32, 64, 128, 256)
MIN_HEAD_WIDTH = 16
MAX_HEADS = 65_535  # in a batch: they lie along an axis of the launch grid that CUDA limits


def why_unsupported(call: Call) -> str | None:
    """Say why fla's scans cannot take this call. They round float32 to TF32, and their results overflow float16."""
    v, q = call["v"], call["q"]
    version = hardware.package_version("fla-core")
    if version is None or hardware.release_of(version) < hardware.release_of(MIN_VERSION):
        return f"it needs fla-core {MIN_VERSION} or later: pip install 'mixer-zoo[fla]'"
    if not v.is_cuda or v.dtype != torch.bfloat16:
        return "it takes only bfloat16, on a GPU"
    if q.shape[-1] not in STATE_SIZES or v.shape[-1] < MIN_HEAD_WIDTH:
        return f"it needs a state size in {STATE_SIZES}, and heads of at least {MIN_HEAD_WIDTH} channels"
    if v.shape[0] * v.shape[1] > MAX_HEADS:
        return f"it takes up to {MAX_HEADS:,} heads in a batch"
    return None


def scan(
    v: Tensor, q: Tensor, k: Tensor, g: Tensor, state: Tensor | None, *, min_g: float | None
) -> tuple[Tensor, Tensor]:
    shape = (*v.shape[:-1], q.shape[-1])
    q, k, g = (tensor.expand(shape).transpose(1, 2) for tensor in (q, k, g))  # (B, L, G, N)
    inputs = q.to(v.dtype), k.to(v.dtype), v.transpose(1, 2), g.float()
    y, final = _kernel()(*inputs, scale=1.0, initial_state=state, output_final_state=True)
    return y.transpose(1, 2).float(), final


def _kernel() -> Callable[..., Any]:
    from fla.ops.gla import chunk_gla

    return chunk_gla
