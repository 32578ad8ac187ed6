"""Run the delta rule on the GPU kernels of flash-linear-attention, the optional package `fla-core`."""

from collections.abc import Callable
from typing import Any

from torch import Tensor

from zoo.ops.dispatch import hardware
from zoo.ops.dispatch.op import Call
from zoo.ops.gla import fla as gla

HOPPER = (9, 0)
MIN_TRITON_ON_HOPPER = "3.7.1"  # under earlier ones, fla refuses the backward pass with one decay for each head


def why_unsupported(call: Call) -> str | None:
    if reason := gla.why_unsupported(call):
        return reason
    is_old = hardware.release_of(hardware.triton_version() or "0") < hardware.release_of(MIN_TRITON_ON_HOPPER)
    if is_old and call["g"].shape[-1] == 1 and hardware.capability(call["v"].device) == HOPPER:
        return f"on a Hopper GPU such as the H100, it needs Triton {MIN_TRITON_ON_HOPPER} or later"
    return None


def scan(
    v: Tensor, q: Tensor, k: Tensor, beta: Tensor, g: Tensor, state: Tensor | None, *, min_g: float | None
) -> tuple[Tensor, Tensor]:
    is_per_channel = g.shape[-1] > 1
    q, k, v, beta = (tensor.to(v.dtype).transpose(1, 2) for tensor in (q, k, v, beta))  # (B, L, H, ·)
    g = g.float().transpose(1, 2).expand(*v.shape[:3], -1)
    options = {"scale": 1.0, "initial_state": state, "output_final_state": True}
    y, final = _kernel(is_per_channel)(q, k, v, g=g if is_per_channel else g[..., 0], beta=beta[..., 0], **options)
    return y.transpose(1, 2).float(), final


def _kernel(is_per_channel: bool) -> Callable[..., Any]:
    from fla.ops.gated_delta_rule import chunk_gated_delta_rule
    from fla.ops.kda import chunk_kda

    return chunk_kda if is_per_channel else chunk_gated_delta_rule
