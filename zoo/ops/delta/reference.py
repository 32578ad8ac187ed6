"""The delta rule, a position at a time."""

import torch
from torch import Tensor

from zoo.ops.precision import working_dtype


def recurrent_delta_rule(
    v: Tensor, q: Tensor, k: Tensor, beta: Tensor, g: Tensor, state: Tensor | None, *, min_g: float | None = None
) -> tuple[Tensor, Tensor]:
    dtype, outputs = working_dtype(q, k, v, g), []
    q, k, v, beta, g = (tensor.to(dtype) for tensor in (q, k, v, beta, g))
    state = v.new_zeros(()) if state is None else state
    for t in range(v.shape[-2]):
        key, state = k[..., t, :, None], g[..., t, :, None].exp() * state
        error = v[..., t, None, :] - (key * state).sum(-2, keepdim=True)  # (B, H, 1, P)
        state = state + beta[..., t, :, None] * key * error
        outputs.append((q[..., t, :, None] * state).sum(-2))
    return torch.stack(outputs, dim=-2), state
