"""The scan, a position at a time."""

import torch
from torch import Tensor


def recurrent_gla(query: Tensor, key: Tensor, value: Tensor, log_decay: Tensor) -> Tensor:
    """`S_t = diag(exp(log_decay_t)) S_{t-1} + key_t value_tᵀ` and `y_t = S_tᵀ query_t`."""
    state = value.new_zeros(())
    outputs = []
    for t in range(value.shape[-2]):
        written = key[..., t, :, None] * value[..., t, None, :]  # (B, G, N, P)
        state = log_decay[..., t, :, None].exp() * state + written
        outputs.append((query[..., t, :, None] * state).sum(-2))
    return torch.stack(outputs, dim=-2)
