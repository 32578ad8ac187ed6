"""Compute the op in plain torch, around any implementation of the convolution itself."""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from zoo.ops.precision import upcast

NORM_EPS = 1e-5


def by_shifts(x: Tensor, weight: Tensor, bias: Tensor, past: int) -> Tensor:
    """Compute `y[t] = bias + Σ_k weight[k] x[t − past + k]`, within each group of channels."""
    _, per_group, taps = weight.shape
    windows = F.pad(upcast(x), (0, 0, past, taps - 1 - past)).unfold(1, taps, 1)  # (B, L, C, taps)
    by_group = windows.unflatten(2, (-1, 1, per_group)) * weight.unflatten(0, (x.shape[2] // per_group, -1))
    return (by_group.sum((-1, -2)).flatten(2) + bias).to(x.dtype)


def fused(
    convolve: Callable[[Tensor, Tensor, Tensor, int], Tensor],
    x: Tensor,
    mask: Tensor | None,
    weight: Tensor,
    bias: Tensor,
    gain: Tensor | None,
    shift: Tensor | None,
    add: Tensor | None,
    *,
    past: int,
    then: str,
    take_abs: bool = False,
    post_gate: int = 0,
    with_values: bool = False,
) -> tuple[Tensor, ...]:
    """Mask and convolve `x`, and apply what `then` names: "silu", "gates", "norm", or "" for nothing."""

    def masked(tensor: Tensor) -> Tensor:
        return tensor if mask is None else torch.where(mask[..., None], tensor, 0)

    x = masked(x)
    h = convolve(x.abs() if take_abs else x, weight, bias, past)
    if then == "gates":
        *gates, v = masked(h).chunk(3, dim=-1)
        outputs = gates[post_gate], gates[1 - post_gate] * v
        return (*outputs, x[..., -v.shape[2] :]) if with_values else outputs
    if then == "norm":
        assert gain is not None and shift is not None  # noqa: PT018
        h = F.layer_norm(h, gain.shape, gain.to(h.dtype), shift.to(h.dtype), NORM_EPS)
        return (masked(h if add is None else (h + add).to(h.dtype)),)
    return (F.silu(h) if then == "silu" else h,)
