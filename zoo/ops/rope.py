"""Rotary position embeddings (RoPE)."""

import torch
from torch import Tensor

from zoo.ops.precision import working_dtype


def apply_rope(x: Tensor, start: int = 0, base: float = 10_000.0) -> Tensor:
    """Rotary positions for (B, L, H, P): channels p and p + P/2 turn by `position · base^(-2p/P)`."""
    if x.shape[-1] % 2:  # the last channel has no partner
        return torch.cat([apply_rope(x[..., :-1], start, base), x[..., -1:]], dim=-1)
    length, half = x.shape[1], x.shape[-1] // 2
    # In float32, the angles of far positions would be off by a hundredth of a radian.
    exact = torch.float32 if x.device.type == "mps" else torch.float64
    speeds = base ** -(torch.arange(half, device=x.device, dtype=exact) / half)
    angles = torch.arange(start, start + length, device=x.device, dtype=exact)[:, None, None] * speeds
    cos, sin = angles.cos().to(working_dtype(x)), angles.sin().to(working_dtype(x))
    return (x * torch.cat([cos, cos], -1) + x.roll(half, -1) * torch.cat([-sin, sin], -1)).to(x.dtype)
