"""The scan, a position at a time."""

import torch
from torch import Tensor

from zoo.ops.precision import working_dtype


def recurrent_gla(
    v: Tensor, q: Tensor, k: Tensor, g: Tensor, state: Tensor | None, *, min_g: float | None = None
) -> tuple[Tensor, Tensor]:
    dtype, outputs = working_dtype(q, k, v, g), []
    q, k, v, g = (tensor.to(dtype) for tensor in (q, k, v, g))
    state = v.new_zeros(()) if state is None else state
    for t in range(v.shape[-2]):
        state = g[..., t, :, None].exp() * state + k[..., t, :, None] * v[..., t, None, :]  # (B, G, N, P)
        outputs.append((q[..., t, :, None] * state).sum(-2))
    return torch.stack(outputs, dim=-2), state
